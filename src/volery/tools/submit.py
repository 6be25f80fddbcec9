"""`volery submit`: running a command on a Ray cluster as a job."""

import shlex
from collections.abc import Sequence

from volery.common.errors import UserError
from volery.common.secrets import redacted_command
from volery.common.store import REDIS_VARIABLE
from volery.runtime.ray.jobs import JobClient
from volery.telemetry.terminal import print_message


def submit(address: str, arguments: Sequence[str], *, detach: bool) -> int:
    """Runs `volery ARGUMENTS` as a Ray job with a copy of the working directory. Returns its exit status."""
    _refuse_secrets(arguments)
    jobs = JobClient(address)
    job = jobs.submit(arguments, working_dir=True)
    job_arguments = f"--address {shlex.quote(address)} {job}"
    commands = f"  follow it  ray job logs --follow {job_arguments}\n  stop it    ray job stop {job_arguments}"
    print_message(f"submitted {job}\n{commands}")
    try:
        return 0 if detach else jobs.follow(job, print_message)
    except KeyboardInterrupt:
        print_message(f"\nthe job goes on\n{commands}", is_problem=True)
        raise


def run_on_cluster(address: str, arguments: Sequence[str]) -> int:
    """Runs a short command about a run folder as a Ray job. Nothing is uploaded, and only its output is shown."""
    jobs = JobClient(address)
    return jobs.follow(jobs.submit(arguments, working_dir=False), print_message)


def _refuse_secrets(arguments: Sequence[str]) -> None:
    """Ray shows a job's command, and its environment too, in the job list."""
    shown = redacted_command(list(arguments))
    for index, (given, redacted) in enumerate(zip(arguments, shown, strict=True)):
        if given != redacted:
            is_value = index > 0 and not given.startswith("--") and arguments[index - 1].startswith("--")
            words = shown[index - is_value : index + 1]
            fix = (
                f"Leave it out, and put the URL in {REDIS_VARIABLE} where the cluster's head is started."
                if words[0].partition("=")[0].lower() == "--redis"
                else "Have your code read it from an environment variable of the cluster's nodes, "
                "or give the setting in a file with --config, which is uploaded but not shown."
            )
            raise UserError(f"{' '.join(words)} holds a secret, which Ray's job list and logs would show.\n{fix}")
