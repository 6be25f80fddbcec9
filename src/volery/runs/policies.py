"""Policy files: weights in safetensors, with all that is needed to rebuild the policy in their metadata."""

from pathlib import Path

import safetensors
import safetensors.numpy
from pydantic import JsonValue, ValidationError

from volery.common.errors import UserError
from volery.common.files import write_atomically
from volery.common.settings import Record
from volery.common.spec import Columns, Spec
from volery.learner.agent import TorchAgent
from volery.learner.algorithms import config_type, find_algorithm
from volery.runs.description import METADATA_KEY

FORMAT = 1


class PolicyInfo(Record):
    format: int = FORMAT
    algorithm: str
    algo: dict[str, JsonValue]
    spec: Spec
    updates: int = 0
    mean_return: float | None = None


def write_policy(path: Path, info: PolicyInfo, tensors: Columns) -> None:
    write_atomically(path, safetensors.numpy.save(tensors, {METADATA_KEY: info.model_dump_json()}))


def read_policy(path: Path) -> tuple[PolicyInfo, Columns]:
    try:
        with safetensors.safe_open(path, "np") as file:
            info = PolicyInfo.model_validate_json((file.metadata() or {})[METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a Volery policy, or is damaged: {error}") from error
    if info.format != FORMAT:
        raise UserError(f"{path} has format {info.format}, which needs a newer Volery.")
    return info, tensors


def keep_if_best(path: Path, info: PolicyInfo, tensors: Columns) -> None:
    try:
        record = read_policy(path)[0].mean_return
    except UserError:  # there is none yet, or it is damaged
        record = None
    if record is None or (info.mean_return is not None and info.mean_return > record):
        write_policy(path, info, tensors)


def build_agent(info: PolicyInfo, tensors: Columns) -> TorchAgent:
    try:
        config = config_type(info.algorithm, info.algo).model_validate(info.algo)
        agent = TorchAgent(find_algorithm(info.algorithm), config, info.spec)
        agent.load(tensors)
    except (ValidationError, RuntimeError) as error:
        raise UserError(
            f"the stored policy does not fit the code of {info.algorithm} as it is now:\n{error}"
        ) from error
    return agent
