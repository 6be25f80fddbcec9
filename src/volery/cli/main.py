"""The `volery` command. It exits with 0 when finished or stopped, 1 when a run failed, and 2 for wrong input."""

import argparse
import contextlib
import os
import signal
import sys
import textwrap
import traceback
from collections.abc import Sequence
from typing import NoReturn

from volery.cli import commands, settings
from volery.common.errors import RunFailed, UserError, did_you_mean
from volery.common.secrets import redact_text
from volery.learner.algorithms import ALGORITHMS

_COMMAND_FLAGS = {
    "train": ("--help", "--help-all", *commands.TRAIN_FLAGS),
    "resume": ("--help", "--trust-code"),
    "check": ("--help", "--algorithm", "--preset", "--config"),
    "config": ("--help", "--help-all", "--preset", "--config", "--trust-code", "--from-zoo"),
    "translate": ("--help", "--run-dir", "--apply", "--out", "--reverse"),
}
"""The commands that take settings, each with its own flags. Any other flag is a config key."""
_CHECK_KEY_PREFIXES = "env_", "wrappers", "action_mask", "pixels.", "atari.", "runtime", "address"
_DASHBOARD = "the URL of a Ray cluster's dashboard, such as http://127.0.0.1:8265"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee: {self.prog} --help")


