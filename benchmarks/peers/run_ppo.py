"""PPO's steps per second in Stable-Baselines3, whose defaults are the benchmark's settings."""

import json
import sys
import time

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def main(env: str, envs: int, round_steps: int, rounds: int) -> dict:
    model = stable_baselines3.PPO("MlpPolicy", VecNormalize(make_vec_env(env, envs)), n_steps=round_steps // envs)
    model.learn(round_steps)
    rates = []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        started = time.perf_counter()
        model.learn(rounds * round_steps, reset_num_timesteps=False)
        rates.append(rounds * round_steps / (time.perf_counter() - started))
    return {"version": stable_baselines3.__version__, "rate": max(rates)}


print(json.dumps(main(**json.loads(sys.argv[1]))))
