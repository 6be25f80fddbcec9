"""The description in an export: all that a program without Volery needs to call the policy."""

import hashlib
from typing import Literal

from pydantic import Field, JsonValue

from volery.common.settings import JsonModel
from volery.common.spec import Spec

METADATA_KEY = "volery"
ACTION, STATE, NEXT_STATE = "action", "state/", "next_state/"
CHECKSUM_DIGITS = 64


def with_checksum(model: bytes) -> bytes:
    """Fills in an ONNX export's last metadata value, which ends the file, with the SHA-256 of all before it."""
    content = model[:-CHECKSUM_DIGITS]
    return content + hashlib.sha256(content).hexdigest().encode()


class TensorSpec(JsonModel):
    """An input or an output of an exported policy. It has a batch axis in front of `shape`."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class ExportSource(JsonModel):
    """Where an exported policy came from, and how good it was."""

    run: str
    """The name of the run's folder."""
    seed: int
    env_steps: int | None
    score: float | None
    """The mean return in the run's evaluation of these weights. None if they were not evaluated."""
    episodes: int | None
    evaluation: dict[str, JsonValue] = Field(default_factory=dict)
    """The `eval` settings that made the score's task differ from the training's, without the values of env_kwargs."""


class ExportDescription(JsonModel):
    """An export's inputs and outputs, and the preprocessing that its caller must do."""

    format: Literal[1, 2] = 2
    algorithm: str
    updates: int
    inputs: tuple[TensorSpec, ...]
    """Each leaf of the observation, as the environment returns it, and then the state."""
    outputs: tuple[TensorSpec, ...]
    """The action, and then the state for the next step."""
    state: str = f"Every {STATE} input is zero at an episode's start, and from then on the last step's {NEXT_STATE}."
    outside: dict[str, JsonValue]
    """The environment, and what was done to its observations and actions before the policy saw them."""
    spec: Spec
    """The spaces, and how images are prepared inside."""
    algo: dict[str, JsonValue]
    observation: dict[str, JsonValue] = Field(default_factory=dict)
    """The config's keys and tables that decide what the policy sees."""
    source: ExportSource | None = None
