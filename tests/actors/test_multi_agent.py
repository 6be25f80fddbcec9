"""PettingZoo envs: each agent's stream, the episodes' returns, and the refusals."""

import numpy as np
import pytest
from audit import all_samples, stored_shards
from inline import train_briefly

import volery
from volery.actors.envs import make_envs
from volery.actors.episodes import EpisodeTracker
from volery.cli.main import main
from volery.config.resolve import resolve

RELAY = {"algorithm": "dqn", "env": "agent_envs:Relay", "runtime": "inline"}
STEPS = {(0, time) for time in range(6)} | {(1, 0), (1, 1), (1, 4), (1, 5), (2, 3), (2, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_each_agent_is_a_stream_and_all_learn_one_policy(algorithm, tmp_path):
    algo = {"n_step": 1, "updates_per_step": 0.2} if algorithm == "dqn" else {"gae_lambda": 0, "discount": 0}
    status = train_briefly(
        tmp_path / "run", algorithm, RELAY["env"], 768, algo, actors={"envs": 2}, eval={"episodes": 3}
    )
    assert (status.env_steps, status.eval_return) == (768, 4 * 10 + 2 * 20 + 12)
    assert (80 < status.episode_return <= 92, status.success_rate) == (True, 0)
    if algorithm == "dqn":
        samples = all_samples(stored_shards(tmp_path / "run", tmp_path))
        (agent, time), reached = samples["obs"].T, samples["next_obs"]
        assert (len(agent), set(zip(agent, time, strict=True))) == (768, STEPS)
        np.testing.assert_array_equal(reached, samples["obs"] + [0, 1])
        np.testing.assert_array_equal(samples["reward"], 10 * agent + samples["action"])
        has_left = ((agent == 1) & (time == 1)) | ((agent == 2) & (time == 4))
        np.testing.assert_array_equal(samples["discount"] == 0, has_left)


def test_an_invalid_value_ends_the_game_for_all_its_agents():
    experiment = resolve(RELAY | {"env_kwargs": {"nan_at": 2}, "info_keys": "number"})
    envs, episodes = make_envs(experiment.env_factory, experiment.spec, 1), EpisodeTracker("relay", 1)
    results = [envs.reset([0]), *(envs.step(np.zeros(4, int)) for _ in range(8))]
    assert (results[2].stepped.tolist(), results[2].is_first.tolist()) == ([False] * 4, [True, True, False, False])
    ((_, episode),) = [each for result in results for each in episodes.add(result.per_env)]
    assert (episodes.bad_steps, episode.total_reward, episode.length, episode.info["number"][1]) == (1, 80, 6, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"uneven": True}}, r"observation spaces differ: 0 has Box.*\(2,\).* and 2 has Box.*\(3,\)"),
        ({"env": "mpe2.simple_spread_v4:env"}, "take turns, which is not supported. Name its parallel_env"),
        ({"actors.colocate": True}, "cannot be colocated"),
        ({"pixels.action_repeat": 2}, "has several agents"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(volery.UserError, match=message):
        resolve(RELAY | settings)


@pytest.mark.slow
def test_volery_check_takes_one_of_the_makers_own(capsys, monkeypatch):
    monkeypatch.setattr("volery.tools.check.findings._MAX_STEPS", 100)
    assert main(["check", "mpe2.simple_spread_v4:parallel_env", "--algorithm", "ppo", "--runtime", "inline"]) == 0
    assert "up to 3, which share one policy" in capsys.readouterr().out
