"""The actor: steps environments as far as it is granted, and sends what they did to replay."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from volery.actors.episodes import RECOVERED_AFTER_STEPS, Episodes
from volery.actors.outbox import Outbox
from volery.actors.outcome import Envs, Outcome
from volery.actors.router import Router
from volery.actors.rows import RowWriter, as_context, select
from volery.common.agent import Agent, Explore, Weights
from volery.common.board import Board
from volery.common.episode import Episode
from volery.common.masks import random_actions
from volery.common.messages import PLAN_KEY, ActorReport, Grant, Plan, Version, grant_key
from volery.common.roles import Clock, Finished, Waiting
from volery.common.spec import Array, Columns, Field

FLUSH_SECONDS = 0.25
"""A slow environment's steps are sent this often, however few they are."""
_NO_WEIGHTS = (0, 0)


@dataclass(frozen=True)
class Identity:
    env_id: str
    slot: int
    incarnation: int


class Actor:
    def __init__(
        self,
        identity: Identity,
        envs: Envs,
        action: Field,
        agent: Agent,
        router: Router,
        outbox: Outbox,
        board: Board,
        rng: np.random.Generator,
        clock: Clock,
        extras: Mapping[str, Field],
    ) -> None:
        self._identity = identity
        self._envs = envs
        self._action = action
        self._agent = agent
        self._router = router
        self._outbox = outbox
        self._board = board
        self._rng = rng
        self._clock = clock
        self._writer = RowWriter(envs.count, extras, identity.incarnation)
        self._episodes = Episodes(f"actor {identity.slot}: {identity.env_id}", envs.count)
        self._episode_count = 0
        self._recent_episodes: deque[Episode] = deque(maxlen=32)
        self._version: Version = _NO_WEIGHTS
        self._routed = self._flushed = 0
        self._flushed_at = clock()
        self._unsent: Columns | None = None  # the rest of a vector step that went past the grant
        self._failure: Exception | None = None
        first_seed = int(rng.integers(2**31 - envs.count))
        self._record(envs.reset(list(range(first_seed, first_seed + envs.count))), action.zeros(envs.count))

    def step(self) -> Waiting | None:
        plan = self._board.watch(PLAN_KEY, Plan)
        grant = self._board.watch(grant_key(self._identity.incarnation), Grant)
        if plan is None or grant is None:
            return Waiting("supervisor")
        may_act = self._routed < grant.steps and not grant.dismissed and not self._failure
        try:
            acted = may_act and self._collect(plan, grant)
        except Exception as error:  # noqa: BLE001 (raised below, once the good steps before it are delivered)
            self._failure, may_act, acted = error, False, False
        if (
            not may_act  # flush before waiting, or the learner could be waiting for these very steps
            or self._routed - self._flushed >= plan.chunk_steps
            or self._clock() - self._flushed_at >= FLUSH_SECONDS
        ):
            self._flush()

        acknowledged = self._outbox.acknowledged
        delivering = self._outbox.pump(plan.shards)
        self._board.urgent |= self._outbox.acknowledged > acknowledged
        if grant.abandoned or ((grant.dismissed or self._failure) and not delivering):
            raise self._failure or Finished
        return None if acted else delivering or Waiting("learner")

    def report(self) -> ActorReport:
        return ActorReport(
            progress=self._outbox.acknowledged // RECOVERED_AFTER_STEPS,
            acknowledged=self._outbox.acknowledged,
            acting_updates=self._version[1] if self._version > _NO_WEIGHTS else None,
            episodes=self._episode_count,
            recent_episodes=tuple(self._recent_episodes),
            bad_steps=self._episodes.bad_steps,
            last_bad_step=self._episodes.last_bad_step,
            info_keys=tuple(self._episodes.info_keys),
        )

    def close(self) -> None:
        self._envs.close()

    def _collect(self, plan: Plan, grant: Grant) -> bool:
        """Route up to one vector step. False if the weights for it have not arrived."""
        if self._unsent is None:
            if self._routed < grant.random_steps:
                self._agent.observe(self._outcome.obs, self._outcome.began)
                actions = random_actions(self._action, self._outcome.obs, self._rng)
            elif self._has_weights(plan):
                explore = Explore(self._rng, plan.env_steps, self._identity.slot)
                actions = self._agent.act(self._outcome.obs, self._outcome.began, explore)
            else:
                return False
            self._record(self._envs.step(actions), actions)
        elif plan.round is not None and self._version[1] < plan.round:  # taken past the end of the last round
            self._unsent = as_context(self._unsent)
        self._route(grant.steps - self._routed)
        return True

    def _has_weights(self, plan: Plan) -> bool:
        if plan.weights and plan.weights > self._version and (weights := Weights.fetch(self._board, plan.weights)):
            self._agent.load(weights.tensors)
            self._version = weights.version
        if plan.free_running:
            return self._version > _NO_WEIGHTS
        is_in_round = plan.round in (None, self._version[1])  # a restarted learner's are not, until it has caught up
        return plan.weights is not None and self._version >= plan.weights and is_in_round

    def _record(self, outcome: Outcome, actions: Array) -> None:
        self._outcome = outcome
        self._unsent = self._writer.rows(outcome, actions, self._version[1], self._agent.extras)
        for _, episode in self._episodes.add(outcome):
            self._episode_count += 1
            self._recent_episodes.append(episode)

    def _route(self, allowed: int) -> None:
        """Steps beyond `allowed` stay here for the next grant; if none comes, they are never sent."""
        assert self._unsent is not None
        rows, steps = self._unsent, int(np.count_nonzero(self._unsent["counted"]))
        self._unsent = None
        if steps > allowed:  # steps come first among the rows
            rows, self._unsent = select(rows, slice(allowed)), select(rows, slice(allowed, None))
        self._router.add(rows, completes_step=self._unsent is None)
        self._routed += min(steps, allowed)

    def _flush(self) -> None:
        for shard, rows in self._router.drain():
            self._outbox.put(shard, rows)
        self._flushed, self._flushed_at = self._routed, self._clock()
