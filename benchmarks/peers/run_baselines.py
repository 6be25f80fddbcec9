"""SAC in Stable-Baselines3 or SBX: its steps per second, or the time that it takes to reach a return."""

import importlib
import json
import sys
import time
from importlib import metadata

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


class UntilScore(BaseCallback):
    def __init__(self, env: str, score: float, started: float, limit_seconds: float) -> None:
        super().__init__()
        self.env, self.score, self.started, self.limit_seconds = gym.make(env), score, started, limit_seconds
        self.curve: list[tuple[float, float]] = []

    def _on_step(self) -> bool:
        if self.num_timesteps % 5_000:
            return True
        paused = time.time()
        if statistics := self.model.get_vec_normalize_env():
            env = VecNormalize(DummyVecEnv([lambda: self.env]), training=False, norm_reward=False)
            env.obs_rms = statistics.obs_rms
        mean, _ = evaluate_policy(self.model, env if statistics else self.env, 5, warn=False)
        self.curve.append((paused - self.started, float(mean)))
        self.started += time.time() - paused  # evaluation is not counted
        return mean < self.score and self.curve[-1][0] < self.limit_seconds


def main(
    library: str,
    env: str,
    settings: dict,
    threads: int,
    steps: int = 0,
    until: dict | None = None,
    normalized_envs: int = 0,
) -> dict:
    torch.set_num_threads(threads)
    envs = VecNormalize(make_vec_env(env, normalized_envs), norm_reward=False) if normalized_envs else env
    model = importlib.import_module(library).SAC("MlpPolicy", envs, device="cpu", **settings)
    result = {"version": metadata.version({"sbx": "sbx-rl"}.get(library, library))}
    if until:
        model.learn(10**7, callback := UntilScore(env, **until))
        return result | {"curve": callback.curve}
    model.learn(settings["learning_starts"] + 128)  # which compiles
    started, before = time.perf_counter(), model.num_timesteps
    model.learn(steps, reset_num_timesteps=False)
    model.predict(model.observation_space.sample())  # waits for JAX
    return result | {"rate": (model.num_timesteps - before) / (time.perf_counter() - started)}


print(json.dumps(main(**json.loads(sys.argv[1]))))
