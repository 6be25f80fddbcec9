"""Deciding when, and on which node, each role's process starts on a cluster."""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence

import ray

from volery.common.roles import RoleName
from volery.config.experiment import Experiment
from volery.runtime import placement
from volery.runtime.ray.process import RayProcess, live_nodes

_RANKS = {"learner": 0, "shard": 1, "evaluator": 2, "actor": 2}
_FIRST_PATIENCE_SECONDS = 15.0

logger = logging.getLogger(__name__)


class Seating:
    """The learner is placed first, then the shards. Actors take the room that is left: a run can do without some."""

    def __init__(self, experiment: Experiment, start: Callable[[RayProcess], None]) -> None:
        self._experiment = experiment
        self._start = start
        self._processes: list[RayProcess] = []
        self._placed: set[RoleName] = set()
        self._has_been_whole = False
        self._patience_seconds = _FIRST_PATIENCE_SECONDS * random.SystemRandom().uniform(1, 2)
        self._waiting_since = time.monotonic()

    def add(self, process: RayProcess) -> None:
        if process.seat.role != "actor":
            for other in self._processes:
                if other.seat.role == "actor" and other.seat.node is None:  # it would be given the room first
                    other.withdraw()
        self._processes.append(process)

    def arrange(self) -> None:
        self._processes = [process for process in self._processes if process.ending is None]
        unplaced = [process for process in self._processes if process.location is None]
        unplaced.sort(key=lambda process: (_RANKS[process.seat.role], process.seat.role == "actor"))
        placed = {process.seat.role for process in self._processes if process.location}
        self._has_been_whole |= "actor" in placed
        if placed - self._placed:
            self._waiting_since = time.monotonic()
        self._placed = placed
        if not unplaced or time.monotonic() < self._waiting_since:
            return
        nodes, first = live_nodes(), unplaced[0]
        if first.seat.role != "actor" and first.seat.node is None:
            self._clear(placement.actors_in_the_way(first.seat, self._seats(), nodes))
        for process in unplaced:
            if process.actor is None and _RANKS[process.seat.role] == _RANKS[first.seat.role]:
                if not self._experiment.config.autoscaling:  # an autoscaler does not count what asks for a certain node
                    process.seat.node = placement.choose_node(
                        process.seat, self._seats(), nodes, self._later(process, nodes)
                    )
                self._start(process)
        if not self._has_been_whole and time.monotonic() > self._waiting_since + self._patience_seconds:
            self._give_way(first, nodes)

    def _seats(self) -> list[placement.Seat]:
        return [process.seat for process in self._processes]

    def _later(self, process: RayProcess, nodes: placement.Nodes) -> list[placement.Resources]:
        """The claims of the roles that the run needs after this one."""
        seated = Counter(seat.role for seat in self._seats() if seat.node or seat is process.seat)
        missing = Counter(placement.needed_roles(self._experiment)) - seated
        claims = {role: placement.claim_of(role, self._experiment, nodes) for role in missing}
        return [claims[role] for role in missing.elements()]

    def _clear(self, seats: Sequence[placement.Seat]) -> None:
        for process in self._processes:
            if process.seat in seats and process.location:
                process.kill()
            elif process.seat in seats:
                process.withdraw()

    def _give_way(self, waiting: RayProcess, nodes: placement.Nodes) -> None:
        """Runs that start together can each hold a part of what both need. Each lets go after a time of its own."""
        free, claim = ray.available_resources(), waiting.seat.claim
        short = {name for name, amount in claim.items() if not placement.fits([{name: amount}], free)}
        holders = [p.seat for p in self._processes if p.location and placement.reserves_any(p.seat.claim, short)]
        needed = [
            placement.claim_of(role, self._experiment, nodes) for role in placement.needed_roles(self._experiment)
        ]
        self._waiting_since = time.monotonic()
        if holders and placement.can_pack(needed, list(nodes.values())):
            logger.warning("other jobs hold the %s that the %s needs: giving way", min(short), waiting.seat.role)
            self._clear([*holders, *(process.seat for process in self._processes if not process.location)])
            self._waiting_since += self._patience_seconds / 2
            self._patience_seconds *= 2
