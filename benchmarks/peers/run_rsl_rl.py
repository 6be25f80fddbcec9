"""PPO's steps per second in rsl_rl, on the benchmark's tensor env. Its other defaults are `--preset parallel`'s."""

import contextlib
import json
import sys
import time
from importlib import metadata
from pathlib import Path

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

sys.path.append(str(Path(__file__).parents[1]))
from synthetic_envs import EPISODE_STEPS, JOINTS, Reach

ROLLOUT = 24


class Wrapped:
    """What Isaac Lab's wrapper for rsl_rl does."""

    num_actions, max_episode_length, cfg = JOINTS, EPISODE_STEPS, None

    def __init__(self, envs: int, device: str) -> None:
        self.env, self.num_envs, self.device = Reach(envs, device), envs, device
        self.obs, self.episode_length_buf = self.env.reset(seed=0)[0], self.env.age

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self.obs.clone()}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple:
        self.obs, reward, terminated, truncated, _ = self.env.step(actions)
        return self.get_observations(), reward, (terminated | truncated).long(), {"time_outs": truncated}


def main(envs: int, widths: list[int], device: str, threads: int, seconds: float) -> dict:
    torch.set_num_threads(threads)
    model = {"class_name": "MLPModel", "hidden_dims": widths, "activation": "elu", "obs_normalization": True}
    config = {
        "num_steps_per_env": ROLLOUT,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": dict(model),
    }
    with contextlib.redirect_stdout(sys.stderr):
        runner = OnPolicyRunner(Wrapped(envs, device), config, device=device)
        runner.learn(3)
        started, rollouts = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            runner.learn(3)
            rollouts += 3
    return {"version": metadata.version("rsl-rl-lib"), "rate": rollouts * ROLLOUT * envs / elapsed}


print(json.dumps(main(**json.loads(sys.argv[1]))))
