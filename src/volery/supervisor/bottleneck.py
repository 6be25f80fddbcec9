"""Who sets the run's pace, and what would help."""

from collections.abc import Mapping
from typing import NamedTuple

from volery.common.pacing import Pacing
from volery.runs.status import BottleneckPart

Seconds = Mapping[str, float]
"""How a role spent the last while: working, or waiting and for whom."""

_BUSY_SHARE = 0.75


class Bottleneck(NamedTuple):
    part: BottleneckPart
    advice: str


LEARNER = Bottleneck("learner", "use a GPU or more --learner.threads, or lower --algo.updates-per-step")
REPLAY = Bottleneck("replay", "raise --replay.shards, or put the run folder on a faster disk")
NO_SHARD = Bottleneck("replay", "a shard is starting, or waits for a node")
NO_LEARNER = Bottleneck("learner", "it is starting, or waits for a node")
FIRST_UPDATE = Bottleneck("learner", "it is compiling its first update")
ACTORS = Bottleneck("actors", "add actors with volery scale or --actors.count, or raise --actors.envs")
TURNS = Bottleneck("actors", "they and the learner take turns: raise --actors.max-lag")
INLINE = Bottleneck("actors", "inline they take turns with the learner: use --runtime ray, or raise --actors.envs")
NO_ROOM = Bottleneck("actors", "some have no place on the cluster: add nodes, or lower --actors.cpus")
_OF_ROUNDS = Bottleneck("learner", "it and the actors take turns: use a GPU, larger minibatches or fewer epochs")
_OFFLINE = Bottleneck("learner", "use a GPU or more --learner.threads")


def find_bottleneck(learner: Seconds, actors: Seconds, has_updated: bool) -> Bottleneck:
    """The learner, unless it waited for another. One that reports no time at all is paused or being replaced."""
    total, working = sum(learner.values()), learner.get("working", 0)
    if working > _BUSY_SHARE * total or (total == 0 and has_updated):
        return LEARNER
    half_of_actors = sum(actors.values()) / 2
    if learner.get("replay", 0) > (total - working) / 2 or actors.get("replay", 0) > half_of_actors:
        return REPLAY
    return TURNS if has_updated and actors.get("learner", 0) > half_of_actors else ACTORS


def for_pacing(verdict: Bottleneck, pacing: Pacing) -> Bottleneck:
    """With advice that names only settings which such a run has."""
    if pacing.offline_updates:
        return _OFFLINE
    return _OF_ROUNDS if pacing.in_rounds and verdict in (LEARNER, TURNS) else verdict
