"""Setting an attribute reaches every kind of environment."""

import gymnasium as gym
import numpy as np
import pytest
from agent_envs import Relay
from pettingzoo.utils import BaseParallelWrapper
from steered_envs import Dial

from volery.actors.env_attributes import EnvAttributes
from volery.actors.multi_agent import ParallelAgents
from volery.common.messages import EnvChange


class Forwarding(gym.Wrapper):
    def __getattr__(self, name):
        return getattr(self.env, name)


def change(env, **values):
    (attributes := EnvAttributes()).add(env)
    attributes.follow(EnvChange(number=1, values=values))
    return attributes.result.error


@pytest.mark.parametrize("vector", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_through_wrappers_and_vector_envs(vector):
    def make():
        return gym.wrappers.TimeLimit(Forwarding(Dial()) if vector is not gym.vector.AsyncVectorEnv else Dial(), 5)

    env = gym.wrappers.vector.RecordEpisodeStatistics(vector([make] * 2)) if vector else make()
    assert change(env, level=3) is None
    assert np.ravel(env.reset()[0]).tolist() == [3] * (2 if vector else 1)
    assert "has no attribute levl." in change(env, levl=3)
    env.close()


def test_a_list_becomes_the_array_that_it_replaces_and_a_method_is_refused():
    env = Dial(level=np.zeros(2, np.float32))
    assert (change(env, level=[1, 2]), env.level.dtype, env.level.tolist()) == (None, np.float32, [1, 2])
    assert "step is a method" in change(env, step=1)


def test_through_pettingzoo_s_wrappers():
    assert change(ParallelAgents(BaseParallelWrapper(inner := Relay()), "relay"), bonus=5) is None
    assert inner.bonus == 5
