import pytest

from volery import UserError
from volery.config.resolve import resolve
from volery.runtime.resources import Placement, actors_to_preempt, check_cluster_capacity, choose_node, resource_request

HEAD, SMALL, LARGE = {"memory": 9e9}, {"CPU": 2, "memory": 4e9}, {"CPU": 6, "GPU": 1, "memory": 8e9, "licence": 2}
NODES = {"head": HEAD, "small": SMALL, "large": LARGE}


def experiment(**settings):
    return resolve(
        {"algorithm": "sac", "env": "Pendulum-v1"} | settings | {"actors": {"count": 2} | settings.get("actors", {})}
    )


def place(roles, run, nodes=NODES):
    placements = []
    for role in roles:
        placement = Placement(role, resource_request(role, run, nodes))
        placement.node = choose_node(placement, placements, nodes)
        placements.append(placement)
    return placements


def test_what_each_role_claims():
    run = experiment(replay={"shards": 2}, actors={"cpus": "0.5", "resources": '{"licence": 1}'})
    assert resource_request("learner", run, NODES) == {"CPU": 0.0001, "GPU": 1}
    assert resource_request("learner", run, {"small": SMALL}) == {"CPU": 0.0001}
    assert resource_request("shard", run, NODES) == {"CPU": 0.0001, "memory": run.replay_bytes / 2}
    assert resource_request("actor", run, NODES) == {"CPU": 0.5, "licence": 1}
    run = experiment(autoscaling=True, learner={"gpus": 0.25, "threads": 3})
    assert [resource_request(role, run, NODES) for role in ("learner", "actor")] == [
        {"CPU": 3, "GPU": 0.25},
        {"CPU": 1},
    ]
    assert resource_request("learner", experiment(learner={"gpus": 0}), NODES) == {"CPU": 0.0001}


def test_shards_are_spread_and_actors_follow_the_cpus():
    nodes = [
        placement.node
        for placement in place(["shard"] * 2 + ["learner"] + ["actor"] * 13, experiment(replay={"shards": 2}))
    ]
    assert nodes[:3] == ["large", "small", "large"]
    assert (nodes.count("small"), nodes.count("large")) == (4, 12)


def test_actors_that_do_not_fit_wait_and_those_that_do_give_way():
    run = experiment(actors={"count": 9, "cpus": 1}, learner={"cpus": 2}, replay={"cpus": 0}, eval={"every": 0})
    assert check_cluster_capacity(run, NODES).startswith("at most 6 of the 9 actors fit")
    placements = place(["actor"] * 9, run)
    assert [placement.node for placement in placements].count(None) == 1
    learner = Placement("learner", resource_request("learner", run, NODES))
    assert [placement.node for placement in actors_to_preempt(learner, placements, NODES)] == ["large"] * 2
    assert actors_to_preempt(learner, placements[:2], NODES) == []
    assert actors_to_preempt(learner, placements, {"small": SMALL}) == [], "they would leave in vain"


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
        check_cluster_capacity(experiment(**settings), NODES)
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize("order", [["shard", "actor", "learner"], ["learner", "shard", "actor"]])
def test_no_role_takes_the_only_node_that_a_later_one_fits_on(order):
    run, nodes = experiment(learner={"cpus": 6}, eval={"every": 0}), {"small": SMALL, "large": LARGE}
    assert check_cluster_capacity(run, nodes) is None
    placements = []
    for index, role in enumerate(order):
        placement = Placement(role, resource_request(role, run, nodes))
        placement.node = choose_node(
            placement, placements, nodes, [resource_request(later, run, nodes) for later in order[index + 1 :]]
        )
        placements.append(placement)
    assert {placement.role: placement.node for placement in placements} == {
        "learner": "large",
        "shard": "small",
        "actor": "small",
    }


def test_claims_that_fit_in_sum_but_not_on_the_nodes_are_refused():
    run = experiment(learner={"cpus": 2}, replay={"cpus": 2}, actors={"cpus": 2}, eval={"every": 0})
    with pytest.raises(UserError, match=r"do not fit on the nodes together(.|\n)*2 x \(3 CPU"):
        check_cluster_capacity(run, dict.fromkeys("ab", SMALL | {"CPU": 3}))
    assert check_cluster_capacity(run, {"a": SMALL, "b": SMALL | {"CPU": 4}}).startswith("at most 1 of the 2")


def test_a_cluster_without_cpus_is_refused():
    assert check_cluster_capacity(experiment(), NODES) is None
    with pytest.raises(UserError, match=r"the learner needs 0.0001 CPU on one node.*\n.*--autoscaling"):
        check_cluster_capacity(experiment(), {"head": HEAD})
