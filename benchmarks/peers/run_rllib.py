"""SAC in RLlib, in rounds of 32 steps and without remote workers, which is its fastest way on few cores."""

import json
import sys
import time

import ray
import torch
from ray.rllib.algorithms.sac import SACConfig

BATCH = 256


def main(env: str, threads: int, warmup: int, seconds: float) -> dict:
    ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
    config = (
        SACConfig()
        .environment(env)
        .env_runners(num_env_runners=0, rollout_fragment_length=32)
        .reporting(min_time_s_per_iteration=2, min_sample_timesteps_per_iteration=32)
        .training(
            train_batch_size_per_learner=BATCH,
            training_intensity=BATCH,
            num_steps_sampled_before_learning_starts=warmup,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 1_000_000},
        )
    )
    algorithm = config.build_algo()
    torch.set_num_threads(threads)

    def train() -> tuple[float, float]:
        result = algorithm.train()
        trained = result.get("learners", {}).get("default_policy", {}).get("num_module_steps_trained_lifetime", 0)
        return result["num_env_steps_sampled_lifetime"], trained / BATCH

    while not (first := train())[1]:
        pass
    started, last = time.perf_counter(), first
    while time.perf_counter() - started < seconds:
        last = train()
    steps, updates = (
        (after - before) / (time.perf_counter() - started) for before, after in zip(first, last, strict=True)
    )
    assert abs(steps - updates) < 0.1 * steps, "one update a step"
    return {"version": ray.__version__, "rate": steps}


result = main(**json.loads(sys.argv[1]))
ray.shutdown()
print(json.dumps(result))
