"""Pendulum, keeping the chaos benchmark's own record of what each actor did and what it was told is stored."""

import os
import struct
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from volery.actors.writer import ChunkSender

STEP = struct.Struct("<3f f")  # observation, action


class Recorded(gym.Wrapper):
    def __init__(self, folder: str, discrete: bool = False, seconds: float = 0.005) -> None:
        env = gym.make("Pendulum-v1")
        super().__init__(gym.wrappers.DiscretizeAction(env, 5) if discrete else env)
        self._seconds = seconds
        self._path = Path(folder, f"{os.getpid()}-{time.time_ns()}.steps")
        pump, acknowledgements = ChunkSender.pump, self._path.with_suffix(".acknowledged")

        def recording_pump(outbox, shards):
            before, waiting = outbox.acknowledged, pump(outbox, shards)
            if outbox.acknowledged > before:
                with acknowledgements.open("a") as file:
                    file.write(f"{outbox.acknowledged}\n")
            return waiting

        ChunkSender.pump = recording_pump  # an actor has one env here, and only an actor has an outbox

    def reset(self, **options):
        self._obs, info = self.env.reset(**options)
        return self._obs, info

    def step(self, action):
        time.sleep(self._seconds)  # or the roles that live take the CPU from the one that is being replaced
        obs, reward, *rest = self.env.step(action)
        with self._path.open("ab") as file:
            file.write(STEP.pack(*self._obs, *np.ravel(action)))
        self._obs = obs
        return obs, reward, *rest
