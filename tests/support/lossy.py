"""Imported by `--env lossy:Counting-v0` in each actor, this loses every third acknowledgement on its way back."""

import itertools
from concurrent.futures import Future

import toy_envs  # noqa: F401 (registers the env)

from volery.runtime.shard_server import ShardHandle

_insert, _attempts = ShardHandle.insert, itertools.count(1)


def _lossy_insert(self, *chunk):
    reply, lost = _insert(self, *chunk), Future()
    if next(_attempts) % 3:
        return reply
    reply.add_done_callback(lambda _: lost.set_exception(ConnectionError("the acknowledgement was lost")))
    return lost


ShardHandle.insert = _lossy_insert
