"""Building a tensor env only once: the process that will step it makes it, and reports its spaces.

Whether an environment is a tensor env shows only when it is built. So every one that may be is built in that way.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from volery.actors.env_factory import EnvInfo, close_kept_envs
from volery.common.python_objects import require_sendable
from volery.config.probing import PROBE, may_colocate, probe_here, tensor_envs_wanted
from volery.config.schema import Config

SIMULATOR_INDEX = 1
"""The `env_index` of a colocated tensor env."""


@contextlib.contextmanager
def building_once(for_training: bool = True) -> Iterator[None]:
    """Open it around both the reading of a run's settings and the use of its environment."""
    known: dict[str, EnvInfo] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(close_kept_envs)

        def probe(config: Config) -> EnvInfo:
            factory = config.env_factory
            if not config.has_env or not (config.actors.colocate or (may_colocate(config) and factory.looks_batched)):
                return probe_here(config)
            if factory.cache_key not in known:
                known[factory.cache_key] = _build(config, stack, for_training)
            return known[factory.cache_key]

        stack.callback(PROBE.reset, PROBE.set(probe))
        yield


def _build(config: Config, stack: contextlib.ExitStack[Any], for_training: bool) -> EnvInfo:
    factory, count = config.env_factory, tensor_envs_wanted(config)
    if not for_training or config.runtime == "inline":
        return factory.probe_and_keep(count, SIMULATOR_INDEX if for_training else 0)
    if config.cluster:
        return probe_here(config)
    require_sendable(factory.id, factory)
    from volery.runtime.ray.launcher import ray_session

    if not stack.enter_context(ray_session(None)):
        return probe_here(config)
    from volery.runtime.ray.prebuilt import built_on_worker

    return stack.enter_context(built_on_worker(factory, count, SIMULATOR_INDEX, config.recovery.start_seconds))
