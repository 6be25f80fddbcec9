"""The learner's settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from volery.common.claim import ClaimConfig
from volery.common.settings import PositiveCount


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name.lower()):
        raise ValueError("must be auto, cpu, cuda or cuda:N")
    return name.lower()


class LearnerConfig(ClaimConfig):
    device: Annotated[str, AfterValidator(_device)] = "auto"
    """auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the hidden layers; master weights, outputs and losses stay fp32. auto is bf16 on hardware that has it."""
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    """CPU threads for updates. By default half the cores, at most 4."""
    capture: bool = True
    """Record each update once and replay it: on a GPU always, and on a CPU if it is small and has no images. Your own
    algorithm or network is recorded only if its class sets capturable = True."""

    @model_validator(mode="after")
    def _has_its_gpu(self) -> Self:
        if self.gpus == 0 and self.device.startswith("cuda"):
            raise ValueError(f"learner.device is {self.device}, so learner.gpus cannot be 0")
        return self
