"""What a user's environment can ask for: wrappers, metrics from its info, an index, and settings for each image."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from inline import train_counting
from learning import spec_of
from users_envs import EVERYTHING, PER_KEY, Paid

from volery.actors.env_factory import EnvFactory
from volery.common import machine
from volery.common.errors import UserError
from volery.config.resolve import resolve
from volery.config.sizing import actor_count
from volery.config.stored import stored_config


def last_row(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def test_wrappers_apply_in_order_to_training_and_evaluation(tmp_path):
    limit = {"name": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 3}
    wrappers = [{"name": "users_envs:Paid", "plus": 1}, {"name": Paid, "times": 10}, limit]
    status = train_counting(tmp_path, 60, env="users_envs:Flawed", wrappers=wrappers, eval={"episodes": 2})
    assert status.episode_return == status.eval_return == 3 * 20
    assert stored_config(tmp_path / "config.toml").env_factory.probe().time_limit == 3


def test_a_class_is_not_mistaken_for_the_id_of_the_same_name():
    assert EnvFactory("users_envs:Pendulum").probe().spec.observation["obs"].shape == (2,)


def test_a_time_limit_that_could_never_act_is_refused():
    with pytest.raises(UserError, match="cannot lengthen the one of 200"):
        EnvFactory(
            "Pendulum-v1", wrappers=({"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 500},)
        ).probe()


def test_an_image_in_the_wrong_range_is_not_stored_as_black():
    spec = spec_of(spaces.Box(0, 255, (8, 8, 3), np.uint8))
    with pytest.raises(ValueError, match="multiply it by 255"):
        spec.leaves(np.full((8, 8, 3), 0.4))
    ranged = spec_of(spaces.Box(0, 255, (8, 8, 3), np.uint8), per_key={"obs": {"range": [55, 255]}})
    assert (ranged.images["obs"].kind, ranged.leaves(np.full((8, 8, 3), 95, np.uint8))["obs"].max()) == ("colour", 51)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_success_and_chosen_info_become_metrics(mode, tmp_path, capsys):
    env = {"env": "users_envs:flawed_vector", "env_kwargs": {"mode": mode}} if mode else {"env": "users_envs:Flawed"}
    actors = {"count": 1, "envs": 2}
    status = train_counting(tmp_path, 96, **env, info_keys="steps, word", actors=actors, eval={"episodes": 2})
    row = last_row(tmp_path)
    assert (status.success_rate, row["success_rate"], status.eval_success_rate) == (
        0.5,
        0.5,
        0.5 if mode == "NEXT_STEP" else 1,
    )
    assert (row["env_info_mean/steps"], row["env_info_last/steps"]) == (2.5, 4)
    assert 'volery_env_info_last{key="steps",' in (tmp_path / "metrics.prom").read_text()
    assert "the settings name word, but" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Indexed", "Indexed-v0"])
def test_no_two_live_environments_share_an_index(name, tmp_path):
    settings = {"env_kwargs": {"folder": str(tmp_path)}, "actors": {"count": 3, "envs": 2}, "eval": {"episodes": 2}}
    status = train_counting(tmp_path / "run", 200, env=f"users_envs:{name}", **settings)
    assert sum(role.restarts for role in status.roles) == 0
    assert sorted(path.name for path in tmp_path.glob("seen-*")) == [f"seen-{index}" for index in (0, 1, *range(3, 9))]


def test_each_image_has_its_own_settings():
    spec = spec_of(EVERYTHING, per_key=PER_KEY | {"obs/eyes/right": {"Image": False}})
    found = {name: (leaf.shape, leaf.kind) for name, leaf in spec.images.items()}
    assert found == {"obs/eyes/left": ((1, 16, 16), "grey"), "obs/eyes/depth": ((1, 12, 12), "depth")}
    for per_key, words in ({"eyes/lft": {}}, "Did you mean eyes/left"), ({"flags": {"size": 8}}, "is not an image"):
        with pytest.raises(UserError, match=words):
            spec_of(EVERYTHING, per_key=per_key)


def test_depth_keeps_more_than_a_byte_would():
    unbounded = spaces.Box(0, np.inf, (32, 32, 1))
    assert not spec_of(unbounded).images
    spec, depth = spec_of(unbounded, per_key={"obs": {"range": [0, 10]}}), np.full((32, 32, 1), np.inf)
    depth[0, :3, 0] = 1.0, 1.005, 12
    np.testing.assert_allclose(10.0 * spec.leaves(depth)["obs"][0, 0, :4].astype(float), [1, 1.005, 10, 10], atol=1e-3)


@pytest.mark.slow
def test_the_actor_count_follows_the_environment_s_speed_and_the_cores(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 64 << 30)
    monkeypatch.setattr(machine, "cores", lambda: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    settings = {"algorithm": "sac", "env": "toy_envs:Counting", "learner.device": "cpu"}
    slow = resolve(settings | {"env_kwargs": {"delay": 0.05}})
    assert slow.config.actors.count == 12
    assert [actor_count(slow, seconds) for seconds in (1e-5, 0.02)] == [1, 9]
    assert actor_count(resolve(settings | {"steps": 1200, "actors.count": 1}), 0.05) == 3, "episodes must finish"
    assert resolve(settings | {"env_kwargs": {"fault": "segfault", "at": 2}}).config.actors.count == 2
