"""The learner's settings."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from volery.common.settings import PositiveCount, Settings


class LearnerConfig(Settings):
    device: Annotated[str, StringConstraints(to_lower=True, pattern=r"(?i)^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the hidden layers; master weights, outputs and losses stay fp32. auto is bf16 on hardware that has it."""
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    """CPU threads for updates. By default the cores that the other roles leave, at most 4."""
    cuda_graphs: bool = True
    """On a GPU, capture each update once and replay it."""
