import pytest

from volery import UserError
from volery.config.resolve import resolve
from volery.runtime.placement import Seat, actors_in_the_way, choose_node, claim_of
from volery.runtime.room import check_room

HEAD, SMALL, LARGE = {"memory": 9e9}, {"CPU": 2, "memory": 4e9}, {"CPU": 6, "GPU": 1, "memory": 8e9, "licence": 2}
NODES = {"head": HEAD, "small": SMALL, "large": LARGE}


def experiment(**settings):
    return resolve(
        {"algorithm": "sac", "env": "Pendulum-v1"} | settings | {"actors": {"count": 2} | settings.get("actors", {})}
    )


def place(roles, run, nodes=NODES):
    seats = []
    for role in roles:
        seat = Seat(role, claim_of(role, run, nodes))
        seat.node = choose_node(seat, seats, nodes)
        seats.append(seat)
    return seats


def test_what_each_role_claims():
    run = experiment(replay={"shards": 2}, actors={"cpus": "0.5", "resources": '{"licence": 1}'})
    assert claim_of("learner", run, NODES) == {"CPU": 0.0001, "GPU": 1}
    assert claim_of("learner", run, {"small": SMALL}) == {"CPU": 0.0001}
    assert claim_of("shard", run, NODES) == {"CPU": 0.0001, "memory": run.replay_bytes / 2}
    assert claim_of("actor", run, NODES) == {"CPU": 0.5, "licence": 1}
    run = experiment(autoscaling=True, learner={"gpus": 0.25, "threads": 3})
    assert [claim_of(role, run, NODES) for role in ("learner", "actor")] == [{"CPU": 3, "GPU": 0.25}, {"CPU": 1}]
    assert claim_of("learner", experiment(learner={"gpus": 0}), NODES) == {"CPU": 0.0001}


def test_shards_are_spread_and_actors_follow_the_cpus():
    nodes = [
        seat.node for seat in place(["shard"] * 2 + ["learner"] + ["actor"] * 13, experiment(replay={"shards": 2}))
    ]
    assert nodes[:3] == ["large", "small", "large"]
    assert (nodes.count("small"), nodes.count("large")) == (4, 12)


def test_actors_that_do_not_fit_wait_and_those_that_do_give_way():
    run = experiment(actors={"count": 9, "cpus": 1}, learner={"cpus": 2}, replay={"cpus": 0}, eval={"every": 0})
    assert check_room(run, NODES).startswith("at most 6 of the 9 actors fit")
    seats = place(["actor"] * 9, run)
    assert [seat.node for seat in seats].count(None) == 1
    learner = Seat("learner", claim_of("learner", run, NODES))
    assert [seat.node for seat in actors_in_the_way(learner, seats, NODES)] == ["large"] * 2
    assert actors_in_the_way(learner, seats[:2], NODES) == []
    assert actors_in_the_way(learner, seats, {"small": SMALL}) == [], "they would leave in vain"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"learner": {"gpus": 2}}, ["the learner needs 2 GPU", "1 x (1 GPU)", "2 x (0 GPU)", "learner.gpus"]),
        ({"actors": {"cpus": 8}}, ["the actor needs 8 CPU", "(6 CPU)", "actors.cpus"]),
        ({"eval": {"resources": {"screen": 1}}}, ["the evaluator needs 1 screen", "3 x (0 screen)", "eval.resources"]),
        (
            {"steps": 10**9, "replay": {"capacity": 2 * 10**8}},
            ["the shard needs", "12.3 GB of memory", "8 GB of memory", "replay.capacity"],
        ),
        ({"actors": {"gpus": 0.5}}, ["with one actor the run needs 1.5 GPU, but the cluster has 1 GPU", "actors.gpus"]),
    ],
)
def test_what_can_never_be_placed_is_refused_with_needed_against_available(settings, words):
    with pytest.raises(UserError) as caught:
        check_room(experiment(**settings), NODES)
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize("order", [["shard", "actor", "learner"], ["learner", "shard", "actor"]])
def test_no_role_takes_the_only_node_that_a_later_one_fits_on(order):
    run, nodes = experiment(learner={"cpus": 6}, eval={"every": 0}), {"small": SMALL, "large": LARGE}
    assert check_room(run, nodes) is None
    seats = []
    for index, role in enumerate(order):
        seat = Seat(role, claim_of(role, run, nodes))
        seat.node = choose_node(seat, seats, nodes, [claim_of(later, run, nodes) for later in order[index + 1 :]])
        seats.append(seat)
    assert {seat.role: seat.node for seat in seats} == {"learner": "large", "shard": "small", "actor": "small"}


def test_claims_that_fit_in_sum_but_not_on_the_nodes_are_refused():
    run = experiment(learner={"cpus": 2}, replay={"cpus": 2}, actors={"cpus": 2}, eval={"every": 0})
    with pytest.raises(UserError, match=r"do not fit on the nodes together(.|\n)*2 x \(3 CPU"):
        check_room(run, dict.fromkeys("ab", SMALL | {"CPU": 3}))
    assert check_room(run, {"a": SMALL, "b": SMALL | {"CPU": 4}}).startswith("at most 1 of the 2")


def test_a_cluster_without_cpus_is_refused():
    assert check_room(experiment(), NODES) is None
    with pytest.raises(UserError, match=r"the learner needs 0.0001 CPU on one node.*\n.*--autoscaling"):
        check_room(experiment(), {"head": HEAD})
