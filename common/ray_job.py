"""What a process that was started as a Ray job can tell from its environment variables."""

import json
import os
from pathlib import Path

_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def job_address() -> str | None:
    """The cluster's address, if this is a Ray job. RAY_ADDRESS alone does not show that: people set it in shells."""
    return os.environ.get("RAY_ADDRESS", "auto") if _JOB_CONFIG_VARIABLE in os.environ else None


def job_working_dir() -> Path | None:
    """The working directory if it is a Ray job's uploaded copy, which Ray deletes after the job. Otherwise None."""
    runtime_env = json.loads(os.environ.get(_JOB_CONFIG_VARIABLE, "{}")).get("runtime_env", {})
    return Path.cwd() if runtime_env.get("working_dir") else None
