"""Hindsight replay, through the whole inline pipeline."""

import numpy as np
import pytest
from audit import stored_shards
from goal_envs import falls, length, own_goal
from inline import recording_batches, train_counting

import volery
from volery.cli.main import main
from volery.common.chunk import concatenate
from volery.common.replay import SampleRequest

pytestmark = pytest.mark.slow

HER = {"her": True, "batch_size": 64, "updates_per_step": 0.1, "warmup_steps": 300}


def train_on_trail(folder, algo=None, env="goal_envs:Trail", algorithm="ddpg", steps=500, **settings):
    return train_counting(folder, steps, algorithm, env, HER | (algo or {}), **settings)


def assert_relabelled(samples, strategy="future", stack=1):
    """Gives the distances of the new goals."""
    names = "next_obs/achieved_goal", "obs/desired_goal", "next_obs/desired_goal"
    achieved, goals, next_goals = (samples[name].reshape(len(samples["reward"]), stack, 2) for name in names)
    distances = []
    for row, (episode, step) in enumerate(achieved[:, -1].astype(int).tolist()):
        goal = next_goals[row, -1].tolist()
        for frames, shown in (goals[row], step), (next_goals[row], step + 1):
            assert frames.tolist() == [[0, 0]] * max(0, stack - shown) + [goal] * min(stack, shown)
        assert goal[0] == episode
        is_met = goal[1] == step
        assert samples["reward"][row] == is_met - 1
        assert samples["discount"][row] == pytest.approx(0 if is_met or falls(episode, step) else 0.99)
        if goal != own_goal(episode):
            assert (1 if strategy == "episode" else step) <= goal[1] <= length(episode)
        if own_goal(episode)[1] > length(episode):
            distances.append(np.nan if goal == own_goal(episode) else goal[1] - step)
    return np.array(distances)


@pytest.mark.parametrize(
    ("strategy", "stack", "settings"),
    [
        ("future", 1, {"actors": {"count": 2, "envs": 3}, "replay": {"shards": 3, "capacity": 330}}),
        ("episode", 3, {"replay": {"shards": 2, "mirror": True, "deduplicate": "desired_goal"}}),
        ("final", 1, {"actors": {"colocate": True, "envs": 3}, "replay": {"shards": 2}}),
    ],
)
def test_goals_rewards_and_terminations(strategy, stack, settings, tmp_path, monkeypatch):
    batches = recording_batches(monkeypatch)
    train_on_trail(tmp_path, {"her_strategy": strategy}, pixels={"stack": stack}, **settings)
    distances = assert_relabelled(concatenate(batches), strategy, stack)
    assert np.isnan(distances).mean() == pytest.approx(0.2, abs=0.05)
    # For episodes of 5 and 8 steps, a step is on average 2.9 steps from the last.
    expected = {"future": 1.45, "final": 2.9, "episode": 0}[strategy]
    assert np.nanmean(distances) == pytest.approx(expected, abs=0.4)


def test_episodes_stay_whole_when_the_shards_change(tmp_path):
    train_on_trail(tmp_path / "run", {"her_strategy": "final"}, replay={"shards": 2}, actors={"count": 1, "envs": 4})
    volery.resume(tmp_path / "run", steps=501, replay={"shards": 3})
    shards = stored_shards(tmp_path / "run", tmp_path)
    assert [shard.ring.held for shard in shards] == pytest.approx([167] * 3, abs=40)
    drawn = concatenate([shard.sample(SampleRequest(2000, 0.0)).columns for shard in shards])
    goals = drawn["next_obs/desired_goal"][drawn["relabelled"]].astype(int).tolist()
    assert len({episode for episode, step in goals if step != length(episode)}) <= 5, "only those that were cut off"


def test_demonstrations_are_relabelled_too(tmp_path, monkeypatch):
    train_on_trail(tmp_path / "run", steps=10)
    demos = tmp_path / "demos"
    assert main(["record", str(tmp_path / "run"), "--out", str(demos), "--episodes", "20"]) == 0
    batches = recording_batches(monkeypatch)
    settings = {"her": True, "width": 16, "batch_size": 64}
    volery.train(
        "iql", "goal_envs:Trail", demos=demos, steps=10, algo=settings, runtime="inline", run_dir=tmp_path / "iql"
    )
    assert np.isnan(assert_relabelled(concatenate(batches))).mean() == pytest.approx(0.2, abs=0.08)


def test_demonstrations_without_their_last_goals_are_refused(tmp_path):
    states = {
        f"states/{key}": np.arange(12.0).reshape(6, 2) for key in ("observation", "achieved_goal", "desired_goal")
    }
    ends = np.arange(6) % 3 == 2
    np.savez(tmp_path / "demos.npz", **states, actions=np.zeros((6, 1)), rewards=ends - 1.0, terminals=ends)
    with pytest.raises(volery.UserError, match="lacks the goals that its terminal steps achieved"):
        train_on_trail(tmp_path / "run", demos=tmp_path / "demos.npz")


def test_it_learns_what_chance_seldom_finds(tmp_path):
    algo = {"her": True, "warmup_steps": 200, "width": 64, "batch_size": 64, "updates_per_step": 1, "discount": 0.9}
    algo |= {"learning_rate": 3e-3, "epsilon_steps": 1000}
    settings = {"runtime": "inline", "eval": {"episodes": 50}, "actors": {"count": 1, "envs": 4}}
    assert (
        volery.train("dqn", "goal_envs:Lamps", steps=2000, algo=algo, run_dir=tmp_path, **settings).eval_success_rate
        > 0.8
    )


def test_a_maze_of_gymnasium_robotics(tmp_path, monkeypatch):
    batches = recording_batches(monkeypatch)
    train_on_trail(tmp_path, env="PointMaze_UMaze-v3", env_kwargs={"continuing_task": False}, steps=350)
    samples = concatenate(batches)
    is_near = np.linalg.norm(samples["next_obs/achieved_goal"] - samples["next_obs/desired_goal"], axis=1) <= 0.45
    assert 0.1 < is_near.mean() < 0.9
    assert list(samples["reward"]) == list(samples["discount"] == 0) == list(is_near)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algo": {"n_step": 2}}, "--algo.n-step 1"),
        ({"pixels": {"action_repeat": 2}}, "--pixels.action-repeat 1"),
        ({"env": "Pendulum-v1"}, "needs a goal env"),
        ({"env": "goal_envs:NeedsInfo"}, "KeyError.*distance"),
        ({"env": "goal_envs:NoTermination"}, "Add compute_terminated"),
        ({"env": "goal_envs:NotImplementedTermination"}, "Add compute_terminated"),
        ({"env": "goal_envs:EndsOnSuccessUnsaid"}, "does not say when a goal ends"),
        ({"env": "goal_envs:GoesOnAfterSuccess", "algo": {"batch_size": 1024}}, "does not say when a goal ends"),
        ({"env_kwargs": {"cost": 0.1}}, "whole reward to come from compute_reward"),
        ({"algorithm": "sqil", "demos": "any"}, "does not learn from"),
        ({"algorithm": "ppo"}, "ppo has no setting algo"),
    ],
)
def test_what_cannot_be_exact_is_refused(settings, cause, tmp_path):
    with pytest.raises((volery.UserError, volery.RunFailed), match=cause):
        train_on_trail(tmp_path, **settings)
