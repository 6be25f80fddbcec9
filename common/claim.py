"""What a role asks of a Ray cluster. Each role's config section has these settings."""

from typing import Annotated

from pydantic import AfterValidator, Field

from volery.common.settings import FromJson, NonNegative, Settings

SMALLEST_CLAIM = 0.0001
"""The least that Ray counts."""


def _countable(amount: float) -> float:
    if 0 < amount < SMALLEST_CLAIM or (amount > 1 and not amount.is_integer()):
        raise ValueError(f"must be a share from {SMALLEST_CLAIM} to 1, or a whole number")
    return amount


def _custom(resources: dict[str, float]) -> dict[str, float]:
    if own := {"CPU", "GPU", "memory", "object_store_memory"} & set(resources):
        raise ValueError(f"must not name {min(own)}, which is no custom resource")
    return resources


Amount = Annotated[NonNegative, AfterValidator(_countable)]


class ClaimConfig(Settings):
    cpus: Amount | None = None
    """On a cluster, the CPUs to reserve for each. By default almost none, or with --autoscaling 1 for the learner and
    each actor, and 0.25 for the others."""
    gpus: Amount | None = None
    """On a cluster, the GPUs or share of one to reserve for each. By default 1 for a learner that can use one."""
    resources: Annotated[dict[str, Amount], FromJson, AfterValidator(_custom)] = Field(default_factory=dict)
    """On a cluster, the custom resources to reserve for each: a table, or JSON."""
