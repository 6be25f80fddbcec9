"""Several environments behind one interface, whether they come singly or as a vector env."""

from gymnasium.vector import VectorEnv

from volery.actors.env_list import EnvList
from volery.actors.outcome import Envs
from volery.actors.source import AnyVectorEnv, Env, EnvSource
from volery.actors.vector_adapter import VectorAdapter
from volery.common.spec import Spec


def make_envs(source: EnvSource, spec: Spec, count: int, training: bool = False, first_index: int = 0) -> Envs:
    first = source.make(count, training, first_index)
    if isinstance(first, VectorEnv):
        lives_end_episodes = training and source.name.is_atari and source.atari.life_ends_episode
        return VectorAdapter(first, spec, source.info_keys, lives_end_episodes)
    rest = [source.make(count, index=first_index + number) for number in range(1, count)]
    return EnvList([first, *(env for env in rest if not isinstance(env, VectorEnv))], spec, source.info_keys)


def as_envs(env: Env | AnyVectorEnv, spec: Spec) -> Envs:
    return VectorAdapter(env, spec) if isinstance(env, VectorEnv) else EnvList([env], spec)
