"""Where a colocated actor's steps go: into one dense rollout, or into replay on the device and on to the shards."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from volery.actors.step_result import StepResult
from volery.actors.writer import ChunkSender, Router, RowWriter
from volery.colocated.envs import Observed
from volery.common.chunk import select_rows
from volery.common.replay import INFO_PREFIX, BatchGroup, SampleWindow, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Array, ArraySpec, Spec
from volery.learner.agent import stacked, where
from volery.learner.batch import TensorDict
from volery.learner.device_memory import take_rows, upload

if TYPE_CHECKING:
    from volery.replay_server.mirror import Mirror

_CHUNK_BYTES = 16 << 20
_MAX_BACKLOG_BYTES = 128 << 20
_FRAME = "frame"


@dataclass
class Trajectory:
    """Consecutive calls to the environments. Each list has an item for each call."""

    observed: list[Observed] = field(default_factory=list)
    chosen: list[TensorDict] = field(default_factory=list)
    """The action and the policy's extra columns. A reset has neither."""
    results: list[StepResult] = field(default_factory=list)

    def column(self, name: str, spec: ArraySpec) -> Tensor:
        """One of the columns in `chosen`, with zeros where it is missing: [calls × envs, ...]."""
        like = self.observed[0].is_first
        zeros = like.new_zeros((len(like), *spec.shape), dtype=getattr(torch, spec.dtype))
        return torch.cat([chosen[name].to(zeros.dtype) if name in chosen else zeros for chosen in self.chosen])


class Experience(Protocol):
    """The destination of a colocated actor's steps."""

    steps: int
    """The steps that count towards the run so far."""

    @property
    def acknowledged(self) -> int:
        """How many of those the supervisor is told of."""

    def load(self, shards: ShardDirectory) -> Waiting | None:
        """Reads what the run has stored. It is called until it returns None, before any step is added."""

    def vector_steps_wanted(self, allowed_steps: int) -> int:
        """How many calls the next trajectory should have. 0 if the steps so far have to be delivered first."""

    def add(self, trajectory: Trajectory, remaining_steps: int, version: int) -> None: ...

    def deliver(self, shards: ShardDirectory) -> Waiting | None:
        """Returns None once every step is acknowledged."""


