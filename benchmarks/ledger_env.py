"""Pendulum, keeping the chaos benchmark's own record of what each actor did and what it was told is stored."""

import os
import struct
import time
from pathlib import Path

import gymnasium as gym

from volery.actors.outbox import Outbox

STEP = struct.Struct("<3f f 3f f")  # observation, action, next observation, reward


class Recorded(gym.Wrapper):
    def __init__(self, folder: str) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._path = Path(folder, f"{os.getpid()}-{time.time_ns()}.steps")
        pump, acknowledgements = Outbox.pump, self._path.with_suffix(".acknowledged")

        def recording_pump(outbox, shards):
            before, waiting = outbox.acknowledged, pump(outbox, shards)
            if outbox.acknowledged > before:
                with acknowledgements.open("a") as file:
                    file.write(f"{outbox.acknowledged}\n")
            return waiting

        Outbox.pump = recording_pump  # an actor has one env here, and only an actor has an outbox

    def reset(self, **options):
        self._obs, info = self.env.reset(**options)
        return self._obs, info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        with self._path.open("ab") as file:
            file.write(STEP.pack(*self._obs, *action, *obs, reward))
        self._obs = obs
        return obs, reward, *rest
