"""Sample Factory's APPO with Volery's networks, rollouts, epochs and minibatches: its steps per second.

It keeps its default of GAE in place of V-trace, which is less work.
"""

import json
import sys
import time
from functools import partial
from importlib import metadata
from pathlib import Path

from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

sys.path.insert(0, str(Path(__file__).parents[1]))
from synthetic_envs import Uneven

FLAGS = (
    "--env Uneven --device cpu --use_rnn False --encoder_mlp_layers 64 64 --nonlinearity tanh --adaptive_stddev False "
    "--actor_critic_share_weights False --batch_size 64 --num_batches_per_epoch 32 --num_epochs 10 "
    "--shuffle_minibatches True --decorrelate_experience_max_seconds 0 --decorrelate_envs_on_one_worker False "
    "--set_workers_cpu_affinity False --with_wandb False"
)


class Timer(AlgoObserver):
    """Notes the time of each update from the third on, and ends the run `seconds` after that."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.times = seconds, []

    def on_training_step(self, runner: Runner, training_iteration_since_resume: int) -> None:
        if training_iteration_since_resume > 2:
            self.times.append(time.perf_counter())
            if self.times[-1] - self.times[0] > self.seconds:
                runner.cfg.train_for_env_steps = 0


def make_env(step_seconds: float, *_: object, **__: object) -> Uneven:
    return Uneven(step_seconds)


def main(actors: int, envs: int, step_seconds: float, seconds: float) -> dict:
    register_env("Uneven", partial(make_env, step_seconds))
    layout = f"--num_workers {actors} --num_envs_per_worker {envs} --worker_num_splits {2 - envs % 2}"
    arguments = [*FLAGS.split(), *layout.split()]
    config, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
    runner.register_observer(timer := Timer(seconds))
    if runner.init() or runner.run():
        raise SystemExit("Sample Factory failed")
    steps = (len(timer.times) - 1) * config.batch_size * config.num_batches_per_epoch
    return {"version": metadata.version("sample-factory"), "rate": steps / (timer.times[-1] - timer.times[0])}


if __name__ == "__main__":  # its workers import this file
    print(json.dumps(main(**json.loads(sys.argv[1]))))
