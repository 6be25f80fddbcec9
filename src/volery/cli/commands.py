"""What each command calls, and how its result is printed. Imports are deferred, so that --help is quick."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from volery.cli import tools
from volery.cli.settings import Options, Settings
from volery.common.errors import UserError, did_you_mean
from volery.common.locations import storage_at
from volery.runs.folder import RunFolder, runs_root

Command = Callable[[Options, Settings], int | None]
"""Returns an exit status, or None for success."""

TRAIN_FLAGS = ("--run-dir", "--preset", "--config", "--resume-if-present", "--trust-code")


def count(text: str) -> int:
    """The argparse type for a whole number that is not negative, such as 5000 or 1e6."""
    from pydantic import TypeAdapter

    from volery.common.settings import Count

    number: int = TypeAdapter(Count).validate_python(text)
    return number


def policy_name(text: str) -> str:
    return text.lower() if text.lower() in ("latest", "best") else str(count(text))


def train(options: Options, settings: Settings) -> None:
    from volery import api
    from volery.config.other_names import OTHER_NAMES
    from volery.config.schema import Config

    for key in settings:
        flag = f"--{key.replace('_', '-')}"
        if (
            "." not in key
            and key not in {*Config.model_fields, *OTHER_NAMES}
            and (hint := did_you_mean(flag, TRAIN_FLAGS))
        ):
            raise UserError(f"there is no flag {flag}.{hint}")
    api.train(
        **{"algorithm": options.algorithm} | settings,
        run_dir=options.run_dir,
        preset=options.preset,
        config=options.config,
        resume_if_present=options.resume_if_present,
        trust_code=options.trust_code,
    )


def resume(options: Options, settings: Settings) -> None:
    from volery import api

    if options.dir is None or "run_dir" in settings:
        raise UserError("name the run folder first, as in: volery resume runs/my-run")
    api.resume(options.dir, trust_code=options.trust_code, **settings)


def status(options: Options, _: Settings) -> None:
    from volery.runs.status import read_status

    current = read_status(folder := RunFolder.existing(options.dir))
    if options.json:
        print(current.model_dump_json(indent=1))
        return
    from volery.telemetry.terminal import status_fields

    print(f"{current.algorithm} on {current.env}: {current.state}")
    for name, value in (status_fields(current) | {"metrics": current.metrics_url, "error": current.error}).items():
        if value:
            print(f"  {name:<11} {value}")
    for role in current.roles:
        process = f"pid {role.pid} on {role.host}" if role.pid else "no process"
        faults = f", restarts {role.restarts}, last {role.last_fault}" if role.last_fault else ""
        print(f"  {role.role + ' ' + str(role.index):<13} {process}{faults}")
    for client in current.clients:
        print(f"  {'client':<13} {client.id} at {client.address}, {client.steps:,} steps since it connected")
    if current.state in ("stopped", "failed"):
        print(f"next: volery resume {folder}")


def scale(options: Options, _: Settings) -> None:
    from volery.config.keys import read_toml
    from volery.runs.commands import scale_run
    from volery.runs.manifest import Manifest

    Manifest.read(folder := RunFolder.existing(options.dir))  # which refuses a translator's run
    if (stored := read_toml(folder.config)).get("spaces"):
        raise UserError(f"{folder} has no environment, so it has no actors to scale.")
    if stored.get("actors", {}).get("colocate"):
        raise UserError(f"{folder} is colocated, so it has one actor and cannot be scaled.")
    scale_run(folder, options.count)
    print(f"{folder} is scaling to {options.count} actors")


def stop(options: Options, _: Settings) -> None:
    from volery.runs.commands import stop_run

    ended = stop_run(folder := RunFolder.existing(options.dir))
    steps = f"{ended.env_steps:,} steps and " if ended.unit == "steps" else ""
    print(f"{ended.state} at {steps}{ended.updates:,} updates")
    if ended.state != "finished":
        print(f"next: volery resume {folder}")


def submit(options: Options, _: Settings) -> int:
    from volery.tools.submit import submit

    command = [] if options.arguments[0] in COMMANDS else ["train"]
    return submit(options.address, [*command, *options.arguments], detach=options.detach)


def sweep(options: Options, _: Settings) -> int | None:
    from volery.tools.sweep import sweep

    if options.parallel < 1:
        raise UserError("--parallel must be at least 1.")
    if options.address:
        return sweep.submit_sweep(
            options.address, Path(options.file), options.dir, options.parallel, options.trust_code
        )
    sweep.sweep(Path(options.file), options.dir, options.parallel, options.trust_code)
    return None


def metrics(options: Options, _: Settings) -> None:
    from volery.telemetry.collector import FolderCollector
    from volery.telemetry.prometheus import MetricsServer

    root = RunFolder.at(options.dir).path if options.dir else runs_root()
    if options.dir and (storage_at(root).is_file() or not storage_at(root).exists()):
        raise UserError(f"{options.dir} is not a folder.")
    with contextlib.closing(MetricsServer(FolderCollector(root), options.host, options.port, "--port")) as server:
        print(f"serving the runs under {root} at {server.url}", flush=True)
        threading.Event().wait()


def _local_or_on_cluster(command: Command, extra_arguments: Callable[[Options], list[str]]) -> Command:
    """With --address, the cluster runs the command, and `extra_arguments` follow the run folder."""

    def run(options: Options, settings: Settings) -> int | None:
        if not options.address:
            return command(options, settings)
        from volery.tools.submit import run_on_cluster

        return run_on_cluster(options.address, [options.command, options.dir, *extra_arguments(options)])

    return run


COMMANDS: dict[str, Command] = {
    "train": train,
    "resume": resume,
    "status": _local_or_on_cluster(status, lambda options: ["--json"] * options.json),
    "scale": _local_or_on_cluster(scale, lambda options: [str(options.count)]),
    "stop": _local_or_on_cluster(stop, lambda _: []),
    "check": tools.check,
    "config": tools.config,
    "eval": tools.evaluate,
    "export": tools.export,
    "record": tools.record,
    "paint": tools.paint,
    "translate": tools.translate,
    "report": tools.report,
    "submit": submit,
    "sweep": sweep,
    "metrics": metrics,
}
