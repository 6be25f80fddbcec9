"""A run in the terminal: a live panel, or plain lines when the output is not a terminal."""

import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from volery.common.metrics import DEFAULT_MAX_EPISODE_STEPS
from volery.common.secrets import redact_text
from volery.common.signals import leave_closed_terminal
from volery.runs.status import Status

_LINE_EVERY_SECONDS = 10.0


def status_fields(status: Status) -> dict[str, str]:
    """The status as text by label, for the panel, the plain lines and `volery status`."""
    if status.kind == "translator":
        fields = {"updates": f"{status.updates:,}/{status.steps:,}", "losses": status.detail or "-"}
        return fields | (
            {"updates/s": f"{status.updates_per_second:,.1f}"} | _time_left(status) if status.is_live else {}
        )
    fields = {
        "steps": f"{status.position:,}/{status.steps:,}",
        "updates": f"{status.updates:,}",
        "return": _score(status.episode_return, status.success_rate),
        "eval": _evaluation(status),
        "replay": f"{status.replay_steps:,} ({status.replay_steps / status.replay_capacity:.0%})",
    }
    if status.listen and status.is_live:
        fields["clients"] = f"{len(status.clients)} at {status.listen}"
    if status.intervention_rate:
        fields["intervened"] = f"{status.intervention_rate:.1%} of recent steps"
    if status.detail and status.is_live:
        fields["now"] = status.detail
    if status.stop_reason:
        fields["ended by"] = status.stop_reason
    if status.env_values:
        fields["env"] = ", ".join(f"{name} {value!s:.40}" for name, value in status.env_values.items())
    if status.diagnosis:
        fields["diagnosis"] = " ".join(each.message[0].upper() + each.message[1:] for each in status.diagnosis)
    if status.bad_steps:
        fields["bad steps"] = f"{status.bad_steps:,} (their episodes are left out of the return)"
    if status.is_live:
        waiting = Counter((role.role, role.waiting_on) for role in status.roles if role.waiting_on)
        waits = [f"{f'{n} {role}s' if n > 1 else role} for {on}" for (role, on), n in waiting.items()]
        fields |= {
            "steps/s": f"{status.steps_per_second:,.0f}",
            "updates/s": f"{status.updates_per_second:,.0f}",
            **_time_left(status),
            "bottleneck": f"{status.bottleneck} ({status.advice})" if status.advice else status.bottleneck,
            "waiting": ", ".join(waits) or "nobody",
        }
    return fields


def _time_left(status: Status) -> dict[str, str]:
    rate = {"steps": status.steps_per_second, "updates": status.updates_per_second}[status.unit]
    left, is_preparing = max(0, status.steps - status.position), status.kind == "policy" and bool(status.detail)
    return {"time left": str(timedelta(seconds=round(min(left / rate, 1e9)))) if rate > 0 and not is_preparing else "-"}


def _evaluation(status: Status) -> str:
    if count := status.eval_bad_episodes:
        return f"none (a bad step cut {count} episode{'s' * (count > 1)} short)"
    text = _score(status.eval_return, status.eval_success_rate)
    if count := status.eval_cut_episodes:
        cut_off = f"{count} episode{'s' * (count > 1)} cut off at {DEFAULT_MAX_EPISODE_STEPS:,} steps"
        text += f" ({cut_off}: set --eval.max-episode-steps)"
    return text


def _score(value: float | None, success_rate: float | None) -> str:
    text = "-" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return text if success_rate is None else f"{text} ({success_rate:.0%} success)"


class StatusDisplay:
    """Shows a live run in the terminal."""

    def __init__(self) -> None:
        self._live = Live(console=Console(), auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        self._printed_at = time.monotonic()

    def show(self, status: Status) -> None:
        if self._live:
            with _ignoring_closed_terminal():
                self._live.start()
                self._live.update(_panel(status), refresh=True)
        elif time.monotonic() - self._printed_at >= _LINE_EVERY_SECONDS:
            self._printed_at = time.monotonic()
            fields = status_fields(status)
            if status.diagnosis:  # whose messages have been printed as warnings
                fields["diagnosis"] = ", ".join(each.problem.replace("_", " ") for each in status.diagnosis)
            print_message(" | ".join(f"{name} {value}" for name, value in fields.items()))

    def close(self) -> None:
        if self._live:
            with _ignoring_closed_terminal():
                self._live.stop()


@contextlib.contextmanager
def _ignoring_closed_terminal() -> Iterator[None]:
    """A closed terminal or pipe is no reason to lose a run."""
    try:
        yield
    except OSError:
        leave_closed_terminal()


def _panel(status: Status) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim")
    grid.add_row(f"{status.position / status.steps:.0%}", ProgressBar(status.steps, status.position, width=40))
    for name, value in status_fields(status).items():
        grid.add_row(name, Text(value))
    title = Text(f"{status.algorithm} on {status.env}: {status.state}")
    return Panel(grid, title=title, title_align="left")


def print_message(message: str, *, is_problem: bool = False) -> None:
    """The streams are looked up each time, because the live panel replaces them to keep lines above itself."""
    with _ignoring_closed_terminal():
        print(redact_text(message), file=sys.stderr if is_problem else sys.stdout, flush=True)


class ConsoleHandler(logging.Handler):
    """A logging handler that prints above the live panel."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.INFO <= record.levelno < logging.ERROR:  # errors are raised too, and the caller shows them
            return
        is_warning = record.levelno == logging.WARNING
        print_message(f"warning: {record.getMessage()}" if is_warning else record.getMessage(), is_problem=is_warning)
