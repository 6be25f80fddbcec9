"""Running a policy on NumPy arrays, as actors, evaluation and `load_policy` all do."""

import numpy as np
import torch

from volery.common.agent import Explore
from volery.common.spec import Array, Columns, Spec
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms.base import Algorithm
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import TensorDict
from volery.learner.migration import WEIGHTS_FORMAT, migrate_weights


class TorchAgent:
    """A `volery.common.agent.Agent` that runs a torch policy on the CPU, in fp32."""

    @with_torch_defaults
    def __init__(self, algorithm: type[Algorithm], config: AlgorithmConfig, spec: Spec) -> None:
        # These weights will be replaced, so initialising them must not advance the learner's generator.
        with torch.random.fork_rng(devices=[]):
            self.policy = algorithm.make_policy(config, spec).eval()
        self.extras: Columns = {}
        self._state: TensorDict = {}
        self._stack = spec.stack
        self._frames: Columns = {}
        self._count = 0

    @with_torch_defaults
    def load(self, tensors: Columns, version: int = WEIGHTS_FORMAT) -> None:
        state = {name: torch.tensor(array) for name, array in tensors.items()}
        self.policy.load_state_dict(migrate_weights(state, version, self.policy))

    @with_torch_defaults
    @torch.inference_mode()
    def observe(self, obs: Columns, first: Array) -> None:
        self._observe(obs, first)

    @with_torch_defaults
    @torch.inference_mode()
    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        self._observe(obs, first)
        inputs = {name: torch.from_numpy(frames) for name, frames in self._frames.items()}
        action, self._state, *extras = self.policy.act(inputs, self._state, explore)
        self.extras = {name: value.numpy() for tree in extras for name, value in tree.items()}
        return action.numpy()

    def _observe(self, obs: Columns, first: Array) -> None:
        """Stacks frames as replay does: oldest first, with zeros before an episode's start."""
        if len(first) != self._count:
            self._count, self._state = len(first), self.policy.initial_state(len(first))
            self._frames = {name: np.zeros_like(value)[:, None].repeat(self._stack, 1) for name, value in obs.items()}
        elif self._state and first.any():
            for name, initial in self.policy.initial_state(int(first.sum())).items():
                self._state[name][torch.from_numpy(first)] = initial
        for name, frames in self._frames.items():
            if self._stack > 1:
                frames[:, :-1] = frames[:, 1:]
                frames[first] = 0
            frames[:, -1] = obs[name]
