"""An inventory task in its own units, learned with default settings, against the base-stock rule.

python benchmarks/inventory.py [--seeds N] [ALGO ...]

Each figure is the policy's mean cost over 100 episodes, divided by the rule's on the same episodes.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable

import gymnasium as gym
import numpy as np

import volery

STEPS = {"sac": 30_000, "td3": 30_000, "ppo": 100_000, "dqn": 100_000}
BASE_STOCK, LARGEST_ORDER, CRATE = 1078, 800, 50


class Inventory(gym.Env):
    """An order arrives after two days. Each unit costs 5 a day in stock, and 45 a day while it is owed."""

    observation_space = gym.spaces.Box(np.float32([-3000, 0, 0]), np.float32([5000, LARGEST_ORDER, LARGEST_ORDER]))

    def __init__(self, in_crates: bool = False) -> None:
        self.in_crates = in_crates
        crates = gym.spaces.Discrete(LARGEST_ORDER // CRATE + 1)
        self.action_space = crates if in_crates else gym.spaces.Box(0, LARGEST_ORDER, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.on_order = 0, self.np_random.uniform(0, 600), [300.0, 300.0]
        return np.float32([self.stock, *self.on_order]), {}

    def step(self, action):
        self.on_order.append(float(action * CRATE if self.in_crates else action[0]))
        demand = max(0.0, self.np_random.normal(300, 80))
        self.day, self.stock = self.day + 1, min(max(self.stock + self.on_order.pop(0) - demand, -3000), 5000)
        cost = 5 * self.stock if self.stock > 0 else -45 * self.stock
        return np.float32([self.stock, *self.on_order]), -cost, False, self.day == 50, {}


def mean_cost(env: Inventory, act: Callable) -> float:
    cost = 0.0
    for seed in range(100):
        obs, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            obs, reward, _, truncated, _ = env.step(act(obs))
            cost -= reward
    return cost / 100


def cost_ratio(algorithm: str, seed: int) -> float:
    kwargs = {"in_crates": algorithm == "dqn"}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = {"steps": STEPS[algorithm], "seed": seed, "runtime": "inline", "env_kwargs": kwargs}
        policy = volery.load_policy(volery.train(algorithm, Inventory, run_dir=folder, **settings).run_dir)
    of_rule = mean_cost(Inventory(), lambda obs: [np.clip(BASE_STOCK - obs.sum(), 0, LARGEST_ORDER)])
    return mean_cost(Inventory(**kwargs), policy.act) / of_rule


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithms", nargs="*", metavar="ALGO", help=", ".join(STEPS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for algorithm in options.algorithms or STEPS:
        for seed in range(options.seeds):
            print(f"{algorithm}, seed {seed}: {cost_ratio(algorithm, seed):.3f}", flush=True)


if __name__ == "__main__":
    main()
