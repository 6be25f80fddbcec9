"""The learner's settings."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from volery.common.settings import PositiveCount, Settings


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name.lower()):
        raise ValueError("must be auto, cpu, cuda or cuda:N")
    return name.lower()


class LearnerConfig(Settings):
    device: Annotated[str, AfterValidator(_device)] = "auto"
    """auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the hidden layers; master weights, outputs and losses stay fp32. auto is bf16 on hardware that has it."""
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    """CPU threads for updates. By default the cores that the other roles leave, at most 4."""
    cuda_graphs: bool = True
    """On a GPU, capture each update once and replay it."""
