"""Running a policy: on NumPy arrays, as actors, evaluation and `load_policy` do, or on the learner's tensors."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from volery.common.agent import Explore
from volery.common.spec import Array, Columns, Spec
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms.base import Algorithm
from volery.learner.backend.capture import recorder_for
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import TensorDict
from volery.learner.migration import WEIGHTS_FORMAT, migrate_weights
from volery.learner.networks.policy import Policy, ScheduledValue

CPU = torch.device("cpu")
_CALLS_BEFORE_RECORDING = 2  # a caller whose batch size keeps changing gains nothing
_MAX_RECORDED_VALUES = 1 << 20  # a tape keeps every tensor, and with larger inputs a call is nearly all arithmetic


def is_capturable(policy: Policy) -> bool:
    classes = [type(module) for module in (policy, policy.encoder.network) if module is not None]
    augment = policy.encoder.augment
    return all(vars(cls).get("capturable") for cls in classes) and augment.is_capturable and not augment.on_acting


class PolicyCall:
    """Calls a policy for a fixed set of environments, and carries its state. After two calls it replays a recording.

    Write the observations into `frames`, [envs, stack, ...]. Each call overwrites the previous one's results.
    """

    def __init__(self, policy: Policy, frames: TensorDict, capture: bool) -> None:
        example = next(iter(frames.values()))
        self.frames, self.count = frames, len(example)
        self.state = {name: x.to(example.device, copy=True) for name, x in policy.initial_state(self.count).items()}
        self.is_recorded = False
        self._policy = policy
        self._schedules = [module for module in policy.modules() if isinstance(module, ScheduledValue)]
        is_small = example.is_cuda or sum(x.numel() for x in frames.values()) <= _MAX_RECORDED_VALUES
        self._recorder = recorder_for(example.device) if capture and is_small and is_capturable(policy) else None
        self._calls = 0
        self._recording: tuple[Callable[[], None], tuple[Tensor, TensorDict]] | None = None
        self._explore: Explore | None = None  # the object that the recording reads

    def __call__(self, explore: Explore | None) -> tuple[Tensor, TensorDict]:
        """Returns the actions, and the policy's extra columns."""
        self.is_recorded = self._recording is not None and (explore is None) == (self._explore is None)
        if not (self._recording and self.is_recorded):
            return self._call_or_record(explore)
        if explore:
            vars(self._explore).update(vars(explore))
            for schedule in self._schedules:
                schedule.forward(explore)
        self._recording[0]()
        return self._recording[1]

    @with_torch_defaults
    @torch.no_grad()
    def _call_or_record(self, explore: Explore | None) -> tuple[Tensor, TensorDict]:
        if self._recorder is None or self._recording:
            return self._call(explore, in_place=self._recording is not None)
        self._calls += 1
        if self._calls <= _CALLS_BEFORE_RECORDING:
            try:
                with self._recorder.warming_up(), self._recorder.strict():
                    return self._call(explore, in_place=True)
            except RuntimeError:  # it reads from the GPU, and a capture that failed so would not clean up
                self._recorder = None
                return self._call(explore, in_place=False)
        self._explore = explore and replace(explore)
        for schedule in self._schedules if explore else ():
            schedule(explore)
        try:
            self._recording = self._recorder.record(lambda: self._call(self._explore, in_place=True))
        except RuntimeError:  # the user's network reads a value on the host
            self._recorder = None
            return self._call(explore, in_place=False)
        if not self._recorder.runs_while_recording:
            self._recording[0]()
        return self._recording[1]

    def _call(self, explore: Explore | None, in_place: bool) -> tuple[Tensor, TensorDict]:
        action, state, *trees = self._policy.act(self.frames, self.state, explore)
        extras = {name: value for tree in trees for name, value in tree.items()}
        if not in_place:
            self.state = state
            return action, extras
        extras |= {name: extras[name].clone() for name in extras.keys() & state.keys()}  # the state before this step
        for name, value in state.items():
            if value is not self.state[name]:
                self.state[name].copy_(value)
        return action, extras


class _PolicyCopy:
    """A policy with weights of its own, in fp32. A policy that is not capturable stays on the CPU."""

    @with_torch_defaults
    def __init__(
        self,
        algorithm: type[Algorithm],
        config: AlgorithmConfig,
        spec: Spec,
        device: torch.device = CPU,
        capture: bool = True,
    ) -> None:
        # These weights will be replaced, so initialising them must not advance the learner's generator.
        with torch.random.fork_rng(devices=[]):
            self.policy = algorithm.make_policy(config, spec).eval()
        self.device = device if device != CPU and is_capturable(self.policy) else CPU
        self.policy.to(self.device)
        self._leaves, self._stack, self._capture = config.policy_spec(spec).observation, spec.stack, capture


