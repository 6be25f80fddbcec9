"""Feeding shards by hand, through the actors' own row writer and router."""

from concurrent.futures import Future
from functools import partial

import numpy as np

from volery.actors.step_result import StepResult
from volery.actors.writer import RowWriter, ShardRouter
from volery.common.chunk import Chunk
from volery.common.files import LocalStorage
from volery.common.replay import SampleWindow
from volery.common.spec import ArraySpec, Spec
from volery.replay_server.config import ShardLayout
from volery.replay_server.log import WriteAheadLog
from volery.replay_server.shard import ReplayShard
from volery.runtime.shard_server import ShardHandle

SPEC = Spec(
    observation={"obs/id": ArraySpec(dtype="int64"), "obs/image": ArraySpec(shape=(2, 2), dtype="uint8")},
    action=ArraySpec(dtype="int64"),
    action_space="Discrete",
)


class SyncingShard(ReplayShard):
    """As its server would, it syncs before it answers."""

    def insert(self, data, after=None):
        return (super().insert(data, after), self.sync())[0]

    def retire(self, slot, incarnation):
        return (super().retire(slot, incarnation), self.sync())[0]

    def save(self, path):
        super().save(LocalStorage(path))
        self.sync()


def make_shard(capacity=1000, window=None, exponent=0.0, folder=None, incarnation=1, min_incarnation=0, seed=0):
    log = WriteAheadLog(LocalStorage(folder), incarnation) if folder else None
    layout = ShardLayout(SPEC, window or SampleWindow(), capacity, exponent)
    return (SyncingShard if log else ReplayShard)(layout, np.random.default_rng(seed), log, min_incarnation)


def connection_to(shards):
    """Every call is answered at once."""

    def call(index, method, *arguments):
        (reply := Future()).set_result(getattr(shards[index], method)(*arguments))
        return reply

    return lambda index, _: ShardHandle(partial(call, index))


def observe(ids):
    return {"obs/id": ids.copy(), "obs/image": (ids % 251).astype(np.uint8)[:, None, None].repeat(2, 1).repeat(2, 2)}


class Streams:
    """An actor whose every observation has an id of its own. A step's action is the id of what it led to.

    `episodes` is the naive record: for each, the ids of its observations and whether it ended in a terminal.
    """

    def __init__(self, envs=1, shards=1, window=None, stretch=8, slot=0, incarnation=1, router=None):
        self.slot, self.incarnation, self.envs = slot, incarnation, envs
        self.router = router or ShardRouter(shards, slot, window or SampleWindow(), stretch)
        self.writer = RowWriter(envs)
        self.sequence, self.next_id = 0, 1 + 10**6 * (slot + 100 * incarnation)
        self.episodes, self.open = [], [None] * envs
        nowhere, ids = np.zeros(envs, bool), self._ids()
        self._route(StepResult(nowhere, ids * 0.0, nowhere, nowhere, observe(ids), ~nowhere, observe(ids)), ids)

    def step(self, endings=None):
        """endings: for each env None, "terminal" or "limit"."""
        endings = np.array(endings or [None] * self.envs)
        terminated, truncated = endings == "terminal", endings == "limit"
        reached, ended = self._ids(), terminated | truncated
        for env in range(self.envs):
            self.open[env]["ids"].append(int(reached[env]))
            self.open[env]["terminal"] = bool(terminated[env])
        obs = observe(np.where(ended, self._ids(), reached))
        stepped = np.ones(self.envs, bool)
        self._route(
            StepResult(stepped, reward_for(reached), terminated, truncated, observe(reached), ended, obs), reached
        )

    def chunks(self):
        """Each with the index of its shard."""
        found = []
        for shard, rows in self.router.drain():
            found.append((shard, Chunk(self.slot, self.incarnation, self.sequence, rows).encode()))
            self.sequence += 1
        return found

    def send(self, *shards):
        for index, chunk in self.chunks():
            assert shards[index].insert(chunk) is None

    def run(self, steps, *shards, chunk_steps=5, episode_steps=7):
        for step in range(1, steps + 1):
            self.step(["terminal" if step % episode_steps == 0 else None] * self.envs)
            if step % chunk_steps == 0 or step == steps:
                self.send(*shards)

    def _ids(self):
        self.next_id += self.envs
        return np.arange(self.next_id - self.envs, self.next_id)

    def _route(self, result, actions):
        for env in np.flatnonzero(result.is_first):
            self.open[env] = {"ids": [int(result.obs["obs/id"][env])], "terminal": False}
            self.episodes.append(self.open[env])
        self.router.add(self.writer.rows(result, actions, 0), completes_step=True)


def reward_for(ids):
    return ids % 7 - 3.0


def naive_samples(episodes, window):
    """What a sample of each step must be, by its action: the slow and obvious way."""
    found = {}
    for episode in episodes:
        ids = episode["ids"]
        padded = [0] * (window.stack - 1) + ids + [0] * window.sequence
        for t in range(len(ids) - 1):
            ahead = ids[t + 1 : t + 1 + window.n_step]
            terminal = episode["terminal"] and ahead[-1] == ids[-1]
            sample = found[ids[t + 1]] = {
                "obs/id": padded[t : t + window.stack],
                "next_obs/id": padded[t + len(ahead) : t + len(ahead) + window.stack],
                "reward": sum(window.discount**k * reward_for(reached) for k, reached in enumerate(ahead)),
                "discount": 0 if terminal else window.discount ** len(ahead),
            }
            if window.sequence:
                actions = padded[t + window.stack : t + window.stack + window.sequence]
                sample["sequence_obs/id"] = padded[t : t + window.stack + window.sequence]
                sample["sequence_action"] = actions
                sample["sequence_reward"] = [reward_for(action) if action else 0 for action in actions]
                sample["sequence_mask"] = [action > 0 for action in actions]
    return found


def assert_like_naive(samples, expected):
    for row, action in enumerate(samples["action"]):
        for name, value in expected[action].items():
            assert np.allclose(samples[name][row].ravel(), value, rtol=0, atol=1e-5), (name, samples[name][row], value)
    for name in "obs", "next_obs":
        assert (samples[f"{name}/image"] == (samples[f"{name}/id"] % 251)[..., None, None]).all()
