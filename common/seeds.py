"""Independent random streams, all derived from the run's seed."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, incarnation: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), incarnation])
