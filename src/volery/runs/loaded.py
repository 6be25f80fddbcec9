"""`LoadedPolicy`: a trained policy for the user's own program, run by torch or by onnxruntime."""

from typing import Any, Protocol

import numpy as np

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.common.locations import Location, storage_at
from volery.common.spec import MASK_COLUMN, MASK_KEY, Array, Columns, Spec, as_array, empty_mask_parts, get_leaf
from volery.common.tensor_file import CHECKSUM_KEY
from volery.common.user_code import import_module
from volery.runs.export_format import ACTION, METADATA_KEY, NEXT_STATE, STATE, ExportDescription, with_checksum


class _Engine(Protocol):
    spec: Spec
    has_state: bool
    action_repeat: int | None

    def act(self, observation: Any, stored: Columns, is_first: Array) -> Array:
        """`stored` is the observation as replay would hold it, with a batch axis."""


class _TorchEngine:
    def __init__(self, path: Location, which: str, trust_code: bool) -> None:
        from volery.learner.networks.exportable import ExportablePolicy
        from volery.runs.policies import build_agent, open_policy

        info, tensors = open_policy(path, which, trust_code)
        self.spec, self._agent = info.spec, build_agent(info, tensors)
        self.has_state, self.action_repeat = (
            bool(ExportablePolicy(self._agent.policy, info.spec).state),
            info.action_repeat,
        )

    def act(self, observation: Any, stored: Columns, is_first: Array) -> Array:
        return self._agent.act(stored, is_first, None)


class OnnxAgent:
    """A `volery.common.agent.Controller` that runs an ONNX export. It takes each leaf as the environment returns it."""

    def __init__(self, path: Location) -> None:
        runtime = import_module("onnxruntime", "an ONNX policy")
        try:
            self._session = runtime.InferenceSession(
                model := storage_at(path).read_bytes(), providers=["CPUExecutionProvider"]
            )
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.description = ExportDescription.model_validate_json(metadata[METADATA_KEY])
            if (self.description.format > 1 or CHECKSUM_KEY in metadata) and model != with_checksum(model):
                raise ValueError("its content does not match its checksum")
        except Exception as error:  # onnxruntime's errors have no other base class
            raise UserError(f"{path} is not an export of this Volery, or is damaged: {error}") from error
        self._outputs = [tensor.name for tensor in self.description.outputs]
        self._state: Columns = {}

    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        inputs = {}
        for tensor in self.description.inputs:
            name, shape = tensor.name, (len(first), *tensor.shape)
            if name in obs:
                inputs[name] = np.asarray(obs[name], tensor.dtype).reshape(shape)
            else:
                is_known = name in self._state and self._state[name].shape == shape
                inputs[name] = self._state[name] if is_known else np.zeros(shape, tensor.dtype)
                inputs[name][first] = 0
        outputs: Columns = dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))
        action = outputs.pop(ACTION)
        self._state = {STATE + name.removeprefix(NEXT_STATE): value for name, value in outputs.items()}
        return action


class _OnnxEngine:
    def __init__(self, path: Location) -> None:
        self._agent = OnnxAgent(path)
        self.spec, description = self._agent.description.spec, self._agent.description
        self.has_state = any(tensor.name.startswith(STATE) for tensor in description.inputs)
        repeat = description.outside["action_repeat"]
        self.action_repeat = repeat if isinstance(repeat, int) else None

    def act(self, observation: Any, stored: Columns, is_first: Array) -> Array:
        raw = {name: as_array(get_leaf(observation, leaf.path)) for name, leaf in self.spec.observation.items()}
        return self._agent.act(raw, is_first, None)


class LoadedPolicy:
    """A trained policy that maps raw observations to deterministic actions. `volery.load_policy` returns one."""

    def __init__(self, path: Location, which: str = "latest", trust_code: bool = False) -> None:
        is_onnx = path.suffix.lower() == ".onnx" and storage_at(path).is_file()
        self._engine: _Engine = _OnnxEngine(path) if is_onnx else _TorchEngine(path, which, trust_code)
        self.spec = self._engine.spec
        self.action_repeat = self._engine.action_repeat
        """How many times to apply each action, as in training. None for a format 1 file outside its run folder."""
        self._starting: Array | bool = False
        self._count = 0  # the number of environments that it holds a state for

    def reset(self, which: Array | bool = True) -> None:
        """Call it before an episode's first observation, to forget earlier ones. `which` may be a mask over a batch."""
        self._starting = np.logical_or(self._starting, which)

    def act(self, observation: Any) -> Any:
        """Returns the action for a raw observation, in the form that the action space uses. It also takes a batch."""
        spec = self._engine.spec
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
        # In a batch it may be the final observation of an episode, whose action a vector env ignores.
        if (
            not batch
            and spec.action.discrete
            and MASK_COLUMN in obs
            and empty_mask_parts(obs[MASK_COLUMN], spec.action).any()
        ):
            raise ValueError(f"the {MASK_KEY} allows no action")
        is_first = np.zeros(batch or 1, bool) | self._starting
        if self._engine.has_state and len(is_first) != self._count and not is_first.all():
            raise UserError(
                "this policy remembers earlier observations, so it must know where episodes begin.\n"
                "Call policy.reset() before each episode's first act(), and when the size of the batch changes."
            )
        actions = self._engine.act(observation, obs, is_first)
        self._starting, self._count = False, len(is_first)
        if batch:
            return actions
        return actions[0] if spec.action_space.startswith("Discrete(") else actions[0, ...]