class TorchAgent(_PolicyCopy):
    """A `volery.common.agent.Agent` that runs a torch policy."""

    extras: Columns = {}  # noqa: RUF012 (it is replaced, and never changed)
    _call: PolicyCall | None = None
    _views: tuple[Array, Columns] | None = None  # of a recording's results

    @with_torch_defaults
    def load(self, tensors: Columns, version: int = WEIGHTS_FORMAT) -> None:
        state = {name: torch.tensor(array) for name, array in tensors.items()}
        self.policy.load_state_dict(migrate_weights(state, version, self.policy))

    def with_own_state(self) -> Self:
        """Returns an agent for other environments, which shares this one's weights."""
        other = copy.copy(self)
        other._call = other._views = None
        other._capture = False  # a recording for each of many callers would cost more memory than it saves time
        return other

    def observe(self, obs: Columns, first: Array) -> None:
        """Stacks frames as replay does: oldest first, with zeros before an episode's start."""
        if self._call is None or len(first) != self._call.count:
            self._start(obs)
        elif self._call.state and np.count_nonzero(first):
            self._reset_state(self._call.state, first)
        for name, frames in self._frames.items():
            if self._stack > 1:
                frames[:, :-1] = frames[:, 1:]
                frames[first] = 0
            frames[:, -1] = obs[name]

    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        self.observe(obs, first)
        assert self._call is not None
        if self.device is not CPU:
            for name, frames in self._frames.items():
                self._call.frames[name].copy_(torch.from_numpy(frames))
        action, extras = self._call(explore)
        if self._views is None or not self._call.is_recorded or self.device is not CPU:
            views = action.numpy(force=True), {name: value.numpy(force=True) for name, value in extras.items()}
            self._views = views if self._call.is_recorded else None
        else:
            views = self._views
        self.extras = {name: value.copy() for name, value in views[1].items()}
        return views[0].copy()

    @with_torch_defaults
    def _start(self, obs: Columns) -> None:
        self._frames = {name: np.zeros_like(obs[name])[:, None].repeat(self._stack, 1) for name in self._leaves}
        frames = {name: torch.from_numpy(array).to(self.device) for name, array in self._frames.items()}
        self._call = PolicyCall(self.policy, frames, self._capture)
        self._views = None

    @with_torch_defaults
    @torch.no_grad()
    def _reset_state(self, state: TensorDict, first: Array) -> None:
        for name, initial in self.policy.initial_state(int(first.sum())).items():
            state[name][torch.from_numpy(first)] = initial.to(self.device)


class TensorAgent(_PolicyCopy):
    """Runs a policy on tensors. On the learner's device it reads nothing back to the host."""

    _call: PolicyCall | None = None

    @with_torch_defaults
    @torch.no_grad()
    def copy_from(self, policy: Policy) -> None:
        weights, source = self.policy.state_dict(), policy.state_dict()
        torch._foreach_copy_(list(weights.values()), [source[name] for name in weights])

    @with_torch_defaults
    @torch.no_grad()
    def observe(self, obs: TensorDict, first: Tensor) -> None:
        if self._call is None:
            stacks = {
                name: obs[name].to(self.device)[:, None].repeat_interleave(self._stack, 1) for name in self._leaves
            }
            self._call = PolicyCall(self.policy, stacks, self._capture)
            self._initial = {name: value.clone() for name, value in self._call.state.items()}
        first = first.to(self.device)
        for name, state in self._call.state.items():
            state.copy_(where(first, self._initial[name], state))
        for name, frames in self._call.frames.items():
            newest = obs[name].to(self.device)
            frames.copy_(stacked(frames, newest, first) if self._stack > 1 else newest[:, None])

    def act(self, obs: TensorDict, first: Tensor, explore: Explore) -> tuple[Tensor, TensorDict]:
        """Returns the actions and the extra columns, as new tensors on the device of `first`."""
        self.observe(obs, first)
        assert self._call is not None
        action, extras = self._call(explore)
        return action.to(first.device, copy=True), {name: x.to(first.device, copy=True) for name, x in extras.items()}


def where(envs: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """Chooses whole rows by a mask, [envs]."""
    return chosen.where(envs.view(-1, *[1] * (chosen.dim() - 1)), others)


def stacked(frames: Tensor, newest: Tensor, first: Tensor) -> Tensor:
    """Moves frame stacks, [envs, stack, ...], on by one frame. Before an episode's start they are zero."""
    return torch.cat([where(~first, frames[:, 1:], frames.new_zeros(())), newest[:, None]], dim=1)
