"""What is needed to know about a Ray cluster without importing Ray: resource requests, and whether this is a job."""

import json
import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from volery.common.settings import FromJson, NonNegative, Settings

MIN_RESOURCE_REQUEST = 0.0001
"""The least that Ray counts."""


def _countable(amount: float) -> float:
    if 0 < amount < MIN_RESOURCE_REQUEST or (amount > 1 and not amount.is_integer()):
        raise ValueError(f"must be a share from {MIN_RESOURCE_REQUEST} to 1, or a whole number")
    return amount


def _custom(resources: dict[str, float]) -> dict[str, float]:
    if own := {"CPU", "GPU", "memory", "object_store_memory"} & set(resources):
        raise ValueError(f"must not name {min(own)}, which is no custom resource")
    return resources


ResourceAmount = Annotated[NonNegative, AfterValidator(_countable)]


class ResourceConfig(Settings):
    cpus: ResourceAmount | None = None
    """On a cluster, the CPUs to reserve for each. By default almost none, or with --autoscaling 1 for the learner and
    each actor, and 0.25 for the others."""
    gpus: ResourceAmount | None = None
    """On a cluster, the GPUs or share of one to reserve for each. By default 1 for a learner that can use one."""
    resources: Annotated[dict[str, ResourceAmount], FromJson, AfterValidator(_custom)] = Field(default_factory=dict)
    """On a cluster, the custom resources to reserve for each: a table, or JSON."""


_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def job_address() -> str | None:
    """The cluster that runs this job. RAY_ADDRESS alone is not enough: people set it in their shells."""
    return os.environ.get("RAY_ADDRESS", "auto") if _JOB_CONFIG in os.environ else None


def job_working_dir() -> Path | None:
    """The working directory, if it is an uploaded copy, which Ray deletes after the job."""
    runtime_env = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {})
    return Path.cwd() if runtime_env.get("working_dir") else None
