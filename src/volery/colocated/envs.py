"""Stepping environments with tensors. What happened in the steps is read back to the host many steps at a time."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from volery.actors.autoreset import EpisodeBoundaries, declared_mode, final_observations, refuse_other_mode
from volery.actors.env_factory import AnyVectorEnv
from volery.actors.info import InfoReader, as_numbers
from volery.actors.step_result import BatchedEnvs, StepResult
from volery.common.errors import UserError
from volery.common.spec import MASK_COLUMN, MAX_MAGNITUDE, TOO_LARGE, Array, ArraySpec, Spec, get_leaf
from volery.learner.agent import where
from volery.learner.batch import TensorDict
from volery.learner.device_memory import upload
from volery.learner.networks.exportable import ImagePreprocessor


class Observed(NamedTuple):
    """The fields of a `StepResult` that stay on the device."""

    final_obs: TensorDict
    is_first: Tensor
    obs: TensorDict


class DeviceEnvs(Protocol):
    """Like `BatchedEnvs`, for tensors. No tensor that it returns is ever written again."""

    count: int

    def reset(self, seed: int) -> Observed: ...

    def step(self, actions: Tensor) -> Observed: ...

    def read_results(self) -> list[StepResult]:
        """The results of the calls since the last reading, without their observations."""

    def close(self) -> None: ...


class UploadedEnvs:
    """Any `BatchedEnvs` as `DeviceEnvs`. Every step goes through the host."""

    def __init__(self, envs: BatchedEnvs, device: torch.device) -> None:
        self.count, self.close = envs.count, envs.close
        self._envs, self._device = envs, device
        self._results: list[StepResult] = []

    def reset(self, seed: int) -> Observed:
        return self._upload(self._envs.reset(list(range(seed, seed + self.count))))

    def step(self, actions: Tensor) -> Observed:
        return self._upload(self._envs.step(actions.numpy(force=True)))

    def read_results(self) -> list[StepResult]:
        results, self._results = self._results, []
        return results

    def _upload(self, result: StepResult) -> Observed:
        self._results.append(replace(result, final_obs={}, obs={}))
        final_obs, obs = (
            {name: upload(x, self._device) for name, x in each.items()} for each in (result.final_obs, result.obs)
        )
        return Observed(final_obs, upload(result.is_first, self._device), obs)


Checks = dict[str, Tensor]
"""For each thing that can be wrong, the envs in which it is not."""


@dataclass
class _UnreadStep:
    flags: Tensor
    """[len(_FLAGS), envs]"""
    reward: Tensor
    info: TensorDict
    checks: Checks


_FLAGS = "stepped", "is_first", "is_partial", "has_failed", "terminated", "truncated", "lacks_final_obs"


class TensorEnvAdapter:
    """A tensor env as `DeviceEnvs`. It gives the results of `VectorEnvAdapter`, but no step waits for the device."""

    def __init__(self, env: AnyVectorEnv, spec: Spec, info: InfoReader, device: torch.device) -> None:
        self.count, self.close = env.num_envs, env.close
        self._env, self._info, self._device = env, info, device
        self._is_same_step = declared_mode(env) is AutoresetMode.SAME_STEP
        self._readers = {name: _LeafReader(name, leaf, self.count, device) for name, leaf in spec.observation.items()}
        self._none = torch.zeros(self.count, dtype=torch.bool, device=device)
        self._every = ~self._none
        self._obs = {name: upload(leaf.zeros(self.count), device) for name, leaf in spec.observation.items()}
        self._boundaries, self._resetting = EpisodeBoundaries(self._none), self._none
        self._unread: list[_UnreadStep] = []
        self._is_stuck = False
        self._has_ended_again = self._none  # in a step that should only have reset

    @staticmethod
    def supports(env: AnyVectorEnv, spec: Spec) -> bool:
        """A reset on request and the checks of an action mask both have to read from the device."""
        return declared_mode(env) is not AutoresetMode.DISABLED and MASK_COLUMN not in spec.observation

    def reset(self, seed: int | None) -> Observed:
        obs, checks = self._read_obs(self._env.reset(seed=seed)[0])
        self._boundaries, self._resetting, self._is_stuck = EpisodeBoundaries(self._none), self._none, False
        none, is_valid = self._none, _all(checks, self._every)
        boundaries = self._boundaries.advance(none, self._every, none, is_valid)
        checks = {f"{problem} after a reset": passed for problem, passed in checks.items()}
        self._unread.append(_UnreadStep(torch.stack([*boundaries, none, none, none]), none.float(), {}, checks))
        self._obs = _where(is_valid, obs, self._obs)
        return Observed(self._obs, boundaries.is_first, self._obs)

    def step(self, actions: Tensor) -> Observed:
        if self._is_stuck:
            return self.reset(None)
        observation, reward, terminated, truncated, info = self._env.step(actions.clone())
        obs, obs_checks = self._read_obs(observation)
        reward = self._vector("reward", reward).to(torch.float32, copy=True)
        checks = {"reward is not a finite number": reward.isfinite()}
        terminated = self._read_flags("terminated", terminated, checks)
        truncated = self._read_flags("truncated", truncated, checks)
        ended, is_obs_valid = terminated | truncated, _all(obs_checks, self._every)
        numbers = self._read_info(info, ended, checks)

        final_obs, lacks_final_obs, was_reset = obs, self._none, self._resetting
        if self._is_same_step:
            was_reset = ended
            checks |= {problem: passed | ended for problem, passed in obs_checks.items()}
            given = final_observations(info, observation)
            final_obs, lacks_final_obs = self._read_final_obs(given, obs, ended, truncated & ~terminated, checks)
        else:
            refuse_other_mode(AutoresetMode.NEXT_STEP, info, ended_again=False)
            self._has_ended_again = self._has_ended_again | (ended & self._resetting)
            checks, self._resetting = checks | obs_checks, ended
        boundaries = self._boundaries.advance(ended, was_reset, _all(checks, self._every), is_obs_valid)
        checks |= {f"{problem} after a reset": passed for problem, passed in obs_checks.items()}
        flags = torch.stack([*boundaries, terminated, truncated, lacks_final_obs])
        self._unread.append(_UnreadStep(flags, reward, numbers, checks))
        self._obs = _where(is_obs_valid, obs, self._obs)  # the policy gets no NaN
        return Observed(final_obs, boundaries.is_first, self._obs)

    def read_results(self) -> list[StepResult]:
        steps, self._unread = self._unread, []
        flags = torch.stack([step.flags for step in steps]).cpu().numpy()
        rewards = torch.stack([step.reward for step in steps]).cpu().numpy().astype(float)
        missing = self._none.float() * torch.nan
        keys = {key for step in steps for key in step.info}
        info = {key: torch.stack([step.info.get(key, missing) for step in steps]).cpu().numpy() for key in keys}
        self._is_stuck = not (self._boundaries.is_playing | self._resetting).any()
        refuse_other_mode(AutoresetMode.NEXT_STEP, {}, ended_again=bool(self._has_ended_again.any()))
        results = []
        for time, step in enumerate(steps):
            masks: dict[str, Any] = dict(zip(_FLAGS, flags[time], strict=True))
            problems = _problems(step.checks, masks.pop("has_failed"))
            numbers = {key: values[time] for key, values in info.items()}
            results.append(
                StepResult(reward=rewards[time], final_obs={}, obs={}, problems=problems, info=numbers, **masks)
            )
        return results

    def _read_obs(self, observation: Any) -> tuple[TensorDict, Checks]:
        checks: Checks = {}
        return {name: reader.read(observation, checks) for name, reader in self._readers.items()}, checks

    def _read_final_obs(
        self, given: Any, obs: TensorDict, ended: Tensor, timed_out: Tensor, checks: Checks
    ) -> tuple[TensorDict, Tensor]:
        """Returns `final_obs` and `lacks_final_obs`."""
        if given is None:
            return _where(ended, self._obs, obs), timed_out
        final, final_checks = self._read_obs(given)
        checks |= {f"the final {problem}": passed | ~ended for problem, passed in final_checks.items()}
        return _where(ended, final, obs), timed_out & _equal(final, obs) & ~_equal(final, self._obs)

    def _read_flags(self, name: str, flags: Any, checks: Checks) -> Tensor:
        if (tensor := self._vector(name, flags)).is_floating_point():
            checks[f"{name} is nan"] = ~tensor.isnan()
            return tensor.nan_to_num() != 0
        return tensor.bool()

    def _read_info(self, info: dict[str, Any], ended: Tensor, checks: Checks) -> TensorDict:
        """Where an episode ended and there is a `final_info`, the rest of the info is the reset's."""
        if self._is_same_step and "final_info" in info:
            numbers = self._numbers(info, ~ended, checks)
            for key, values in self._numbers(info["final_info"], ended, checks).items():
                numbers[key] = values.where(ended, numbers.get(key, values))
            return numbers
        return self._numbers(info, ~self._resetting, checks)

    def _numbers(self, info: Any, envs: Tensor, checks: Checks) -> TensorDict:
        numbers = {}
        for key in self._info.keys_in(info):
            values = self._as_numbers(info[key])
            is_present = envs & self._as_numbers(info[f"_{key}"]).bool() if f"_{key}" in info else envs
            if key in self._info.reward_keys:
                problem = f"the reward info[{key!r}] is not a finite number"
                checks[problem] = (values.isfinite() | ~is_present) & checks.get(problem, True)
            numbers[key] = values.where(is_present & values.isfinite(), torch.nan)
        return numbers

    def _as_numbers(self, values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            return upload(as_numbers(values, self.count).astype(np.float32), self._device)
        if values.numel() not in (1, self.count):
            return self._none.float() * torch.nan
        return values.detach().to(self._device, torch.float32).reshape(-1).expand(self.count)

    def _vector(self, name: str, values: Any) -> Tensor:
        if (tensor := torch.as_tensor(values, device=self._device)).numel() != self.count:
            raise UserError(f"the environment's {name} has the shape {tuple(tensor.shape)}, not ({self.count},).")
        return tensor.detach().reshape(self.count)


class _LeafReader:
    """Copies one leaf of a batch of observations into its stored form, as `ArraySpec.stored` does."""

    def __init__(self, name: str, leaf: ArraySpec, count: int, device: torch.device) -> None:
        self._name, self._leaf, self._shape, self._device = name, leaf, (count, *leaf.raw_shape), device
        self._dtype: torch.dtype = getattr(torch, leaf.dtype)
        self._image = ImagePreprocessor(leaf, leaf.picture).to(device) if leaf.picture else None
        self._bounds = [upload(np.array(x, np.int64), device) for x in (leaf.low, leaf.high)] if leaf.discrete else None

    def read(self, observation: Any, checks: Checks) -> Tensor:
        try:
            raw = torch.as_tensor(get_leaf(observation, self._leaf.path), device=self._device).detach()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{self._name} does not fit its space ({type(error).__name__}: {error}).") from error
        if raw.shape != self._shape:
            raise UserError(f"{self._name} has the shape {tuple(raw.shape)}, but its space says {self._shape}.")
        value: Tensor = self._image(raw) if self._image else raw.to(self._dtype, copy=True)
        rows = len(raw), -1
        if self._image and raw.is_floating_point():  # infinite depth is clipped to the far end of its range
            checks[f"{self._name} holds a NaN"] = ~raw.reshape(rows).isnan().any(dim=1)
        elif value.is_floating_point() and value.numel():
            largest = value.reshape(rows).abs().amax(dim=1).double()  # much quicker than testing each value
            checks[f"{self._name} holds a NaN or an infinity"] = is_finite = largest < torch.inf
            checks[f"{self._name} {TOO_LARGE}"] = (largest < MAX_MAGNITUDE) | ~is_finite
        elif not self._image and raw.dtype != value.dtype:
            checks[f"{self._name} is not a valid {self._leaf.dtype}"] = (value == raw).reshape(rows).all(dim=1)
        if self._bounds:
            flat = value.reshape(rows)
            checks[f"{self._name} is outside its space"] = (flat.clamp(*self._bounds) == flat).all(dim=1)
        return value


def _all(checks: Checks, if_none: Tensor) -> Tensor:
    return functools.reduce(operator.and_, checks.values()) if checks else if_none


def _where(envs: Tensor, chosen: TensorDict, others: TensorDict) -> TensorDict:
    return {name: where(envs, value, others[name]) for name, value in chosen.items()}


def _equal(first: TensorDict, second: TensorDict) -> Tensor:
    leaves = ((x == second[name]).reshape(len(x), -1).all(dim=1) for name, x in first.items())
    return functools.reduce(operator.and_, leaves)


def _problems(checks: Checks, has_failed: Array) -> dict[int, str]:
    problems: dict[int, str] = {}
    for problem, passed in checks.items() if has_failed.any() else ():
        problems = dict.fromkeys(np.flatnonzero(has_failed & ~passed.cpu().numpy()).tolist(), problem) | problems
    return problems
