"""The supervisor: hears the roles, decides what the run does next, and posts that as the plan."""

import contextlib
import logging
import time
from typing import Any

from volery.common.board import Board, StoreUnavailable, marker_key
from volery.common.errors import RunFailed
from volery.common.messages import (
    PLAN_KEY,
    ActorReport,
    EvaluatorReport,
    Grant,
    Heartbeat,
    LearnerReport,
    Plan,
    grant_key,
    heartbeat_key,
    weights_key,
)
from volery.common.pacing import Pacing
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile
from volery.runtime.base import Runtime
from volery.supervisor.checkpointer import Checkpointer
from volery.supervisor.crew import Crew, Member
from volery.supervisor.evaluations import Evaluations
from volery.supervisor.jobs import job_for
from volery.supervisor.ledger import Account, Ledger, grant_size
from volery.supervisor.shards import Shards
from volery.supervisor.step_count import StepCount
from volery.supervisor.tally import Tally

_HEARTBEATS: dict[str, type[Heartbeat[Any]]] = {
    "actor": Heartbeat[ActorReport],
    "learner": Heartbeat[LearnerReport],
    "evaluator": Heartbeat[EvaluatorReport],
}
_LONGEST_TICK_SECONDS = 1.0  # a longer gap is the supervisor's own, as when a laptop sleeps, and is held against nobody
_LARGEST_CHUNK_BYTES = 4 << 20

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, experiment: Experiment, manifest: ManifestFile, runtime: Runtime, epoch: int) -> None:
        self.experiment = experiment
        self.manifest = manifest
        self.stopping = False
        self.store_away_seconds = 0.0

        config = self._config = experiment.config
        self.crew = Crew(config.recovery, epoch, lambda m: runtime.launch(job_for(m, experiment, manifest, epoch)))
        shards = [self.crew.hire("shard", index) for index in range(config.replay.shards)]
        self.shards = Shards(shards, runtime.connect, self._hear)
        last = manifest.newest_intact()
        self.ledger = Ledger(last.env_steps if last else 0)
        self.tally = Tally(last.updates if last else 0, last.episodes if last else 0)
        self.steps = StepCount(experiment, manifest, self.shards, self.ledger, is_resumed=epoch > 1)
        self.checkpointer = Checkpointer(experiment, manifest, self.shards, epoch, last)
        self.actor_count = config.actors.count
        self._staff()
        self._learner = self.crew.hire("learner")
        self._evaluations = Evaluations(config, self.crew) if config.eval.every else None

        self._board = Board(runtime.store, "supervisor")
        self._store_has_answered = False
        self._largest_chunk = max(1, _LARGEST_CHUNK_BYTES // experiment.layouts()[0].row_bytes)
        self._ticked_at = time.monotonic()

    def tick(self) -> bool:
        """One round. True if steps were granted or stored, so that the next should follow soon."""
        env_steps = self.ledger.env_steps
        self._staff()
        self._tend(self._listen())
        self._check_reward_keys()
        self.steps.poll(self.tally.updates)
        granted = self._grant()
        self._checkpoint()
        self._evaluate()
        self._post()
        return granted or self.ledger.env_steps > env_steps

    def wind_down(self) -> bool:
        """One round after a failure, so that environments are closed and not killed. False once they are."""
        for member in self.crew.members:
            if member.role in ("actor", "evaluator"):
                self.crew.dismiss(member, at_once=True)
        self.crew.kill_all("learner", "shard")
        with contextlib.suppress(RunFailed):  # the first failure is the one to report
            list(self.crew.reap(self._listen()))
            self._post_grants()
        return not self.store_away_seconds and any(member.process for member in self.crew.members)

    @property
    def pacing(self) -> Pacing:
        return self.steps.pacing

    @property
    def learner(self) -> LearnerReport | None:
        return self._learner.heartbeat.report if self._learner.process and self._learner.heartbeat else None

    @property
    def is_over(self) -> bool:
        """The last checkpoint is committed, or there is nothing for it to hold, and the roles have left."""
        saved = self.checkpointer.has_last or (self.stopping and not (self.learner or self.checkpointer.requested))
        return saved and self.steps.is_settled and not (self.crew.of("actor") or self.crew.of("evaluator"))

    @property
    def is_complete(self) -> bool:
        """Every step is stored, and the weights hold every update."""
        if not self.steps.is_known or self.ledger.env_steps < self.pacing.total_steps:
            return False
        return self.pacing.free_running or self.tally.updates >= self.pacing.total_updates

    @property
    def is_scored(self) -> bool:
        """The closing evaluation is done, or none is wanted."""
        return self._evaluations is None or bool(self.tally.evaluation and self.tally.evaluation.request.final)

    def _staff(self) -> None:
        collecting = not self.stopping and self.ledger.env_steps < self.pacing.total_steps
        wanted = self.actor_count if collecting else 0
        present = {member.index: member for member in self.crew.of("actor")}
        for index in set(range(wanted)) - set(present):
            self.crew.hire("actor", index)
        for index, member in present.items():
            if index >= wanted:
                self.crew.dismiss(member)

    def _listen(self) -> float:
        """Take in the heartbeats. Gives the time that counts towards hangs: none while the store is away."""
        store_is_there = self._sync()
        now = time.monotonic()
        elapsed, self._ticked_at = now - self._ticked_at, now
        self.store_away_seconds = 0.0 if store_is_there else self.store_away_seconds + elapsed
        for member in self.crew.members:
            if member.process and member.role in _HEARTBEATS:
                self._hear(member, self._board.watch(heartbeat_key(member.incarnation), _HEARTBEATS[member.role]))
        return min(elapsed, _LONGEST_TICK_SECONDS) if store_is_there else 0.0

    def _hear(self, member: Member, heartbeat: Heartbeat[Any] | None) -> None:
        previous = member.heartbeat
        if heartbeat and member.hear(heartbeat):
            self.tally.add(member, previous, heartbeat)
            if member.role == "actor":
                self.ledger.accounts[member.incarnation].acknowledged = heartbeat.report.acknowledged

    def _sync(self) -> bool:
        try:
            self._board.sync()
        except StoreUnavailable as error:
            if self.store_away_seconds == 0 and self._store_has_answered:
                logger.warning("waiting for the store: %s", error)
            if self.store_away_seconds > self._config.recovery.start_seconds:
                raise RunFailed(f"the store has been away for {self.store_away_seconds:.0f} s: {error}") from error
            return False
        self._store_has_answered = True
        return True

    def _tend(self, elapsed_seconds: float) -> None:
        for member in self.crew.reap(elapsed_seconds):
            for key in heartbeat_key, grant_key, weights_key:
                self._board.remove(key(member.incarnation))
            self._board.remove(marker_key(str(member.incarnation)))
            if member.role == "learner":
                self.checkpointer.abandon()
            elif member.role == "actor":
                self.steps.retire(member.index, member.incarnation)
        for member in self.crew.start_due():
            if member.role == "actor":
                self.ledger.accounts[member.incarnation] = Account(member.index)

    def _check_reward_keys(self) -> None:
        """A key may be absent from a step, but not from the whole run. Actors find a misspelt one sooner."""
        missing = [key for key in self.experiment.source.reward_keys if key not in self.tally.info_keys]
        has_seen_most = 2 * self.tally.actor_steps > self._config.steps
        if missing and has_seen_most and self.is_complete and self.checkpointer.has_last:
            raise RunFailed(
                f"{missing[0]} was to be learned from, but no info had a number under it in "
                f"{self.tally.actor_steps:,} steps.\n`volery check` lists the keys that the environment gives."
            )

    def _grant(self) -> bool:
        pacing, learner = self.pacing, self.learner
        allowed = pacing.steps_allowed(learner.published if learner else None)
        if learner and learner.starved_at is not None:  # no window is complete yet, and only more steps can change that
            allowed = max(allowed, learner.starved_at + self.actor_count * self._config.actors.envs)
        placed = {m.incarnation for m in self.crew.of("actor") if m.process and m.location and m.dismissed_at is None}
        random_steps = 0 if self._config.init_from else self._config.algo.warmup_steps
        return self.steps.is_known and self.ledger.grant(
            placed, min(allowed, pacing.total_steps), self._grant_size, random_steps
        )

    @property
    def _grant_size(self) -> int:
        remaining = self.pacing.total_steps - self.ledger.env_steps
        return grant_size(self.pacing.slack_steps, remaining, self.actor_count, self._config.actors.envs)

    def _checkpoint(self) -> None:
        if self.learner and self.steps.is_known:
            is_last = self.stopping or self.is_complete
            self.checkpointer.request_if_due(self.ledger.env_steps, self.tally.updates, is_last)
        self.checkpointer.poll(self.learner, self.ledger.env_steps, self.tally.episodes)

    def _evaluate(self) -> None:
        if (evaluations := self._evaluations) is None:
            return
        position = self.pacing.position(self.ledger.env_steps, self.tally.updates)
        evaluations.follow(position)
        if self.stopping or self.is_scored:
            evaluations.end()
        elif self.checkpointer.has_last:
            if self.learner and self.learner.published == self.learner.updates:
                evaluations.ask_for_the_last(position)
        elif self.steps.is_known:
            evaluations.ask_if_due(position)

    def _post(self) -> None:
        learner = self.learner
        plan = Plan(
            shards=self.shards.directory,
            env_steps=self.ledger.env_steps if self.steps.is_known else 0,
            warmup_steps=self.pacing.warmup_steps,
            chunk_steps=max(1, min(self._grant_size // 2, self._largest_chunk)),  # one travels while the next is made
            learner=self._learner.incarnation,
            weights=(self._learner.incarnation, learner.published) if learner else None,
            round=self.pacing.round(self.ledger.env_steps),
            free_running=self.pacing.free_running,
            halted=self.stopping or (self.is_complete and self.pacing.free_running),
            checkpoint=self.checkpointer.requested,
            evaluation=self._evaluations.request if self._evaluations else None,
        )
        self._board.post(PLAN_KEY, plan, with_others=True)  # a grant must not be used with an older plan's weights
        self._post_grants()

    def _post_grants(self) -> None:
        for member in self.crew.members:
            if member.process and member.role in ("actor", "evaluator"):
                self._board.post(grant_key(member.incarnation), self._grant_for(member))
        if self._board.urgent and not self.store_away_seconds:
            self._sync()

    def _grant_for(self, member: Member) -> Grant:
        account = self.ledger.accounts.get(member.incarnation, Account(member.index))
        dismissed = member.dismissed_at is not None
        return Grant(
            steps=account.granted, random_steps=account.random, dismissed=dismissed, abandoned=member.is_overdue
        )
