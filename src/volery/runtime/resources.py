"""The resources that each role reserves on a cluster, the node that it goes to, and whether the run fits at all."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from volery.actors.config import MAX_ACTORS
from volery.common.cluster import MIN_RESOURCE_REQUEST, ResourceConfig
from volery.common.errors import UserError
from volery.common.roles import RoleName
from volery.config.experiment import Experiment

Resources = Mapping[str, float]
Nodes = Mapping[str, Resources]
"""The total resources of each live node, by its id."""

SECTIONS = {"actor": "actors", "shard": "replay", "learner": "learner", "evaluator": "eval"}


@dataclass(eq=False)
class Placement:
    """One role on a cluster: the resources that it requests, and its node."""

    role: RoleName
    request: Resources
    node: str | None = None
    """The node that it runs on, or has been sent to."""


def resource_request(role: RoleName, experiment: Experiment, nodes: Nodes) -> Resources:
    """What a role reserves.

    By default that is a tiny share of a CPU, so any number of roles can start, but none on a head without CPUs.
    An autoscaler adds nodes only for what does not fit, so with one, roles reserve what they use.
    """
    config = experiment.config
    given: ResourceConfig = getattr(config, SECTIONS[role])
    used = {"actor": 1, "learner": config.learner.threads or 1}.get(role, 0.25)
    request = {"CPU": used if config.autoscaling else MIN_RESOURCE_REQUEST}
    if role == "learner":
        device, has_gpu = config.learner.device, any(node.get("GPU", 0) >= 1 for node in nodes.values())
        request["GPU"] = int(device.startswith("cuda") or (device == "auto" and has_gpu))
    if role == "shard":
        request["memory"] = max(layout.bytes for layout in experiment.layouts())
    request |= {name: amount for name, amount in (("CPU", given.cpus), ("GPU", given.gpus)) if amount is not None}
    request |= given.resources
    if role == "learner" and config.actors.colocate:
        actor = resource_request("actor", experiment, nodes)
        request |= {name: max(amount, request.get(name, 0)) for name, amount in actor.items()}
    return {name: amount for name, amount in request.items() if amount}


def fits(requests: Iterable[Resources], available: Resources) -> bool:
    return all(amount <= available.get(name, 0) + MIN_RESOURCE_REQUEST / 2 for name, amount in summed(requests).items())


def reserves_any(request: Resources, names: Iterable[str]) -> bool:
    return any(request.get(name, 0) > MIN_RESOURCE_REQUEST for name in names)


def can_pack(requests: Sequence[Resources], free: Sequence[Resources]) -> bool:
    """Whether all fit at once. Trying every assignment is quick, as only the shards' request comes many times."""
    if not requests:
        return True
    if all(request == requests[0] for request in requests):
        return sum(times_it_fits(requests[0], room) for room in free) >= len(requests)
    rare = min(requests, key=requests.count)
    rest = [*requests[: requests.index(rare)], *requests[requests.index(rare) + 1 :]]
    distinct_nodes = {
        tuple(room.get(name, 0) for name in summed(requests)): at for at, room in enumerate(free) if fits([rare], room)
    }
    return any(
        can_pack(rest, [*free[:at], left_after(free[at], [rare]), *free[at + 1 :]]) for at in distinct_nodes.values()
    )


def choose_node(
    placement: Placement, others: Sequence[Placement], nodes: Nodes, later: Sequence[Resources] = ()
) -> str | None:
    """Returns the node with the fewest roles per CPU, among those with room. Shards go on different nodes first.

    Where possible, the choice leaves room for the `later` requests.
    """

    def leaves_room(chosen: str) -> bool:
        taken = {node: [other.request for other in others if other.node == node] for node in nodes}
        taken[chosen].append(placement.request)
        return can_pack(later, [left_after(nodes[node], requests) for node, requests in taken.items()])

    def crowding(node: str) -> tuple[int, float]:
        roles = [other.role for other in others if other.node == node]
        return roles.count("shard") * (placement.role == "shard"), (len(roles) + 1) / (nodes[node].get("CPU") or 1e-9)

    candidates = sorted((node for node in nodes if _has_room(placement, others, node, nodes)), key=crowding)
    return next(filter(leaves_room, candidates), candidates[0] if candidates else None)


def actors_to_preempt(placement: Placement, others: Sequence[Placement], nodes: Nodes) -> list[Placement]:
    """The fewest actors that must stop for `placement` to fit. Empty if it fits already, or could not fit anyway."""
    ways = []
    for node in nodes:
        actors = [other for other in others if other.node == node and other.role == "actor"]
        staying = [other for other in others if other not in actors]
        counts = range(len(actors) + 1)
        count = next((n for n in counts if _has_room(placement, [*staying, *actors[n:]], node, nodes)), None)
        if count is not None:
            ways.append(actors[:count])
    return min(ways, key=len, default=[])


