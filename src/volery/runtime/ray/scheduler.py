"""Deciding when, and on which node, each role's process starts on a cluster."""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence

import ray

from volery.common.roles import RoleName
from volery.config.experiment import Experiment
from volery.runtime.ray.process import RayProcess, live_nodes
from volery.runtime.resources import (
    Nodes,
    Placement,
    Resources,
    actors_to_preempt,
    can_pack,
    choose_node,
    fits,
    left_after,
    needed_roles,
    reserves_any,
    resource_request,
    summed,
)

_PRIORITIES = {"learner": 0, "shard": 1, "evaluator": 2, "actor": 2}
_FIRST_TIMEOUT_SECONDS = 15.0
_NODE_TIMEOUT_SECONDS = 10.0

logger = logging.getLogger(__name__)


class Scheduler:
    """Places roles on nodes: the learner first, then the shards. Actors take what is left, and may be preempted."""

    def __init__(self, experiment: Experiment, start: Callable[[RayProcess], None]) -> None:
        self._experiment = experiment
        self._start = start
        self._processes: list[RayProcess] = []
        self._placed: set[RoleName] = set()
        self._sent_at: dict[RayProcess, float] = {}
        """When each process that has not started yet was sent to a certain node."""
        self._for_any_node: set[RayProcess] = set()
        self._has_placed_an_actor = False
        self._timeout_seconds = _FIRST_TIMEOUT_SECONDS * random.SystemRandom().uniform(1, 2)
        self._waiting_since = time.monotonic()

    def add(self, process: RayProcess) -> None:
        if process.placement.role != "actor":
            for other in self._processes:
                if other.placement.role == "actor" and other.placement.node is None:  # it would be given the room first
                    other.withdraw()
        self._processes.append(process)

    def schedule(self) -> None:
        self._processes = [process for process in self._processes if process.exit_status is None]
        unplaced = [process for process in self._processes if process.location is None]
        unplaced.sort(key=lambda process: (_PRIORITIES[process.placement.role], process.placement.role == "actor"))
        placed = {process.placement.role for process in self._processes if process.location}
        self._has_placed_an_actor |= "actor" in placed
        if placed - self._placed:
            self._waiting_since = time.monotonic()
        self._placed = placed
        if not unplaced or time.monotonic() < self._waiting_since:
            return
        nodes, first = live_nodes(), unplaced[0]
        if first.placement.role != "actor" and first.placement.node is None:
            self._evict(actors_to_preempt(first.placement, self._placements(), nodes))
        for process in unplaced:
            if process.actor is None and _PRIORITIES[process.placement.role] == _PRIORITIES[first.placement.role]:
                self._send(process, nodes)
        self._leave_full_nodes(nodes)
        if not self._has_placed_an_actor and time.monotonic() > self._waiting_since + self._timeout_seconds:
            self._break_deadlock(first, nodes)

    def _send(self, process: RayProcess, nodes: Nodes) -> None:
        if process in self._for_any_node:
            self._for_any_node.remove(process)
        elif not self._experiment.config.autoscaling:  # an autoscaler does not count what asks for a certain node
            later = self._remaining_requests(process, nodes)
            process.placement.node = choose_node(process.placement, self._placements(), nodes, later)
            self._sent_at[process] = time.monotonic()
        self._start(process)

    def _leave_full_nodes(self, nodes: Nodes) -> None:
        """Lets Ray choose the node for a process that waits where other jobs may have taken the room.

        Ray's public API gives only the whole cluster's free resources. So all that this run does not hold is assumed
        to be held on that node.
        """
        self._sent_at = {p: at for p, at in self._sent_at.items() if p.placement.node in nodes and not p.location}
        overdue = [p for p, at in self._sent_at.items() if time.monotonic() > at + _NODE_TIMEOUT_SECONDS]
        if not overdue:
            return
        own = [process.placement for process in self._processes if process.location]
        others = left_after(summed(nodes.values()), [ray.available_resources(), *(each.request for each in own)])
        for process in overdue:
            node = process.placement.node or ""
            room = left_after(nodes[node], [others, *(each.request for each in own if each.node == node)])
            if not fits([process.placement.request], room):
                process.withdraw()
                self._for_any_node.add(process)

    def _placements(self) -> list[Placement]:
        return [process.placement for process in self._processes]

    def _remaining_requests(self, process: RayProcess, nodes: Nodes) -> list[Resources]:
        """The requests of the roles that the run needs after this one."""
        assigned = Counter(
            placement.role for placement in self._placements() if placement.node or placement is process.placement
        )
        missing = Counter(needed_roles(self._experiment)) - assigned
        requests = {role: resource_request(role, self._experiment, nodes) for role in missing}
        return [requests[role] for role in missing.elements()]

    def _evict(self, placements: Sequence[Placement]) -> None:
        for process in self._processes:
            if process.placement in placements and process.location:
                process.kill()
            elif process.placement in placements:
                process.withdraw()

    def _break_deadlock(self, waiting: RayProcess, nodes: Nodes) -> None:
        """Runs that start together can each hold a part of what both need. Each lets go after a random time."""
        free, request = ray.available_resources(), waiting.placement.request
        short = {name for name, amount in request.items() if not fits([{name: amount}], free)}
        holders = [p.placement for p in self._processes if p.location and reserves_any(p.placement.request, short)]
        needed = [resource_request(role, self._experiment, nodes) for role in needed_roles(self._experiment)]
        self._waiting_since = time.monotonic()
        if holders and can_pack(needed, list(nodes.values())):
            logger.warning(
                "other jobs hold the %s that the %s needs, so this run releases its own and retries",
                min(short),
                waiting.placement.role,
            )
            self._evict([*holders, *(process.placement for process in self._processes if not process.location)])
            self._waiting_since += self._timeout_seconds / 2
            self._timeout_seconds *= 2
