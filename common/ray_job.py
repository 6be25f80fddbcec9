"""What a process that was started as a Ray job can tell from its environment."""

import json
import os
from pathlib import Path

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def job_address() -> str | None:
    """The cluster that runs this job. RAY_ADDRESS alone is not enough: people set it in their shells."""
    return os.environ.get("RAY_ADDRESS", "auto") if _JOB_CONFIG in os.environ else None


def working_copy() -> Path | None:
    """The working directory, if it is an uploaded copy, which Ray deletes after the job."""
    runtime_env = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {})
    return Path.cwd() if runtime_env.get("working_dir") else None
