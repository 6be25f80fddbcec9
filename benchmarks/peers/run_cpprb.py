"""Prioritised samples and priority updates in cpprb, with HalfCheetah's shapes and each observation stored once."""

import json
import sys
import time
from importlib import metadata

import numpy as np
from cpprb import PrioritizedReplayBuffer

CHUNK = 10_000


def main(capacity: int, batch: int, calls: int) -> dict:
    rng = np.random.default_rng(0)
    columns = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "done": {}}
    buffer = PrioritizedReplayBuffer(capacity, columns, alpha=0.6, next_of="obs")
    obs, act = rng.random((CHUNK, 17), np.float32), rng.random((CHUNK, 6), np.float32)
    for _ in range(capacity // CHUNK):
        buffer.add(obs=obs, next_obs=obs, act=act, rew=act[:, 0], done=np.zeros(CHUNK))
    errors = rng.random((calls, batch), np.float32)
    started = time.perf_counter()
    for each in errors:
        buffer.update_priorities(buffer.sample(batch, beta=0.4)["indexes"], each)
    return {"version": metadata.version("cpprb"), "rate": calls * batch / (time.perf_counter() - started)}


print(json.dumps(main(**json.loads(sys.argv[1]))))
