"""Giving a cluster a command to run."""

import shlex
from collections.abc import Sequence

from volery.common.board import REDIS_VARIABLE
from volery.runtime.ray.jobs import Jobs
from volery.telemetry.terminal import say


def submit(address: str, arguments: Sequence[str], *, detach: bool) -> int:
    """Run `volery ARGUMENTS` as a Ray job with a copy of the working directory. Gives its exit status."""
    jobs = Jobs(address)
    job = jobs.submit(*_without_redis(arguments), working_dir=True)
    at = f"--address {shlex.quote(address)} {job}"
    commands = f"  follow it  ray job logs --follow {at}\n  stop it    ray job stop {at}"
    say(f"submitted {job}\n{commands}")
    try:
        return 0 if detach else jobs.follow(job, say)
    except KeyboardInterrupt:
        say(f"\nthe job goes on\n{commands}", is_problem=True)
        raise


def ask(address: str, arguments: Sequence[str]) -> int:
    """The same for a short command about a run folder there, of which only its own output is shown."""
    jobs = Jobs(address)
    return jobs.follow(jobs.submit(arguments, {}, working_dir=False), say)


def _without_redis(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Ray writes a job's command into its log, so a URL with a password goes in the environment."""
    kept, variables, rest = [], {}, iter(arguments)
    for argument in rest:
        flag, has_value, value = argument.partition("=")
        if flag.lower() == "--redis":
            variables[REDIS_VARIABLE] = value if has_value else next(rest, "")
        else:
            kept.append(argument)
    return kept, variables
