"""Refusing a run that a cluster has no room for, and saying what is short."""

from collections import Counter
from collections.abc import Sequence

from volery.common.claim import SMALLEST_CLAIM
from volery.common.errors import UserError
from volery.common.roles import RoleName
from volery.config.experiment import Experiment
from volery.runtime.placement import (
    SECTIONS,
    Nodes,
    Resources,
    can_pack,
    claim_of,
    fits,
    left_after,
    needed_roles,
    summed,
    times_it_fits,
)


def check_room(experiment: Experiment, nodes: Nodes) -> str | None:
    """Refuses a run that these nodes cannot hold even with one actor. Gives a warning if not all its actors fit."""
    config = experiment.config
    roles = needed_roles(experiment)
    claims = {role: claim_of(role, experiment, nodes) for role in roles}
    for role, claim in claims.items():
        if not any(fits([claim], node) for node in nodes.values()):
            # The sliver of a CPU is worth a mention only if some node is ruled out by it alone.
            rest = {name: amount for name, amount in claim.items() if amount > SMALLEST_CLAIM}
            shown = claim if any(fits([rest], node) for node in nodes.values()) else rest
            raise UserError(
                f"the {role} needs {_describe(shown)} on one node, but the cluster has "
                f"{_describe_nodes(nodes, shown)}.\n{_way_out([role], claim)}"
            )
    total, needed = summed(nodes.values()), summed(claims[role] for role in roles)
    if short := {name: amount for name, amount in needed.items() if not fits([{name: amount}], total)}:
        asking = [role for role, claim in claims.items() if set(claim) & set(short)]
        raise UserError(
            f"with one actor the run needs {_describe(short)}, but the cluster has "
            f"{_describe({name: total[name] for name in short})}.\n{_way_out(asking, short)}"
        )
    if not can_pack([claims[role] for role in roles], list(nodes.values())):
        wanted = "; ".join(f"the {role} {_describe(claim)}" for role, claim in claims.items())
        raise UserError(
            f"the roles do not fit on the nodes together. They need: {wanted}.\n"
            f"The cluster has {_describe_nodes(nodes, needed)}. Lower a claim, or add nodes."
        )
    most = min(
        1 + times_it_fits(claims["actor"], left_after(total, [needed])),
        sum(times_it_fits(claims["actor"], n) for n in nodes.values()),
    )
    if most < config.actors.count:
        return f"at most {most} of the {config.actors.count} actors fit on the cluster. The others wait for a node."
    return None


def _describe_nodes(nodes: Nodes, names: Resources) -> str:
    found = Counter(_describe({name: node.get(name, 0) for name in names}) for node in nodes.values())
    return "; ".join(f"{count} x ({what})" for what, count in found.items())


def _describe(resources: Resources) -> str:
    return ", ".join(
        f"{amount / 1e9:,.3g} GB of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _way_out(roles: Sequence[RoleName], resources: Resources) -> str:
    keys = dict.fromkeys(
        {"CPU": f"{section}.cpus", "GPU": f"{section}.gpus", "memory": "replay.capacity"}.get(
            name, f"{section}.resources"
        )
        for section in map(SECTIONS.get, roles)
        for name, amount in resources.items()
        if amount > SMALLEST_CLAIM
    )
    lower = f"Lower {' or '.join(keys)}, or add" if keys else "Add"
    return f"{lower} nodes. If an autoscaler will add them, give --autoscaling."
