"""A Minari dataset of another environment is refused."""

import json
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from learning import spec_of
from minari.data_collector import EpisodeBuffer
from minari.serialization import serialize_space

from volery.common.errors import UserError
from volery.demos.load import load_demos
from volery.demos.minari import check_same_env

VECTOR = Box(-1, 1, (2,))


def metadata(observation=VECTOR, action=VECTOR, **more):
    return {"observation_space": serialize_space(observation), "action_space": serialize_space(action), **more}


def test_a_dataset_loads_only_for_the_environment_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1")
    steps = {"actions": [0, 1], "rewards": [1.0, 1.0], "terminations": [False, False], "truncations": [False, True]}
    with warnings.catch_warnings(action="ignore"):
        episode = EpisodeBuffer(observations=np.eye(3, 4, dtype=np.float32), **steps)
        minari.create_dataset_from_buffers("pole/own-v0", [episode], env=env)
    spec = spec_of(env.observation_space, env.action_space)
    for env_id in "CartPole-v1", "CartPole", "gymnasium.envs:CartPole-v1", None:
        assert load_demos("minari:pole/own-v0", spec, 1, env_id).rows["obs"].tolist() == np.eye(3, 4).tolist()
    for env_id in "Other-v1", "CartPole-v0", "mine/CartPole-v1":
        with pytest.raises(UserError, match=rf"recorded in CartPole-v1, but this run is in {env_id}.\n.*\.npz"):
            load_demos("minari:pole/own-v0", spec, 1, env_id)


def test_envpool_names_an_atari_game_without_its_namespace():
    stated = metadata(env_spec=json.dumps({"id": "ALE/Pong-v5", "entry_point": "not_installed:Game"}))
    check_same_env(stated, spec_of(VECTOR, VECTOR), "Pong-v5")
    with pytest.raises(UserError, match="recorded in ALE/Pong-v5"):
        check_same_env(stated, spec_of(VECTOR, VECTOR), "Breakout-v5")


@pytest.mark.parametrize(
    ("part", "stated", "own"),
    [
        ("action", VECTOR, Box(-2, 2, (2,))),
        ("action", Discrete(2), Discrete(3)),
        ("action", Discrete(2), Box(0, 1, (1,))),
        ("observation", Discrete(16), Discrete(64)),
        ("observation", MultiDiscrete([2, 2]), VECTOR),
        ("observation", Box(0, 1, (32, 32, 3)), Box(-1, 1, (32, 32, 3))),
        ("observation", Dict(arm=Discrete(2, start=1)), Dict(arm=Discrete(3))),
    ],
)
def test_spaces_of_one_shape_may_differ(part, stated, own):
    spec = spec_of(**{"observation": VECTOR, "action": VECTOR, part: own})
    check_same_env(metadata(**{part: own}), spec, None)
    with pytest.raises(UserError, match=r"space is a .* but here it is"):
        check_same_env(metadata(**{part: stated}), spec, None)
