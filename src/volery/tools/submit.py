"""Giving a cluster a command to run."""

import shlex
from collections.abc import Sequence

from volery.common.errors import UserError
from volery.common.secrets import redacted_command
from volery.common.store import REDIS_VARIABLE
from volery.runtime.ray.jobs import JobClient
from volery.telemetry.terminal import print_message


def submit(address: str, arguments: Sequence[str], *, detach: bool) -> int:
    """Run `volery ARGUMENTS` as a Ray job with a copy of the working directory. Gives its exit status."""
    _refuse_secrets(arguments)
    jobs = JobClient(address)
    job = jobs.submit(arguments, working_dir=True)
    at = f"--address {shlex.quote(address)} {job}"
    commands = f"  follow it  ray job logs --follow {at}\n  stop it    ray job stop {at}"
    print_message(f"submitted {job}\n{commands}")
    try:
        return 0 if detach else jobs.follow(job, print_message)
    except KeyboardInterrupt:
        print_message(f"\nthe job goes on\n{commands}", is_problem=True)
        raise


def ask(address: str, arguments: Sequence[str]) -> int:
    """The same for a short command about a run folder there, of which only its own output is shown."""
    jobs = JobClient(address)
    return jobs.follow(jobs.submit(arguments, working_dir=False), print_message)


def _refuse_secrets(arguments: Sequence[str]) -> None:
    """Ray shows a job's command, and its environment too, in the job list."""
    shown = redacted_command(list(arguments))
    for place, (given, masked) in enumerate(zip(arguments, shown, strict=True)):
        if given != masked:
            is_value = place > 0 and not given.startswith("--") and arguments[place - 1].startswith("--")
            words = shown[place - is_value : place + 1]
            way_out = (
                f"Leave it out, and put the URL in {REDIS_VARIABLE} where the cluster's head is started."
                if words[0].partition("=")[0].lower() == "--redis"
                else "Have your code read it from an environment variable of the cluster's nodes, "
                "or give the setting in a file with --config, which is uploaded but not shown."
            )
            raise UserError(f"{' '.join(words)} holds a secret, which Ray's job list and logs would show.\n{way_out}")
