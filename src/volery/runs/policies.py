"""Policy files: weights in safetensors, with all that is needed to rebuild the policy in their metadata."""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from pydantic import Field, JsonValue, ValidationError

from volery.common.agent import Weights
from volery.common.errors import UserError
from volery.common.files import write_atomically
from volery.common.picture import SMALLEST_IMAGE
from volery.common.settings import OBSERVATION_SETTINGS, Record
from volery.common.spec import Columns, Spec
from volery.learner.agent import TorchAgent
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import config_type, find_algorithm
from volery.learner.migration import WEIGHTS_FORMAT
from volery.runs.description import METADATA_KEY, Description
from volery.runs.folder import RunFolder

_IN_A_RUN = "policy", "checkpoints"


class PolicyInfo(Record):
    format: int = WEIGHTS_FORMAT
    algorithm: str
    algo: dict[str, JsonValue]
    spec: Spec
    observation: dict[str, JsonValue] = Field(default_factory=dict)
    """The config's keys and tables that decide what it sees."""
    action_repeat: int | None = None
    """How often its caller is to apply each action."""
    updates: int = 0
    mean_return: float | None = None
    """On the episodes that choose the best policy."""


def action_repeat_of(env: str, setting: int) -> int:
    """ALE repeats actions itself."""
    return 1 if env.rpartition(":")[2].startswith("ALE/") else setting


def write_policy(path: Path, info: PolicyInfo, tensors: Columns) -> None:
    write_atomically(path, safetensors.numpy.save(tensors, {METADATA_KEY: info.model_dump_json()}))


def read_policy(path: Path) -> tuple[PolicyInfo, Columns]:
    try:
        with safetensors.safe_open(path, "np") as file:
            info = PolicyInfo.model_validate_json((file.metadata() or {})[METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a Volery policy, or is damaged: {error}") from error
    if info.format > WEIGHTS_FORMAT:
        raise UserError(f"{path} has format {info.format}, which needs a newer Volery.")
    return (info if info.observation else _with_settings_from_beside(info, path)), tensors


def _with_settings_from_beside(info: PolicyInfo, path: Path) -> PolicyInfo:
    """A policy of format 1 left them to its run's config, or to an export's description."""
    pixels: dict[str, JsonValue] = {"stack": info.spec.stack, "smallest_image": SMALLEST_IMAGE}
    observation: dict[str, Any] = {"pixels": pixels}
    repeat: JsonValue = None
    root = next((parent.parent for parent in list(path.resolve().parents)[:2] if parent.name in _IN_A_RUN), None)
    if root and (folder := RunFolder(root)).config.is_file():
        stored = tomllib.loads(folder.config.read_text(encoding="utf-8-sig"))
        observation = {key: stored[key] for key in OBSERVATION_SETTINGS if key in stored}
        observation["pixels"] = pixels | stored.get("pixels", {})
        repeat = action_repeat_of(stored["env"], stored.get("pixels", {}).get("action_repeat", 1))
    elif (beside := path.with_suffix(".json")).is_file():
        with contextlib.suppress(ValidationError):
            outside = Description.model_validate_json(beside.read_bytes()).outside
            repeat = pixels["action_repeat"] = outside["action_repeat"]
            observation["wrappers"] = outside["wrappers"]
    return PolicyInfo.model_validate(dict(info) | {"observation": observation, "action_repeat": repeat})


class BestPolicyFile:
    """A `volery.actors.evaluator.BestPolicy`."""

    def __init__(self, path: Path, info: PolicyInfo) -> None:
        self._path, self._info = path, info

    def read(self) -> Weights | None:
        try:
            info, tensors = read_policy(self._path)
            migrated = build_agent(info, tensors).policy.state_dict()
        except UserError:  # there is none yet, or it is damaged
            return None
        return Weights((0, info.updates), {name: tensor.numpy() for name, tensor in migrated.items()})

    def write(self, weights: Weights, mean_return: float | None) -> None:
        info = self._info.model_copy(update={"updates": weights.updates, "mean_return": mean_return})
        write_policy(self._path, info, weights.tensors)


def algo_config(info: PolicyInfo) -> AlgorithmConfig:
    with _fitting_the_code(info):
        kind = config_type(info.algorithm, info.algo)
        is_unscaled = info.format == 1 and "normalize_rewards" in kind.model_fields
        return kind.model_validate(({"normalize_rewards": False} if is_unscaled else {}) | info.algo)


def build_agent(info: PolicyInfo, tensors: Columns) -> TorchAgent:
    with _fitting_the_code(info):
        agent = TorchAgent(find_algorithm(info.algorithm), algo_config(info), info.spec)
        agent.load(tensors, info.format)
    return agent


@contextlib.contextmanager
def _fitting_the_code(info: PolicyInfo) -> Iterator[None]:
    try:
        yield
    except (ValidationError, RuntimeError) as error:
        raise UserError(
            f"the stored policy does not fit the code of {info.algorithm} as it is now:\n{error}"
        ) from error
