"""The resources that a role requests on a Ray cluster. Each role's config section has these settings."""

from typing import Annotated

from pydantic import AfterValidator, Field

from volery.common.settings import FromJson, NonNegative, Settings

MIN_RESOURCE_REQUEST = 0.0001
"""The smallest amount of a resource that Ray counts."""


def _check_amount(amount: float) -> float:
    if 0 < amount < MIN_RESOURCE_REQUEST or (amount > 1 and not amount.is_integer()):
        raise ValueError(f"must be a share from {MIN_RESOURCE_REQUEST} to 1, or a whole number")
    return amount


def _check_custom_resources(resources: dict[str, float]) -> dict[str, float]:
    if built_in := {"CPU", "GPU", "memory", "object_store_memory"} & set(resources):
        raise ValueError(f"must not name {min(built_in)}, which is not a custom resource")
    return resources


ResourceAmount = Annotated[NonNegative, AfterValidator(_check_amount)]


class ResourceConfig(Settings):
    """The Ray resources that each process of a role reserves."""

    cpus: ResourceAmount | None = None
    """CPUs to reserve for each process on a Ray cluster (num_cpus). By default almost none. With --autoscaling, the
    default is 1 for an actor, learner.threads (or 1) for the learner, and 0.25 for the other roles."""
    gpus: ResourceAmount | None = None
    """GPUs to reserve for each process on a Ray cluster (num_gpus); a fraction shares one. By default 1 for a learner
    that can use a GPU, and otherwise 0."""
    resources: Annotated[dict[str, ResourceAmount], FromJson, AfterValidator(_check_custom_resources)] = Field(
        default_factory=dict
    )
    """Custom Ray resources to reserve for each process on a cluster, as a table or JSON. Use them to keep a role on the
    nodes that offer them."""
