"""Environments with the habits of real simulators, and with mistakes that would not crash a run."""

import enum
import multiprocessing
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Guess(gym.Env):
    """One step, which pays 1 for naming a hidden number of three."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(3))
        return 0, {}

    def step(self, action):
        return 0, float(action == self.answer), True, False, {}


class Match(gym.Env):
    """One step. The reading, `offset` + `unit` × (0, 1 or 2), names the action that pays `prize` and not `fee`."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(3)

    def __init__(self, offset=0.0, unit=1.0, prize=1.0, fee=0.0):
        self.offset, self.unit, self.prize, self.fee = offset, unit, prize, fee

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(3))
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.prize if action == self.answer else self.fee, True, False, {}

    def observe(self):
        return np.array([self.offset + self.unit * self.answer])


class Board(Match):
    """The same, shown by the place of a code of 2 among codes of 1, along the last row."""

    def __init__(self, side=8):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)

    def observe(self):
        client = np.ones(self.observation_space.shape, np.uint8)
        client[-1, self.answer] = 2
        return client


class Rounded(Match):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))


Side = enum.Enum("Side", {"LEFT": "left", "RIGHT": (1, 2)})
KEYS = {"enum": list(Side), "numpy": list(np.arange(2)), "tuple": [(0, 1), (1, 0)], "text": ["cue", "noise"]}


class Keyed(Match):
    """The reading is under the first key. $REVERSED lists the keys the other way round, as a set might."""

    def __init__(self, keys="text", empty=None):
        super().__init__()
        self.keys, self.empty = KEYS[keys], empty
        parts = [(key, Match.observation_space) for key in self.keys[:: -1 if os.environ.get("REVERSED") else 1]]
        self.observation_space = spaces.Dict(parts + ([("none", spaces.Box(0, 1, tuple(empty)))] if empty else []))

    def observe(self):
        none = {"none": np.zeros(self.empty, np.float32)} if self.empty else {}
        return dict(zip(self.keys, [super().observe(), self.np_random.uniform(0, 2, 1)], strict=True)) | none


def _echo(pipe):
    while True:
        pipe.send(pipe.recv())


class Quirky(Match):
    def __init__(self, habit, folder=None, env_index=0, settings=None):
        super().__init__(prize=(settings or {}).pop("prize", 1.0))
        self.habit, self.folder, self.index, self.has_moved = habit, folder, env_index, False
        match habit:
            case "moves":
                (own := Path("work", str(env_index))).mkdir(parents=True, exist_ok=True)
                os.chdir(own)
                Path("index").write_text(str(env_index))
            case "forks" | "leaves_a_child":
                self.pipe, far_end = multiprocessing.Pipe()
                self.child = multiprocessing.get_context("fork").Process(target=_echo, args=(far_end,))
                self.child.start()
            case "doubles":
                torch.set_default_dtype(torch.float64)
            case "no_gradients":
                torch.set_grad_enabled(False)
            case "exits_when_made":
                sys.exit()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.has_moved = True
        match self.habit:
            case "moves":
                assert Path("index").read_text() == str(self.index)
            case "doubles":
                assert torch.get_default_dtype() == torch.float64
            case "seeds_torch":
                torch.manual_seed(0)
            case "gradients":
                one = torch.ones((), requires_grad=True)
                return one * torch.from_numpy(obs), one * reward, torch.tensor(True), False, {"size": one * 2}
            case "lists_of_bf16":
                one = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
                return [one * float(value) for value in obs], one * reward, *rest
            case "exits":
                sys.exit()
            case "parks_beside_a_failure" if self.index == 3 and Path(self.folder, "moved-2").exists():
                return obs, reward, True, {}
            case "parks" | "parks_beside_a_failure":
                Path(self.folder, f"moved-{self.index}").touch()
                time.sleep(0.002)
        return obs, reward, *rest

    def close(self):
        if self.habit == "forks":
            self.child.terminate()
            self.child.join()
        if self.habit.startswith("parks") and self.has_moved:
            time.sleep(7)
            Path(self.folder, f"parked-{self.index}").touch()


