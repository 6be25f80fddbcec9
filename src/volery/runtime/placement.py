"""What each role reserves on a cluster, and which node it should go to. Pure: Ray is asked elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from volery.actors.config import MAX_ACTORS
from volery.common.claim import SMALLEST_CLAIM, ClaimConfig
from volery.common.roles import RoleName
from volery.config.experiment import Experiment

Resources = Mapping[str, float]
Nodes = Mapping[str, Resources]
"""All that each live node has, by its id."""

SECTIONS = {"actor": "actors", "shard": "replay", "learner": "learner", "evaluator": "eval"}


@dataclass(eq=False)
class Seat:
    role: RoleName
    claim: Resources
    node: str | None = None
    """Where it is, or has been sent."""


def claim_of(role: RoleName, experiment: Experiment, nodes: Nodes) -> Resources:
    """A sliver of a CPU lets any number of roles start on any cluster, and none on a head that offers no CPUs.

    An autoscaler adds nodes only for what does not fit, so there they claim what they use.
    """
    config = experiment.config
    given: ClaimConfig = getattr(config, SECTIONS[role])
    used = {"actor": 1, "learner": config.learner.threads or 1}.get(role, 0.25)
    claim = {"CPU": used if config.autoscaling else SMALLEST_CLAIM}
    if role == "learner":
        device, has_gpu = config.learner.device, any(node.get("GPU", 0) >= 1 for node in nodes.values())
        claim["GPU"] = int(device.startswith("cuda") or (device == "auto" and has_gpu))
    if role == "shard":
        claim["memory"] = max(layout.bytes for layout in experiment.layouts())
    claim |= {name: amount for name, amount in (("CPU", given.cpus), ("GPU", given.gpus)) if amount is not None}
    return {name: amount for name, amount in (claim | given.resources).items() if amount}


def fits(claims: Iterable[Resources], available: Resources) -> bool:
    return all(amount <= available.get(name, 0) + SMALLEST_CLAIM / 2 for name, amount in summed(claims).items())


def reserves_any(claim: Resources, names: Iterable[str]) -> bool:
    return any(claim.get(name, 0) > SMALLEST_CLAIM for name in names)


def can_pack(claims: Sequence[Resources], free: Sequence[Resources]) -> bool:
    """Whether all fit at once. Every way is tried, which is quick as only one claim, the shards', comes many times."""
    if not claims:
        return True
    if all(claim == claims[0] for claim in claims):
        return sum(times_it_fits(claims[0], room) for room in free) >= len(claims)
    rare = min(claims, key=claims.count)
    rest = [*claims[: claims.index(rare)], *claims[claims.index(rare) + 1 :]]
    unlike = {
        tuple(room.get(name, 0) for name in summed(claims)): at for at, room in enumerate(free) if fits([rare], room)
    }
    return any(can_pack(rest, [*free[:at], left_after(free[at], [rare]), *free[at + 1 :]]) for at in unlike.values())


def choose_node(seat: Seat, others: Sequence[Seat], nodes: Nodes, later: Sequence[Resources] = ()) -> str | None:
    """Of the nodes with room, the one with the fewest roles for each of its CPUs. Shards avoid one another first.

    If it can be helped, not one that leaves no room for the `later` claims.
    """

    def leaves_room(chosen: str) -> bool:
        taken = {node: [other.claim for other in others if other.node == node] for node in nodes}
        taken[chosen].append(seat.claim)
        return can_pack(later, [left_after(nodes[node], claims) for node, claims in taken.items()])

    def crowding(node: str) -> tuple[int, float]:
        roles = [other.role for other in others if other.node == node]
        return roles.count("shard") * (seat.role == "shard"), (len(roles) + 1) / (nodes[node].get("CPU") or 1e-9)

    candidates = sorted((node for node in nodes if _has_room(seat, others, node, nodes)), key=crowding)
    return next(filter(leaves_room, candidates), candidates[0] if candidates else None)


def actors_in_the_way(seat: Seat, others: Sequence[Seat], nodes: Nodes) -> list[Seat]:
    """The fewest that must leave for `seat` to fit. None if it fits already, or would not fit without them either."""
    ways = []
    for node in nodes:
        actors = [other for other in others if other.node == node and other.role == "actor"]
        staying = [other for other in others if other not in actors]
        counts = range(len(actors) + 1)
        count = next((n for n in counts if _has_room(seat, [*staying, *actors[n:]], node, nodes)), None)
        if count is not None:
            ways.append(actors[:count])
    return min(ways, key=len, default=[])


def needed_roles(experiment: Experiment) -> list[RoleName]:
    """The least that a run can work with."""
    roles: list[RoleName] = ["learner", "actor", "evaluator"] if experiment.config.eval.every else ["learner", "actor"]
    return roles + ["shard"] * experiment.config.replay.shards


def _has_room(seat: Seat, others: Sequence[Seat], node: str, nodes: Nodes) -> bool:
    return fits([seat.claim, *(other.claim for other in others if other.node == node)], nodes[node])


def summed(many: Iterable[Resources]) -> dict[str, float]:
    total: dict[str, float] = {}
    for resources in many:
        total |= {name: total.get(name, 0) + amount for name, amount in resources.items()}
    return total


def left_after(available: Resources, claims: Iterable[Resources]) -> Resources:
    taken = summed(claims)
    return {name: amount - taken.get(name, 0) for name, amount in available.items()}


def times_it_fits(claim: Resources, available: Resources) -> int:
    """How many of it fit."""
    counts = ((available.get(name, 0) + SMALLEST_CLAIM / 2) // amount for name, amount in claim.items())
    return max(0, int(min(counts, default=MAX_ACTORS)))
