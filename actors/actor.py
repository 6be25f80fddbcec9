"""The actor: steps environments up to its step quota, and sends the steps to replay."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from volery.actors.env_attributes import EnvAttributes
from volery.actors.episodes import TrainingEpisodes
from volery.actors.step_result import BatchedEnvs, StepResult
from volery.actors.writer import ChunkSender, Router, RowWriter, as_context
from volery.common.agent import Agent, Explore, Weights, training_actions
from volery.common.chunk import select_rows
from volery.common.messages import CONTROL_KEY, ActorReport, ControlState, StepQuota, Version, quota_key
from volery.common.replay import STEP_NUMBER
from volery.common.roles import Clock, RoleFinished, Waiting
from volery.common.spec import Array, ArraySpec, Columns
from volery.common.store import StoreClient

FLUSH_SECONDS = 0.25
"""Steps are sent at least this often, even if a slow environment has produced only a few."""
_NO_WEIGHTS = (0, 0)


@dataclass(frozen=True)
class ActorId:
    """Which actor this is. A restarted actor keeps its slot, and gets a higher incarnation."""

    env_id: str
    slot: int
    incarnation: int


class Actor:
    """The role that collects experience: it acts with the latest weights, and sends the steps to replay."""

    def __init__(
        self,
        identity: ActorId,
        envs: BatchedEnvs,
        action: ArraySpec,
        agent: Agent,
        router: Router,
        sender: ChunkSender,
        store: StoreClient,
        rng: np.random.Generator,
        clock: Clock,
        extras: Mapping[str, ArraySpec],
        attributes: EnvAttributes | None = None,
        agents: int = 1,
    ) -> None:
        self._attributes = attributes or EnvAttributes()
        self._identity = identity
        self._envs = envs
        self._action_spec = action
        self._agent = agent
        self._router = router
        self._sender = sender
        self._store = store
        self._rng = rng
        self._clock = clock
        self._writer = RowWriter(envs.count, extras, identity.incarnation)
        self._episodes = TrainingEpisodes(f"actor {identity.slot}: {identity.env_id}", envs.count // agents)
        self._version: Version = _NO_WEIGHTS
        self._routed_steps = self._flushed_steps = 0
        self._flushed_at = clock()
        self._unsent: Columns | None = None  # the rest of a vector step that went past the quota
        self._min_updates = deque([(0, 0)])  # each `VersionRange.min_updates`, after the step from which it held
        self._failure: Exception | None = None
        first_seed = int(rng.integers(2**31 - envs.count))
        self._record(envs.reset(list(range(first_seed, first_seed + envs.count))), action.zeros(envs.count))

    def step(self) -> Waiting | None:
        control = self._store.watch(CONTROL_KEY, ControlState)
        quota = self._store.watch(quota_key(self._identity.incarnation), StepQuota)
        if control is None or quota is None:
            return Waiting("supervisor")
        self._attributes.follow(control.env_change)
        if (min_updates := control.required_weights.min_updates) > self._min_updates[-1][1]:
            self._min_updates.append((self._routed_steps, min_updates))
        is_fit = not (self._failure or self._attributes.result.error)
        may_act = self._routed_steps < quota.steps and not quota.stop_requested and is_fit
        try:
            acted = may_act and self._collect(control, quota)
        except Exception as error:  # noqa: BLE001 (raised below, once the valid steps before it are delivered)
            self._failure, may_act, acted = error, False, False
        if (
            not may_act  # flush before waiting, or the learner could be waiting for these very steps
            or self._routed_steps - self._flushed_steps >= control.chunk_steps
            or self._clock() - self._flushed_at >= FLUSH_SECONDS
        ):
            self._flush()

        acknowledged = self._sender.acknowledged
        delivering = self._sender.pump(control.shards)
        self._store.needs_sync |= self._sender.acknowledged > acknowledged
        if quota.stop_now or ((quota.stop_requested or self._failure) and not delivering):
            raise self._failure or RoleFinished
        return None if acted else delivering or Waiting("learner")

    def report(self) -> ActorReport:
        acting_updates = self._version[1] if self._version > _NO_WEIGHTS else None
        acknowledged = self._sender.acknowledged
        while len(self._min_updates) > 1 and self._min_updates[1][0] <= acknowledged:
            self._min_updates.popleft()
        return self._episodes.report(acknowledged, acting_updates, self._attributes.result, self._min_updates[0][1])

    def close(self) -> None:
        self._envs.close()

    def _collect(self, control: ControlState, quota: StepQuota) -> bool:
        """Routes at most one vector step. Returns False if the weights for it have not arrived."""
        if self._unsent is None:
            is_warmup, last = self._routed_steps < quota.random_steps, self._result
            if not (is_warmup or self._has_weights(control)):
                return False
            explore = Explore(self._rng, control.env_steps, self._identity.slot)
            actions = training_actions(self._agent, self._action_spec, last.obs, last.is_first, explore, is_warmup)
            self._record(self._envs.step(actions), actions)
        elif self._version[1] < control.required_weights.min_updates:  # left over from an earlier quota
            self._unsent = as_context(self._unsent)
        self._route(quota.steps - self._routed_steps)
        return True

    def _has_weights(self, control: ControlState) -> bool:
        if (
            control.weights
            and control.weights > self._version
            and (weights := Weights.fetch(self._store, control.weights))
        ):
            self._agent.load(weights.tensors)
            self._version = weights.version
        return self._version in control.required_weights

    def _record(self, result: StepResult, actions: Array) -> None:
        self._result = result
        self._unsent = self._writer.rows(result, actions, self._version[1], self._agent.extras)
        self._episodes.record(result)

    def _route(self, allowed: int) -> None:
        """Steps beyond `allowed` are kept until the quota rises. If it never does, they are never sent."""
        assert self._unsent is not None
        rows, steps = self._unsent, int(np.count_nonzero(self._unsent["counted"]))
        self._unsent = None
        if steps > allowed:  # steps come first among the rows
            rows, self._unsent = select_rows(rows, slice(allowed)), select_rows(rows, slice(allowed, None))
        if STEP_NUMBER in rows:
            rows = rows | {STEP_NUMBER: self._routed_steps + np.cumsum(rows["counted"]) - 1}
        self._router.add(rows, completes_step=self._unsent is None)
        self._routed_steps += min(steps, allowed)

    def _flush(self) -> None:
        for shard, rows in self._router.drain():
            self._sender.put(shard, rows)
        self._flushed_steps, self._flushed_at = self._routed_steps, self._clock()