def needed_roles(experiment: Experiment) -> list[RoleName]:
    """The smallest set of roles that a run can work with."""
    config = experiment.config
    wanted: dict[RoleName, int] = {"actor": config.actors.count, "evaluator": config.eval.every}
    others = [role for role, is_wanted in wanted.items() if is_wanted and not config.actors.colocate]
    shards: list[RoleName] = ["shard" for _ in experiment.layouts()]
    return ["learner", *others, *shards]


def _has_room(placement: Placement, others: Sequence[Placement], node: str, nodes: Nodes) -> bool:
    return fits([placement.request, *(other.request for other in others if other.node == node)], nodes[node])


def summed(many: Iterable[Resources]) -> dict[str, float]:
    total: dict[str, float] = {}
    for resources in many:
        total |= {name: total.get(name, 0) + amount for name, amount in resources.items()}
    return total


def left_after(available: Resources, requests: Iterable[Resources]) -> Resources:
    taken = summed(requests)
    return {name: amount - taken.get(name, 0) for name, amount in available.items()}


def times_it_fits(request: Resources, available: Resources) -> int:
    counts = ((available.get(name, 0) + MIN_RESOURCE_REQUEST / 2) // amount for name, amount in request.items())
    return max(0, int(min(counts, default=MAX_ACTORS)))


def check_cluster_capacity(experiment: Experiment, nodes: Nodes) -> str | None:
    """Refuses a run that these nodes cannot hold even with one actor. Returns a warning if not all its actors fit."""
    config = experiment.config
    roles = needed_roles(experiment)
    requests = {role: resource_request(role, experiment, nodes) for role in roles}
    for role, request in requests.items():
        if not any(fits([request], node) for node in nodes.values()):
            # The tiny default share of a CPU is worth a mention only if some node is ruled out by it alone.
            rest = {name: amount for name, amount in request.items() if amount > MIN_RESOURCE_REQUEST}
            shown = request if any(fits([rest], node) for node in nodes.values()) else rest
            raise UserError(
                f"the {role} needs {_describe(shown)} on one node, but the cluster has "
                f"{_describe_nodes(nodes, shown)}.\n{_how_to_fix([role], request)}"
            )
    total, needed = summed(nodes.values()), summed(requests[role] for role in roles)
    if short := {name: amount for name, amount in needed.items() if not fits([{name: amount}], total)}:
        asking = [role for role, request in requests.items() if set(request) & set(short)]
        raise UserError(
            f"with one actor the run needs {_describe(short)}, but the cluster has "
            f"{_describe({name: total[name] for name in short})}.\n{_how_to_fix(asking, short)}"
        )
    if not can_pack([requests[role] for role in roles], list(nodes.values())):
        wanted = "; ".join(f"the {role} {_describe(request)}" for role, request in requests.items())
        raise UserError(
            f"the roles do not fit on the nodes together. They need: {wanted}.\n"
            f"The cluster has {_describe_nodes(nodes, needed)}. Lower their cpus, gpus or resources, or add nodes."
        )
    if "actor" not in requests:
        return None
    max_actors = min(
        1 + times_it_fits(requests["actor"], left_after(total, [needed])),
        sum(times_it_fits(requests["actor"], n) for n in nodes.values()),
    )
    if max_actors < config.actors.count:
        return (
            f"at most {max_actors} of the {config.actors.count} actors fit on the cluster. The others wait for a node."
        )
    return None


def _describe_nodes(nodes: Nodes, names: Resources) -> str:
    found = Counter(_describe({name: node.get(name, 0) for name in names}) for node in nodes.values())
    return "; ".join(f"{count} x ({what})" for what, count in found.items())


def _describe(resources: Resources) -> str:
    return ", ".join(
        f"{amount / 1e9:,.3g} GB of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _how_to_fix(roles: Sequence[RoleName], resources: Resources) -> str:
    keys = dict.fromkeys(
        {"CPU": f"{section}.cpus", "GPU": f"{section}.gpus", "memory": "replay.capacity"}.get(
            name, f"{section}.resources"
        )
        for section in map(SECTIONS.get, roles)
        for name, amount in resources.items()
        if amount > MIN_RESOURCE_REQUEST
    )
    lower = f"Lower {' or '.join(keys)}, or add" if keys else "Add"
    return f"{lower} nodes. If an autoscaler will add them, give --autoscaling."