def _parser() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the parser of `volery`, and that of each command."""
    parser = _Parser(prog="volery", description="Train reinforcement-learning agents, on one machine or on Ray.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str, *, takes_run: bool = True) -> _Parser:
        takes_settings = name in _COMMAND_FLAGS
        command = subparsers.add_parser(
            name, help=summary, description=summary, add_help=not takes_settings, allow_abbrev=False
        )
        if takes_settings:
            command.add_argument("-h", "--help", action="store_true", help="show this help")
        if takes_run:
            command.add_argument("dir", metavar="DIR", nargs="?" if takes_settings else None, help="the run folder")
        return command

    check = add("check", "Try an environment, and say what is wrong with it.", takes_run=False)
    check.add_argument("env", metavar="ENV", nargs="?", help="a Gymnasium id, module:Id or module:factory")
    check.add_argument("--algorithm", metavar="ALGO", help="check it for this algorithm only (default: all)")
    train = add("train", "Start a training run.", takes_run=False)
    config = add(
        "config", "List the algorithms and presets, or print the config that train would use.", takes_run=False
    )
    for command in train, config:
        names = f"{', '.join(ALGORITHMS)}, or your own as module:Class"
        command.add_argument("algorithm", metavar="ALGO", nargs="?", help=names)
        command.add_argument("--help-all", action="store_true", help="show every setting")
    for command in check, train, config:
        command.add_argument(
            "--preset", metavar="NAME", action="append", default=[], help="apply a named set of settings (repeatable)"
        )
        command.add_argument("--config", metavar="FILE", help="read settings from a TOML file; flags override it")
    config.add_argument("--from-zoo", metavar="FILE", help="translate the env's entry in a file of RL Baselines3 Zoo")
    train.add_argument(
        "--run-dir", metavar="DIR", help="the run folder, or s3://BUCKET/PATH (default: a new one under runs/)"
    )
    train.add_argument(
        "--resume-if-present",
        action="store_true",
        help="continue the run in --run-dir if there is one; without --run-dir, name the folder after the settings",
    )
    resume = add("resume", "Continue a run, however it ended.")
    status = add("status", "Show how a run is doing, live or afterwards.")
    scale = add("scale", "Change the number of actors of a live run.")
    scale.add_argument("count", metavar="N", type=commands.count, help="the new number of actors")
    stop = add("stop", "Save a checkpoint and end a live run.")
    for command in status, scale, stop:
        command.add_argument("--address", metavar="URL", help=f"{_DASHBOARD}, if only that cluster can reach DIR")
    evaluate = add("eval", "Score a run's policy, or an export.", takes_run=False)
    evaluate.add_argument("dir", metavar="DIR", help="a run folder, or an .onnx or .safetensors policy")
    evaluate.add_argument("--stochastic", action="store_true", help="sample actions as at the end of training")
    record = add("record", "Write a policy's episodes as demonstrations, for --demos.")
    record.add_argument("--out", metavar="FILE", required=True, help="the file to write, such as demos.safetensors")
    record.add_argument(
        "--episodes", metavar="N", type=commands.count, default=10, help="episodes to record (default: 10)"
    )
    evaluate.add_argument(
        "--episodes", metavar="N", type=commands.count, help="episodes to play (default: the run's eval.episodes)"
    )
    evaluate.add_argument(
        "--max-episode-steps", metavar="N", type=commands.count, help="truncate each episode after N steps"
    )
    for command in evaluate, record:
        command.add_argument(
            "--seed", metavar="S", type=commands.count, default=0, help="episode i gets the seed S + i (default: 0)"
        )
        command.add_argument("--env", metavar="ID", help="play in this environment, which must have the same spaces")
        command.add_argument("--env-kwargs", metavar="JSON", help="arguments for the environment, over the run's own")
        command.add_argument(
            "--pixels.translator", metavar="RUN", help="pass frames through this translator, or none, and not the run's"
        )
        command.add_argument(
            "--pixels.reverse-translator", action="store_true", help="translate from its target's look to its source's"
        )
    for command in status, evaluate:
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    evaluate.add_argument("--video", metavar="FILE", help="write the first three episodes to an .mp4 or .gif file")
    export = add("export", "Write a run's policy for use elsewhere.")
    export.add_argument(
        "--out", metavar="FILE", required=True, help="the file to write: .onnx, or .safetensors with a .json beside it"
    )
    paint = add("paint", "Paint a picture with a run of the algorithm paint.")
    paint.add_argument("image", metavar="IMAGE", help="the picture to paint")
    paint.add_argument(
        "--out", metavar="FILE", required=True, help="a picture (.png, .jpg), an animation (.gif, .mp4) or an .svg"
    )
    paint.add_argument(
        "--grid", metavar="N", type=commands.count, default=1, help="then add detail in N × N tiles (default: 1)"
    )
    translate = add("translate", "Train a translator between two looks of pictures, or apply one.", takes_run=False)
    translate.add_argument("dir", metavar="RUN", nargs="?", help="a trained translator, for --apply")
    translate.add_argument(
        "--run-dir", metavar="DIR", help="the run folder, or s3://BUCKET/PATH (default: a new one under runs/)"
    )
    translate.add_argument("--apply", metavar="IMAGE", help="translate this picture, or this folder of pictures")
    translate.add_argument("--out", metavar="FILE", help="the picture, or the folder, that --apply writes")
    translate.add_argument("--reverse", action="store_true", help="apply it from the target's look to the source's")
    for command in evaluate, export, record, paint:
        command.add_argument(
            "--policy",
            metavar="latest|best|STEPS",
            type=commands.policy_name,
            default="latest",
            help="the newest policy (the default), the best in evaluation, or the one kept at that step",
        )
    report = add("report", "Compare runs in one HTML page, with tables and figures for a paper.", takes_run=False)
    report.add_argument(
        "--episodes", metavar="N", type=commands.count, help="score every run again, on the same N episodes"
    )
    report.add_argument(
        "--baseline",
        metavar="random|module:f",
        action="append",
        default=[],
        help="add random actions, or your own function from an observation to an action (repeatable)",
    )
    report.add_argument("dirs", metavar="DIR", nargs="+", help="a run folder, or a folder of run folders")
    report.add_argument("--out", metavar="FILE", default="report.html", help="the page to write (default: report.html)")
    submit = add("submit", "Train on a Ray cluster: volery submit --address URL -- sac --env ID", takes_run=False)
    submit.add_argument("--address", metavar="URL", required=True, help=_DASHBOARD)
    submit.add_argument("--detach", action="store_true", help="return at once, and do not show the job's output")
    submit.add_argument(
        "arguments", metavar="ARGUMENT", nargs="+", help="after --, the arguments of train, or another volery command"
    )
    sweep = add(
        "sweep",
        "Train every combination in a file, or search its ranges. Repeat the command to continue.",
        takes_run=False,
    )
    sweep.add_argument("file", metavar="FILE", help="a config file with a [grid] of lists, or [ranges] to search")
    sweep.add_argument(
        "--parallel", metavar="N", type=commands.count, default=1, help="runs to train at a time (default: 1)"
    )
    sweep.add_argument("--dir", metavar="DIR", help="where the run folders go (default: runs/ plus the name of FILE)")
    sweep.add_argument("--address", metavar="URL", help=f"{_DASHBOARD}, to run the sweep there as one detached job")
    for command in train, config, resume, evaluate, export, record, paint, report, sweep:
        command.add_argument(
            "--trust-code", action="store_true", help="allow a stored run or policy to run any code that it names"
        )
    metrics = add("metrics", "Serve the metrics of all runs in a folder to Prometheus.", takes_run=False)
    metrics.add_argument("dir", metavar="DIR", nargs="?", help="the folder that holds the runs (default: runs)")
    metrics.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    metrics.add_argument("--port", type=commands.count, default=9464, help="the port to listen on (default: 9464)")
    return parser, subparsers.choices


def _help_with_settings(parser: _Parser, options: settings.Options, given: settings.Settings) -> str:
    """The help of a command that takes settings: an example, the settings, and then the command's own flags."""
    from volery.config.schema import is_changeable

    if options.command == "resume":
        positional, example = "DIR", "runs/my-run --steps 200000"
        described = settings.describe_all(None, {}, is_changeable)
    elif options.command == "translate":
        positional, example = (
            "(--source PATH --target PATH | RUN --apply IMAGE --out FILE)",
            "--source sim --target real",
        )
        described = settings.describe_translation()
    elif options.command == "check":
        positional, example = "ENV", "Pendulum-v1"
        described = settings.describe_all(None, {}, lambda key: key.startswith(_CHECK_KEY_PREFIXES))
    else:
        positional, example = "ALGO", f"{options.algorithm or 'sac'} --env ID --steps 20000"
        described = (settings.describe_all if options.help_all else settings.describe_common)(options.algorithm, given)
        if not options.help_all:
            name = options.algorithm or "ALGO"
            parser.epilog = (
                f"Presets and the environment change some defaults. To see a run's: volery config {name} --env ID\n"
                f"To see every setting: {parser.prog} {name} --help-all"
            )
    parser.usage = f"{parser.prog} {positional} [--SETTING VALUE ...] [options]"
    parser.description = f"{parser.description}\nExample: {parser.prog} {example}\n\n{described}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    return parser.format_help()


