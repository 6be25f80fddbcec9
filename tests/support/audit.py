"""Checking samples from the counting environment against what it is known to do."""

import math
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from toy_envs import ends_in_terminal, episode_length, reward_of

from volery.common.files import LocalStorage
from volery.common.locations import on_disk
from volery.common.roles import seeded_rng
from volery.config.checks import build_experiment
from volery.config.stored import stored_config
from volery.replay_server.gather import gather
from volery.replay_server.log import WriteAheadLog
from volery.replay_server.shard import ReplayShard
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest

_layouts = {}


def all_samples(shards):
    parts = [gather(shard.ring, shard.ring.ready_serials() % shard.ring.size) for shard in shards]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _copy(log, scratch):
    with on_disk(log.path) as found:
        return shutil.copytree(found, Path(tempfile.mkdtemp(dir=scratch), "log"))


def stored_shards(path, scratch):
    """The shards of a run that has ended, loaded from a copy of its logs."""
    folder = RunFolder.at(path)
    manifest = Manifest.read(folder)
    if (key := (folder.config.read_bytes(), manifest.shards)) not in _layouts:  # which takes making the environment
        _layouts[key] = build_experiment(stored_config(folder.config)).layouts(manifest.shards)
    copies = [_copy(folder.shard_log(manifest.replay_generation, index), scratch) for index in range(manifest.shards)]
    last = 10**12
    shards = [
        ReplayShard(layout, seeded_rng(0, ""), WriteAheadLog(LocalStorage(copy), last), last)
        for layout, copy in zip(_layouts[key], copies, strict=True)
    ]
    for shard in shards:
        shard.close()
    return shards


def step_ids(samples):
    """Each sample's stream, and how many steps that stream had taken before it."""
    return [(int(obs[0]), int(obs[3])) for obs in samples["obs"]]


def assert_each_step_once(samples, from_start=True):
    """No step twice and, with `from_start`, none missing before the last of its stream. Gives each stream's count."""
    ids = step_ids(samples)
    assert len(set(ids)) == len(ids), "a step is stored twice"
    counts = Counter(stream for stream, _ in ids)
    if from_start:
        assert set(ids) == {(stream, total) for stream, count in counts.items() for total in range(count)}
    return counts


def assert_exact(samples, n_step=1, discount=0.99, endless=False, may_be_cut=True, has_terminal_obs=True):
    """Every sample is what the env did. A window may be short only where its episode or its stream's data ends.

    That data can go past the last counted step: an actor may die when it has sent a step only as another's context.
    """
    last = {}
    for stream, total in step_ids(samples):
        last[stream] = max(last.get(stream, 0), total + 1)
    for row in range(len(samples["reward"])):
        obs, next_obs = samples["obs"][row], samples["next_obs"][row]
        stream, episode, position, total = map(int, obs[:4])
        length = 10**9 if endless else episode_length(stream, episode)
        if not has_terminal_obs and samples["discount"][row] == 0:  # nothing bootstraps from it
            assert (position + 1, ends_in_terminal(stream, episode)) == (length, True)
            assert samples["reward"][row] == reward_of(stream, episode, position)
            continue
        taken = int(next_obs[2]) - position
        assert list(next_obs[:4]) == [stream, episode, position + taken, total + taken], "the window left its episode"
        assert 1 <= taken <= min(n_step, length - position)
        assert taken == min(n_step, length - position) or (may_be_cut and total + taken >= last[stream])
        rewards = [discount**k * reward_of(stream, episode, position + k) for k in range(taken)]
        terminal = position + taken == length and ends_in_terminal(stream, episode)
        assert math.isclose(samples["reward"][row], sum(rewards), abs_tol=1e-5)
        assert math.isclose(samples["discount"][row], 0 if terminal else discount**taken, abs_tol=1e-6)
        if taken == 1:
            assert list(samples["action"][row]) == list(next_obs[4:]), "the stored action is not the one taken"
