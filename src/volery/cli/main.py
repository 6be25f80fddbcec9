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

_OWN_FLAGS = {
    "train": ("--help", "--help-all", *commands.TRAIN_FLAGS),
    "resume": ("--help", "--trust-code"),
    "check": ("--help", "--algorithm", "--preset", "--config"),
    "config": ("--help", "--help-all", "--preset", "--config", "--trust-code"),
}
"""For the commands on which every other flag is a config key."""
_DASHBOARD = "a Ray cluster's dashboard, such as http://127.0.0.1:8265"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee: {self.prog} --help")


def _parser() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="volery", description="Train reinforcement-learning agents, on one machine or on Ray.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str, *, of_a_run: bool = True) -> _Parser:
        command = subparsers.add_parser(
            name, help=summary, description=summary, add_help=name not in _OWN_FLAGS, allow_abbrev=False
        )
        if name in _OWN_FLAGS:
            command.add_argument("-h", "--help", action="store_true", help="show this, with the settings")
        if of_a_run:
            command.add_argument("dir", metavar="DIR", nargs="?" if name in _OWN_FLAGS else None, help="the run folder")
        return command

    check = add("check", "Try an environment, and say what is wrong with it.", of_a_run=False)
    check.add_argument("env", metavar="ENV", nargs="?", help="a Gymnasium id, module:Id or module:factory")
    check.add_argument("--algorithm", metavar="ALGO", help="the one to judge it for; by default all")
    train = add("train", "Start a run, as in: volery train sac --env Pendulum-v1", of_a_run=False)
    config = add("config", "List the algorithms and presets, or print the config that train would use.", of_a_run=False)
    for command in train, config:
        names = f"{', '.join(ALGORITHMS)} or module:Class; --help lists its settings"
        command.add_argument("algorithm", metavar="ALGO", nargs="?", help=names)
        command.add_argument("--help-all", action="store_true", help="like --help, with the rarely used settings too")
    for command in check, train, config:
        command.add_argument("--preset", metavar="NAME", action="append", default=[], help="may be given several times")
        command.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags override it")
    train.add_argument("--run-dir", metavar="DIR", help="the run folder; by default a new one under runs/")
    train.add_argument(
        "--resume-if-present",
        action="store_true",
        help="continue the run in --run-dir, if there is one; by default the folder is named after the settings",
    )
    add("resume", "Continue a run, however it ended.")
    add("status", "Show how a run is doing, live or afterwards.").add_argument("--json", action="store_true")
    add("scale", "Change the number of actors of a live run.").add_argument("count", metavar="N", type=commands.count)
    add("stop", "Save a checkpoint and end a live run.")
    for name in "status", "scale", "stop":
        subparsers.choices[name].add_argument("--address", metavar="URL", help=f"{_DASHBOARD}, if DIR is only there")
    evaluate = add("eval", "Score a run's policy with deterministic actions.")
    record = add("record", "Write a policy's episodes as demonstrations, for --demos.")
    record.add_argument("--out", metavar="FILE", required=True, help="such as demos.safetensors")
    record.add_argument("--episodes", metavar="N", type=commands.count, default=10, help="default: 10")
    evaluate.add_argument("--episodes", metavar="N", type=commands.count, help="default: the run's eval.episodes")
    evaluate.add_argument("--max-episode-steps", metavar="N", type=commands.count, help="cut each episode off there")
    for command in evaluate, record:
        command.add_argument("--seed", metavar="S", type=commands.count, default=0, help="episode i starts from S + i")
    evaluate.add_argument("--json", action="store_true")
    evaluate.add_argument("--video", metavar="FILE", help="film the first three episodes, as .mp4 or .gif")
    export = add("export", "Write a run's policy for use elsewhere.")
    export.add_argument("--out", metavar="FILE", required=True, help=".onnx, or .safetensors with a .json beside it")
    for command in evaluate, export, record:
        command.add_argument("--policy", type=str.lower, choices=("latest", "best"), default="latest")
    for command in train, config, subparsers.choices["resume"], evaluate, export, record:
        command.add_argument(
            "--trust-code", action="store_true", help="let the run or policy that is opened run any code that it names"
        )
    report = add("report", "Compare runs in one HTML page, with a table as CSV and LaTeX.", of_a_run=False)
    report.add_argument("dirs", metavar="DIR", nargs="+", help="a run folder, or a folder of them")
    report.add_argument("--out", metavar="FILE", default="report.html", help="default: report.html")
    submit = add("submit", "Train on a Ray cluster: volery submit --address URL -- sac --env ID", of_a_run=False)
    submit.add_argument("--address", metavar="URL", required=True, help=_DASHBOARD)
    submit.add_argument("--detach", action="store_true", help="return at once, and do not show the job's output")
    submit.add_argument("arguments", metavar="ARGUMENT", nargs="+", help="after --: those of train, or another command")
    sweep = add("sweep", "Train every combination in a file. Repeat the command to go on.", of_a_run=False)
    sweep.add_argument("file", metavar="FILE", help="a config file with a [grid] table of lists")
    sweep.add_argument("--parallel", metavar="N", type=commands.count, default=1, help="runs at a time; default: 1")
    sweep.add_argument("--dir", metavar="DIR", help="where the run folders go; by default runs/ and the file's name")
    sweep.add_argument("--address", metavar="URL", help=f"{_DASHBOARD}, to run the sweep there as one detached job")
    metrics = add("metrics", "Serve the metrics of all runs in a folder to Prometheus.", of_a_run=False)
    metrics.add_argument("dir", metavar="DIR", nargs="?", help="default: runs")
    metrics.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    metrics.add_argument("--port", type=commands.count, default=9464, help="default: 9464")
    return parser, subparsers.choices


def _run(arguments: list[str]) -> int | None:
    parser, parsers = _parser()
    name = arguments[0] if arguments else "--help"
    if name not in parsers and not name.startswith("-"):
        raise UserError(f"there is no command {name}.{did_you_mean(name, parsers)}\nSee: volery --help")
    own, given = settings.split(arguments, _OWN_FLAGS[name]) if name in _OWN_FLAGS else (arguments or [name], {})
    options = parser.parse_args(own)
    if name in _OWN_FLAGS and (options.help or getattr(options, "help_all", False)):
        print(parsers[name].format_help(), commands.settings_help(options, given), sep="\n")
        return 0
    return commands.COMMANDS[name](options, given)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        status = _run(list(sys.argv[1:] if arguments is None else arguments)) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would raise it again
        return 128 + signal.SIGPIPE
    except (UserError, RunFailed) as error:
        with contextlib.suppress(OSError):  # the terminal has been closed
            print("error: " + textwrap.indent(str(error), " " * 7).lstrip(), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:  # before a run had begun, or in a command that only reads
        return 130
    except Exception:  # noqa: BLE001 (as from the user's environment, whose message may quote a key)
        print(redact_text(traceback.format_exc()), end="", file=sys.stderr)
        return 1