def _run(arguments: list[str]) -> int | None:
    parser, parsers = _parser()
    name = arguments[0] if arguments else "--help"
    if name not in parsers and not name.startswith("-"):
        raise UserError(f"there is no command {name}.{did_you_mean(name, parsers)}\nSee: volery --help")
    if name not in _COMMAND_FLAGS:
        options = parser.parse_args(arguments or [name])
        return commands.COMMANDS[name](options, {})
    for_parser, given = settings.split(arguments, _COMMAND_FLAGS[name])
    options = parser.parse_args(for_parser)
    if options.help or getattr(options, "help_all", False):
        print(_help_with_settings(parsers[name], options, given), end="")
        return 0
    return commands.COMMANDS[name](options, given)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        status = _run(list(sys.argv[1:] if arguments is None else arguments)) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would raise it again
        return 128 + signal.SIGPIPE
    except (UserError, RunFailed) as error:
        with contextlib.suppress(OSError):  # the terminal has been closed
            print("error: " + textwrap.indent(str(error), " " * 7).lstrip(), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:  # before a run had begun, or in a command that only reads
        return 130
    except Exception:  # noqa: BLE001 (the message of an error in the user's environment may quote a secret)
        print(redact_text(traceback.format_exc()), end="", file=sys.stderr)
        return 1
