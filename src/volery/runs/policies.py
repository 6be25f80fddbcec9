"""Policy files: weights in safetensors, with all that is needed to rebuild the policy in their metadata."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import JsonValue

from volery.common.errors import UserError
from volery.common.files import write_atomically
from volery.common.settings import Record
from volery.common.spec import Array, Columns, Spec
from volery.learner.agent import TorchAgent
from volery.learner.algorithms import find_algorithm
from volery.runs.folder import RunFolder

FORMAT = 1
_METADATA_KEY = "volery"


class PolicyInfo(Record):
    format: int = FORMAT
    algorithm: str
    algo: dict[str, JsonValue]
    spec: Spec
    updates: int = 0
    mean_return: float | None = None


def write_policy(path: Path, info: PolicyInfo, tensors: Columns) -> None:
    write_atomically(path, safetensors.numpy.save(tensors, {_METADATA_KEY: info.model_dump_json()}))


def read_policy(path: Path) -> tuple[PolicyInfo, Columns]:
    try:
        with safetensors.safe_open(path, "np") as file:
            info = PolicyInfo.model_validate_json((file.metadata() or {})[_METADATA_KEY])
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
    algorithm = find_algorithm(info.algorithm)
    agent = TorchAgent(algorithm, algorithm.Config.model_validate(info.algo), info.spec)
    agent.load(tensors)
    return agent


class LoadedPolicy:
    def __init__(self, path: Path) -> None:
        self._info, tensors = read_policy(path)
        self._agent = build_agent(self._info, tensors)
        self._starting: Array | bool = False

    def reset(self, which: Array | bool = True) -> None:
        """The next observation opens an episode, so earlier frames are forgotten. `which` may be a batch's mask."""
        self._starting = np.logical_or(self._starting, which)

    def act(self, observation: Any) -> Array:
        """The deterministic action, in the environment's units, for a raw observation or for a batch of them."""
        spec = self._info.spec
        try:
            obs = spec.leaves(observation)
        except (LookupError, TypeError, ValueError) as error:
            parts = ", ".join("obs" + "".join(f"[{key!r}]" for key in leaf.path) for leaf in spec.observation.values())
            raise ValueError(
                f"the policy needs numbers in {parts}; in a batch each has one more axis ({error})"
            ) from error
        name, leaf = next(iter(spec.observation.items()))
        batch = obs[name].shape[:1] if obs[name].ndim == len(leaf.shape) + 1 else ()
        for name, leaf in spec.observation.items():
            if obs[name].shape != batch + leaf.shape:
                raise ValueError(
                    f"{name} has the shape {obs[name].shape}, but the policy takes {leaf.shape} or a batch"
                )
            if problem := leaf.problem(obs[name]):
                raise ValueError(f"{name} {problem}")
        obs = obs if batch else {name: value[None] for name, value in obs.items()}
        actions = self._agent.act(obs, np.zeros(batch or 1, bool) | self._starting, None)
        self._starting = False
        return actions if batch else actions[0, ...]


def policy_file(path: str | os.PathLike[str], which: str) -> Path:
    if which not in ("latest", "best"):
        raise UserError(f"a run has a latest and a best policy, but none called {which!r}.")
    if Path(path).expanduser().is_file():
        return Path(path).expanduser()
    folder = RunFolder.existing(path)
    if not folder.policy(which).exists():
        when = "each checkpoint" if which == "latest" else "an evaluation"
        raise UserError(f"{folder} has no {which} policy. One is written after {when}.")
    return folder.policy(which)


def load_policy(path: str | os.PathLike[str], which: str) -> LoadedPolicy:
    return LoadedPolicy(policy_file(path, which))