class Game(gym.Env):
    """Three moves, of which the last pays. `last` is the mask that follows it, and `stuck` makes the first's empty."""

    action_space = spaces.Discrete(3)

    def __init__(self, where, last, end="terminated", stuck=False):
        self.where, self.last, self.end, self.stuck = where, last, end, stuck
        moves = spaces.Discrete(4)
        self.observation_space = spaces.Dict(x=moves, action_mask=spaces.MultiBinary(3)) if where == "obs" else moves
        if where == "method":
            self.action_masks = self._mask

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return self._observe()

    def step(self, action):
        self.moves += 1
        (obs, info), over = self._observe(), self.moves == 3
        return obs, float(over), over and self.end == "terminated", over and self.end == "truncated", info

    def _mask(self):
        if self.moves == 3 and self.last == "raises":
            raise IndexError("the game is over")
        return self.last if self.moves == 3 else np.int8([1, 0, 1]) * (not (self.stuck and self.moves))

    def _observe(self):
        mask = {} if self.where == "method" else {"action_mask": self._mask()}
        return ({"x": self.moves} | mask, {}) if self.where == "obs" else (self.moves, mask)


class Counter(gym.Env):
    """Counts to `length` in one array, and is then cut off, or with `terminal` ends. `nan_at` spoils that step."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=3, terminal=False, nan_share=0.0, nan_at=None, bonus=1.0):
        self.length, self.terminal, self.nan_share, self.nan_at, self.bonus = length, terminal, nan_share, nan_at, bonus
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:], self.is_fragile = 0, self.np_random.random() < self.nan_share
        return self.count, {}

    def step(self, action):
        self.count += 1
        over, is_bad = bool(self.count[0] == self.length), self.is_fragile and self.count[0] == self.nan_at
        info = {"bonus": float(self.bonus)} if over else {}
        return self.count, np.nan if is_bad else -1.0, over and self.terminal, over and not self.terminal, info


def counters(num_envs, kind="SyncVectorEnv", mode="SameStep", wrapper=None, **kwargs):
    def make():
        env = Counter(**kwargs)
        return getattr(gym.wrappers, wrapper)(env) if wrapper else env

    return getattr(gym.vector, kind)([make] * num_envs, autoreset_mode=mode)


class Clocks(gym.vector.VectorEnv):
    """Each member counts to 3. Its `real` autoreset mode may also be Silent: same-step, with no final observation."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, declared, real, paid=1):
        self.num_envs, self.real, self.paid = num_envs, real, paid
        self.metadata = {"autoreset_mode": AutoresetMode(declared)} if declared else {}

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros((self.num_envs, 1), np.float32)
        return self.counts.copy(), {}

    def step(self, actions):
        is_resetting = (self.counts[:, 0] == 3) & (self.real == "NextStep")
        self.counts = np.where(is_resetting[:, None], 0, self.counts + 1).astype(np.float32)
        ended, info = self.counts[:, 0] >= 3, {}
        if self.real in ("SameStep", "Silent") and ended.any():
            info = {"final_obs": self.counts.copy()} if self.real == "SameStep" else {}
            self.counts[ended] = 0
        return self.counts.copy(), self.paid * ~is_resetting * 1.0, np.zeros_like(ended), ended, info


class Luck(Guess):
    """The return follows from the seed alone."""

    def step(self, action):
        return 0, float(self.np_random.normal()), True, False, {}


class Holder(Counter):
    def __init__(self, wrapper):
        super().__init__()
        self.inner = getattr(gym.wrappers, wrapper)(Counter())


def many_actions(choices):
    env = Guess()
    env.action_space = spaces.MultiDiscrete(choices) if isinstance(choices, list) else spaces.Discrete(choices)
    return env
