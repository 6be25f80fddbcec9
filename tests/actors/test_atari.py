"""Atari, against a single plain ALE env and through the whole pipeline."""

import json

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from audit import all_samples, stored_shards

import volery
from volery.actors.envs import make_envs
from volery.actors.episodes import EpisodeTracker
from volery.config.resolve import resolve
from volery.learner.agent import PolicyCall

pytestmark = pytest.mark.slow


def area_weights(source, target):
    edges = np.linspace(0, source, target + 1)
    overlap = np.minimum(edges[1:, None], np.arange(source) + 1) - np.maximum(edges[:-1, None], np.arange(source))
    return overlap.clip(min=0) * target / source


@pytest.mark.parametrize("game", ["Assault", "Breakout"])
def test_frames_rewards_and_lives_agree_with_a_plain_ale_env(game):
    experiment = resolve({"algorithm": "spr", "env": f"ALE/{game}-v5", "atari.max_noops": 0})
    envs = make_envs(experiment.env_factory, experiment.spec, 1, training=True)
    plain = gym.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0, obs_type="grayscale")
    rows, columns, rng = area_weights(210, 84), area_weights(160, 84), np.random.default_rng(0)
    episodes, reported, score, losses = EpisodeTracker(game, 1), [], 0.0, 0
    episodes.add(envs.reset([0]))
    lives, over = plain.reset(seed=0)[1]["lives"], False
    while not over:
        action, frames, reward = rng.integers(plain.action_space.n), [], 0.0
        while len(frames) < 4 and not over:
            frame, gained, over, _, info = plain.step(action)
            frames, reward = [*frames, frame], reward + gained
        result = envs.step(np.array([action]))
        lost, lives = info["lives"] < lives and not over, info["lives"]
        assert (result.reward[0], result.terminated[0], result.is_first[0]) == (reward, over or lost, lost)
        if not over:  # the last step is cut short, and which frames it pools is ALE's choice
            expected = rows @ np.maximum(*frames[-2:]) @ columns.T
            assert np.abs(result.final_obs["obs"][0, 0] - expected).max() <= 1
        reported, score, losses = reported + episodes.add(result), score + reward, losses + lost
    assert losses >= 3
    assert [episode.total_reward for _, episode in reported] == [score], "a game is reported whole, and raw"
    assert score > 0


class Recorder:
    """What each ALE env really did, cut into episodes at lost lives. Every `crash_after` steps an env raises."""

    def __init__(self, monkeypatch, crash_after):
        self.episodes = []
        step, reset = AtariVectorEnv.step, AtariVectorEnv.reset

        def begin(env, frame):
            env.episode = {"frames": [frame], "actions": [], "rewards": [], "terminal": False}
            self.episodes.append(env.episode)

        def recording_reset(env, **options):
            obs, info = reset(env, **options)
            env.lives, env.over, env.steps = info["lives"][0], False, 0
            begin(env, obs[0].copy())
            return obs, info

        def recording_step(env, actions):
            env.steps += 1
            if env.steps > crash_after:
                raise ConnectionError("the emulator went away")
            obs, reward, terminated, _, info = result = step(env, actions)
            lost, env.lives = info["lives"][0] < env.lives, info["lives"][0]
            if not env.over:
                for key, value in ("frames", obs[0].copy()), ("actions", actions[0]), ("rewards", reward[0]):
                    env.episode[key].append(value)
                env.episode["terminal"] = lost or terminated[0]
            if env.over or (lost and not terminated[0]):
                begin(env, obs[0].copy())
            env.over = terminated[0]
            return result

        monkeypatch.setattr(AtariVectorEnv, "reset", recording_reset)
        monkeypatch.setattr(AtariVectorEnv, "step", recording_step)

    def windows(self, stack, n_step, length):
        for episode in self.episodes:
            blank, steps = np.zeros_like(episode["frames"][0]), len(episode["actions"])
            frames = np.array([blank] * (stack - 1) + episode["frames"] + [blank] * length)
            actions, rewards = np.pad(episode["actions"], (0, length)), np.sign(episode["rewards"])
            for t in range(steps):
                taken = min(n_step, steps - t)
                yield {
                    "obs": frames[t : t + stack],
                    "next_obs": frames[t + taken : t + taken + stack],
                    "sequence_obs": frames[t : t + stack + length],
                    "sequence_action": actions[t : t + length],
                    "sequence_mask": np.arange(t, t + length) < steps,
                    "reward": np.float32(sum(reward * 0.5**k for k, reward in enumerate(rewards[t : t + taken]))),
                    "discount": np.float32(0 if t + taken == steps and episode["terminal"] else 0.5**taken),
                }


def test_stacks_and_sequences_are_exact_across_wraps_lost_lives_and_restarts(tmp_path, monkeypatch):
    recorder, seen, call = Recorder(monkeypatch, crash_after=450), [], PolicyCall.__call__
    monkeypatch.setattr(
        PolicyCall,
        "__call__",
        lambda self, explore: seen.append(self.frames["obs"].numpy().tobytes()) or call(self, explore),
    )
    algo = {"warmup_steps": 110, "updates_per_step": 0.002, "n_step": 3, "jumps": 4, "discount": 0.5, "width": 8}
    algo |= {"batch_size": 2, "epsilon_start": 1, "epsilon_end": 1}
    layout = {"actors": {"count": 2}, "replay": {"shards": 2, "capacity": 1200}, "pixels": {"size": 24}}
    status = volery.train(
        "spr",
        "ALE/SpaceInvaders-v5",
        steps=2600,
        run_dir=tmp_path / "run",
        runtime="inline",
        algo=algo,
        eval={"every": 0},
        **layout,
    )
    assert sum(role.restarts for role in status.roles) >= 3
    assert sum(episode["terminal"] for episode in recorder.episodes) > 8

    windows = list(recorder.windows(stack=4, n_step=3, length=4))
    assert len(windows) == 2600
    keys = list(windows[0])
    expected = {tuple(window[key].tobytes() for key in keys) for window in windows}
    shards = stored_shards(tmp_path / "run", tmp_path)
    stored = all_samples(shards)
    assert len(stored["reward"]) == 1200
    assert all(tuple(stored[key][row].tobytes() for key in keys) in expected for row in range(1200))
    assert (stored["discount"] == 0).any()
    assert stored["sequence_reward"].max() == 1 < max(shard.ring.columns["reward"].max() for shard in shards)
    stacks = {window[key].tobytes() for window in windows for key in ("obs", "next_obs")}
    assert len(seen) > 2400
    assert sum(stack not in stacks for stack in seen) == 0, "actors stack frames as replay does"


def test_an_evaluation_plays_whole_games_with_raw_scores(tmp_path):
    settings = {"algo": {"warmup_steps": 10, "width": 8}, "pixels": {"size": 16}, "runtime": "inline", "steps": 10}
    volery.train("spr", "ALE/Assault-v5", run_dir=tmp_path, eval={"episodes": 1, "epsilon": 1.0}, **settings)
    last = json.loads([line for line in (tmp_path / "metrics.jsonl").read_text().splitlines() if "eval_" in line][-1])
    assert last["eval_return"] >= 63
    assert last["eval_return"] % 21 == 0, "Assault pays 21 for each hit"
    assert last["eval_length"] > 250