def _policy_columns(spec: Spec, extras: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    return {"action": spec.action} | {name: x for name, x in extras.items() if not name.startswith(INFO_PREFIX)}


class DenseRollouts:
    """An `Experience` and a `BatchSource`: it gathers one rollout on the device, and gives it as `RolloutSampler` does.

    Calls that only reset, invalid steps and time limits without a final observation leave holes, so a rollout may take
    one more vector step. The steps that it then has no room for are dropped.
    """

    starved = False

    def __init__(self, spec: Spec, window: SampleWindow, rollout_steps: int, envs: int) -> None:
        self.steps = 0
        self._spec, self._window, self._rollout_steps, self._envs = spec, window, rollout_steps, envs
        self._trajectory, self._stored = Trajectory(), 0
        self._frames: TensorDict = {}  # the stacks that the trajectory's first call acted on
        self._rollout: dict[str, Any] = {}

    @property
    def acknowledged(self) -> int:
        return self.steps

    def load(self, shards: ShardDirectory) -> None:
        """A rollout is never stored."""

    deliver = load

    def vector_steps_wanted(self, allowed_steps: int) -> int:
        return -((self._stored - allowed_steps) // self._envs)

    def add(self, trajectory: Trajectory, remaining_steps: int, version: int) -> None:
        for name, items in vars(trajectory).items():
            getattr(self._trajectory, name).extend(items)
        self._stored += sum(int(np.count_nonzero(result.stored)) for result in trajectory.results)
        if self._stored >= (steps := min(self._rollout_steps, remaining_steps)):
            self._rollout = self._batch(self._trajectory, steps) | {"version": np.array([version])}
            self._trajectory, self._stored = Trajectory(), 0
            self.steps += steps

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup:
        rollout, self._rollout = self._rollout, {}
        return BatchGroup({name: column[None] for name, column in rollout.items()})

    def _batch(self, trajectory: Trajectory, steps: int) -> dict[str, Any]:
        def of_results(name: str) -> Array:
            return np.concatenate([getattr(result, name) for result in trajectory.results])

        is_kept = of_results("stored")
        is_kept[np.flatnonzero(is_kept)[steps:]] = False
        env, time = np.nonzero(is_kept.reshape(-1, self._envs).T)
        rows = time * self._envs + env  # ordered by env, and then by time
        reward, window = of_results("reward")[rows].astype(np.float32), self._window
        columns: dict[str, Any] = {
            "reward": reward.clip(-1, 1) if window.clip_rewards else reward,
            "discount": np.float32(window.discount) * ~of_results("terminated")[rows],
            "continues": np.append(np.diff(rows) == self._envs, False) & ~of_results("is_first")[rows],
        }
        if window.reward is not None:
            columns["reward"].fill(window.reward)
        for name in window.extras.keys() - _policy_columns(self._spec, window.extras).keys():
            key, missing = name.removeprefix(INFO_PREFIX), np.zeros(self._envs)
            values = np.concatenate([result.info.get(key, missing) for result in trajectory.results])
            columns[name] = np.nan_to_num(values[rows]).astype(window.extras[name].dtype)
        at = upload(rows, trajectory.observed[0].is_first.device)
        for name, spec in _policy_columns(self._spec, window.extras).items():
            columns[name] = take_rows(trajectory.column(name, spec), at)
        for name in self._spec.observation:
            acted_on, led_to = self._observations(name, trajectory.observed)
            columns[name], columns[f"next_{name}"] = take_rows(acted_on, at), take_rows(led_to, at)
        return columns

    def _observations(self, name: str, calls: list[Observed]) -> tuple[Tensor, Tensor]:
        """What each call acted on, and what it led to: [calls × envs, (stack,) ...]."""
        stack, first = self._window.stack, calls[0].obs[name]
        frames = self._frames.get(name, first[:, None].repeat_interleave(stack, 1) if stack > 1 else first)
        acted_on, led_to = [], []
        for final_obs, is_first, obs in calls:
            acted_on.append(frames)
            led_to.append(stacked(frames, final_obs[name], is_first & False) if stack > 1 else final_obs[name])
            frames = stacked(frames, obs[name], is_first) if stack > 1 else obs[name]
        self._frames[name] = frames
        return torch.cat(acted_on), torch.cat(led_to)


class LocalReplay:
    """An `Experience` that writes into the learner's mirror of replay at once, and to the shards behind training.

    Each shard and its copy get the same rows in the same order, so they give them the same serials.
    """

    def __init__(self, mirror: "Mirror", router: Router, sender: ChunkSender, envs: int, max_chunk_steps: int) -> None:
        self.steps = 0
        self.load = mirror.follow
        self._mirror, self._router, self._sender, self._envs = mirror, router, sender, envs
        layout = mirror.rings[0].layout
        self._spec, self._policy_columns = layout.spec, _policy_columns(layout.spec, layout.window.extras)
        from_info = {name: x for name, x in layout.window.extras.items() if name not in self._policy_columns}
        self._writer = RowWriter(envs, from_info)
        self._max_chunk_steps = min(max_chunk_steps, _CHUNK_BYTES // layout.row_bytes)
        self._tails = [ring.new_tails(envs) for ring in mirror.rings]
        # Moving on to another shard repeats a few earlier rows, so the latest calls are kept.
        self._kept_calls = layout.window.stack + 1
        self._recent, self._first_call = Trajectory(), 0

    @property
    def acknowledged(self) -> int:
        return self._sender.acknowledged

    def deliver(self, shards: ShardDirectory) -> Waiting | None:
        return self._sender.pump(shards)

    def vector_steps_wanted(self, allowed_steps: int) -> int:
        if self._sender.queued_bytes > _MAX_BACKLOG_BYTES:
            return 0
        return max(1, min(allowed_steps, self._max_chunk_steps) // self._envs)

    def add(self, trajectory: Trajectory, remaining_steps: int, version: int) -> None:
        """Rows are made and routed on the host, with the number of a frame in place of each large column."""
        recent, last_step = self._recent, self.steps + remaining_steps
        for call, result in enumerate(trajectory.results, self._first_call + len(recent.observed)):
            frames = 2 * call * self._envs + np.arange(self._envs)
            numbered = replace(result, final_obs={_FRAME: frames}, obs={_FRAME: frames + self._envs})
            rows = self._writer.rows(numbered, frames, version)
            steps = min(int(np.count_nonzero(rows["counted"])), last_step - self.steps)
            self.steps += steps
            self._router.add(select_rows(rows, slice(steps)) if self.steps == last_step else rows, completes_step=True)
        recent.observed += trajectory.observed
        recent.chosen += trajectory.chosen
        self._write(recent)
        dropped = max(0, len(recent.observed) - self._kept_calls)
        del recent.observed[:dropped], recent.chosen[:dropped]
        self._first_call += dropped
        if self.steps == last_step:  # as the shards will, once this actor has ended
            for ring, tails in zip(self._mirror.rings, self._tails, strict=True):
                ring.truncate(tails)

    def _write(self, calls: Trajectory) -> None:
        device = calls.observed[0].is_first.device
        frames = {
            name: torch.cat([obs[name] for call in calls.observed for obs in (call.final_obs, call.obs)])
            for name in self._spec.observation
        }
        chosen = {name: calls.column(name, spec) for name, spec in self._policy_columns.items()}
        for shard, rows in self._router.drain():
            if not len(frame := rows.pop(_FRAME) - 2 * self._first_call * self._envs):
                continue
            at, step_at = (upload(x, device) for x in (frame, frame // (2 * self._envs) * self._envs + rows["env"]))
            is_step = upload(~rows["first"], device)
            tensors = {name: take_rows(column, at) for name, column in frames.items()}
            tensors |= {name: where(is_step, take_rows(x, step_at), x.new_zeros(())) for name, x in chosen.items()}
            columns: dict[str, Any] = {**rows, **tensors}
            self._mirror.rings[shard].append(columns, self._tails[shard])
            self._sender.put(shard, rows | {name: tensor.numpy(force=True) for name, tensor in tensors.items()})
