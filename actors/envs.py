"""Several environments behind one interface, whether they come singly or as a vector env."""

import contextlib

from gymnasium.vector import VectorEnv

from volery.actors.env_list import EnvList
from volery.actors.info import InfoReader
from volery.actors.outcome import Envs
from volery.actors.source import AnyVectorEnv, Env, EnvSource
from volery.actors.vector_adapter import VectorAdapter
from volery.common.spec import Spec


def make_envs(source: EnvSource, spec: Spec, count: int, training: bool = False, first_index: int = 0) -> Envs:
    info = InfoReader(source.info_keys, source.reward_keys if training else ())
    with contextlib.ExitStack() as opened:
        first = source.make(count, training, first_index)
        opened.callback(first.close)
        if isinstance(first, VectorEnv):
            lives_end_episodes = training and source.name.is_atari and source.atari.life_ends_episode
            envs: Envs = VectorAdapter(first, spec, info, lives_end_episodes)
        else:
            indices = range(first_index + 1, first_index + count)
            rest = [opened.enter_context(contextlib.closing(source.make(count, index=index))) for index in indices]
            envs = EnvList([first, *(env for env in rest if not isinstance(env, VectorEnv))], spec, info)
        opened.pop_all()
    return envs


def as_envs(env: Env | AnyVectorEnv, spec: Spec, info: InfoReader | None = None) -> Envs:
    return VectorAdapter(env, spec, info) if isinstance(env, VectorEnv) else EnvList([env], spec, info)
