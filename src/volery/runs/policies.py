"""Policy files: weights in safetensors, with all that is needed to rebuild the policy in their metadata."""

import bisect
import contextlib
import logging
import sys
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import Field, JsonValue, ValidationError, field_validator

from volery.common import tensor_file
from volery.common.agent import Weights
from volery.common.errors import UserError
from volery.common.image import SMALLEST_IMAGE
from volery.common.locations import AnyPath, Location, locate, storage_at, write_atomically
from volery.common.secrets import redacted
from volery.common.settings import OBSERVATION_SETTINGS, JsonModel, normalize_key
from volery.common.spec import Columns, Spec
from volery.common.storage import Readable, Storage
from volery.learner.agent import TorchAgent
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import config_type, find_algorithm
from volery.learner.migration import WEIGHTS_FORMAT
from volery.runs.export_format import METADATA_KEY, ExportDescription, ExportSource
from volery.runs.folder import RunFolder
from volery.runs.manifest import POLICY_FILE, Manifest
from volery.runs.trust import CodeReference, policy_code_references, refuse_untrusted

FIRST_POLICY = "0"
"""The policy that a run started with."""
_POLICY_FOLDERS = "policy", "checkpoints"

logger = logging.getLogger(__name__)


class PolicyInfo(JsonModel):
    """The metadata of a policy file."""

    format: int = WEIGHTS_FORMAT
    algorithm: str
    algo: dict[str, JsonValue]
    spec: Spec
    observation: dict[str, JsonValue] = Field(default_factory=dict)
    """The config's keys and tables that decide what the policy sees."""
    action_repeat: int | None = None
    """How many times the caller must apply each action."""
    has_bounds_of_data: bool = False
    """Whether it was trained offline without an environment, so that its actions' bounds may be those of its data."""
    updates: int = 0
    mean_return: float | None = None
    """The mean return on the episodes that choose the best policy."""
    source: ExportSource | None = None
    """In an export, the run that it came from."""

    @field_validator("algo")
    @classmethod
    def _normalize_code_keys(cls, algo: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Settings would read `Network` as `network`, so `code` must find it too."""
        paths = {key: normalize_key(key) for key in algo if normalize_key(key) in ("learner", "network")}
        return {paths.get(key, key): value for key, value in algo.items()}

    @property
    def code(self) -> set[CodeReference]:
        return policy_code_references(
            {"algorithm": self.algorithm} | {f"algo.{key}": each for key, each in self.algo.items()}
        )


def action_repeat_of(env: str, setting: int) -> int:
    """How many times a caller must apply each action. For ALE it is 1, as ALE repeats actions itself."""
    return 1 if env.rpartition(":")[2].startswith("ALE/") else setting


def encode_policy(info: PolicyInfo, tensors: Columns) -> bytes:
    """Redacts the secrets in the wrappers' arguments, as a policy file may be shared."""
    info = info.model_copy(update={"observation": redacted(info.observation)})
    return tensor_file.encode(tensors, {METADATA_KEY: info.model_dump_json()})


def write_policy(path: Location, info: PolicyInfo, tensors: Columns) -> None:
    """Writes a policy file outside a run folder."""
    write_atomically(path, encode_policy(info, tensors))


def holds_policy(file: Readable) -> bool:
    return METADATA_KEY in tensor_file.read_metadata(file)


def read_policy(file: Readable) -> tuple[PolicyInfo, Columns]:
    """Reads a policy file, without importing any code that it names."""
    try:
        tensors, metadata = tensor_file.read(file)
        info = PolicyInfo.model_validate_json(metadata[METADATA_KEY])
        tensor_file.require_checksum(metadata, info.format)
    except (OSError, KeyError, ValueError) as error:
        raise UserError(f"{file} is not a Volery policy, or is damaged: {error}") from error
    if info.format > WEIGHTS_FORMAT:
        raise UserError(f"{file} has format {info.format}, which needs a newer Volery.")
    return (info if info.observation else _with_format_1_settings(info, locate(str(file)))), tensors


def open_policy(path: AnyPath, which: str, trust_code: bool) -> tuple[PolicyInfo, Columns]:
    """Reads the policy of a run folder or a file, and checks that the code `build_agent` will import is trusted."""
    if which not in ("latest", "best") and not which.isdecimal():
        raise UserError(f"a run's policies are latest, best and those kept at some step, and none is {which!r}.")
    file = storage_at(source := locate(path))
    info, tensors = read_policy(file) if file.is_file() else _read_run_policy(RunFolder.existing(path), which)
    if not trust_code:
        refuse_untrusted(source, info.code)
    return info, tensors


def _read_run_policy(folder: RunFolder, which: str) -> tuple[PolicyInfo, Columns]:
    """The latest policy is a copy of the newest checkpoint's, so if it is damaged, that one is read instead."""
    try:
        return read_policy(folder.policy(which))
    except UserError as error:
        checkpoints = Manifest.read(folder).checkpoints
        for checkpoint in reversed(checkpoints if which == "latest" else ()):
            if not checkpoint.damage(folder, only=POLICY_FILE):
                logger.warning("%s. Using the policy of checkpoint %s.", error, checkpoint.name)
                return read_policy(folder.checkpoints / checkpoint.name / POLICY_FILE)
        if folder.policy(which).exists():
            raise
    if which.isdecimal():
        raise UserError(f"{folder} kept no policy at step {which}. See its folder policy, and checkpoint.policy_every.")
    when = "each checkpoint" if which == "latest" else "an evaluation"
    raise UserError(f"{folder} has no {which} policy. One is written after {when}.")


def _with_format_1_settings(info: PolicyInfo, path: Location) -> PolicyInfo:
    """A policy of format 1 has no observation settings. They are in its run's config or export's description."""
    pixels: dict[str, JsonValue] = {"stack": info.spec.stack, "smallest_image": SMALLEST_IMAGE}
    observation: dict[str, Any] = {"pixels": pixels}
    repeat: JsonValue = None
    parent = path.resolve().parent
    root = next((each.parent for each in (parent, parent.parent) if each.name in _POLICY_FOLDERS), None)
    if root and (folder := RunFolder(root)).config.exists():
        stored = tomllib.loads(folder.config.read_bytes().decode("utf-8-sig"))
        observation = {key: stored[key] for key in OBSERVATION_SETTINGS if key in stored}
        observation["pixels"] = pixels | stored.get("pixels", {})
        repeat = action_repeat_of(stored["env"], stored.get("pixels", {}).get("action_repeat", 1))
    elif (description_file := storage_at(path.with_suffix(".json"))).is_file():
        with contextlib.suppress(ValidationError):
            outside = ExportDescription.model_validate_json(description_file.read_bytes()).outside
            repeat = pixels["action_repeat"] = outside["action_repeat"]
            observation["wrappers"] = outside["wrappers"]
    return PolicyInfo.model_validate(dict(info) | {"observation": observation, "action_repeat": repeat})


class PolicyFile:
    """One of a run's policy files. It implements `volery.actors.evaluator.StoredPolicy`."""

    def __init__(self, file: Storage, info: PolicyInfo) -> None:
        self._file, self._info = file, info

    def read(self) -> Weights | None:
        try:
            info, tensors = read_policy(self._file)
            if info.code != self._info.code:  # it is another run's
                return None
            migrated = build_agent(info, tensors).policy.state_dict()
        except UserError:  # there is none yet, or it is damaged
            return None
        return Weights((0, info.updates), {name: tensor.numpy() for name, tensor in migrated.items()})

    def write(self, weights: Weights, mean_return: float | None) -> None:
        info = self._info.model_copy(update={"updates": weights.updates, "mean_return": mean_return})
        self._file.write(encode_policy(info, weights.tensors))


class PolicyKeeper:
    """Writes the policy at every multiple of `every`, as soon as it holds the updates for that many steps."""

    def __init__(self, every: int, has_learned: Callable[[int], bool], write: Callable[[int], None]) -> None:
        """`has_learned` is about the checkpoint that the learner starts from."""
        self._every, self._write = every, write
        multiples = range(every, sys.maxsize, every) if every else range(0)
        self._next = every * (1 + bisect.bisect_left(multiples, True, key=lambda x: not has_learned(x)))

    def __call__(self, has_learned: Callable[[int], bool]) -> None:
        while self._every and has_learned(self._next):
            self._write(self._next)
            self._next += self._every


def algo_config(info: PolicyInfo) -> AlgorithmConfig:
    with _reporting_code_mismatch(info):
        algo_type = config_type(info.algorithm, info.algo)
        is_unscaled = info.format == 1 and "normalize_rewards" in algo_type.model_fields
        return algo_type.model_validate(({"normalize_rewards": False} if is_unscaled else {}) | info.algo)


def build_agent(info: PolicyInfo, tensors: Columns) -> TorchAgent:
    with _reporting_code_mismatch(info):
        agent = TorchAgent(find_algorithm(info.algorithm), algo_config(info), info.spec)
        agent.load(tensors, info.format)
    return agent


@contextlib.contextmanager
def _reporting_code_mismatch(info: PolicyInfo) -> Iterator[None]:
    try:
        yield
    except (ValidationError, RuntimeError) as error:
        raise UserError(
            f"the stored policy does not fit the code of {info.algorithm} as it is now:\n{error}"
        ) from error
