"""Stable-Baselines3's names, and the entries of its zoo."""

import tomllib

import pytest

from volery import UserError
from volery.cli.main import main
from volery.config.keys import fields, flatten
from volery.config.other_names import _NAMES
from volery.config.zoo import read_zoo_entry
from volery.learner.algorithms import ALGORITHMS, find_algorithm

ZOO = """\ufeff
CartPole-v0: &shared\r
  n_envs: 6
  n_timesteps: !!float 2e5
  policy: 'MlpPolicy'
  learning_rate: lin_1e-3
  policy_kwargs: "dict(net_arch=[400, 300],
                       activation_fn=nn.ELU, optimizer_class=open('ran', 'w'))"
Pendulum-v1:
  <<: *shared
  use_sde: True
  normalize: "{'norm_obs': False, 'norm_reward': True}"
  OWN
"""
SHARED = {"steps": 200_000, "actors.count": 2, "actors.envs": 3, "algo.width": 350, "algo.activation": "elu"}


@pytest.mark.parametrize(
    ("algorithm", "own", "wanted"),
    [
        ("ppo", "n_steps: 16", {"round_steps": 96, "batch_size": 48, "learning_rate": 1e-3, "normalize_returns": True}),
        ("sac", "ent_coef: auto_0.1", {"temperature": 0.1, "learn_temperature": True, "updates_per_step": 1 / 6}),
        ("sac", "ent_coef: 0.2\n  gradient_steps: -1", {"learn_temperature": False, "updates_per_step": 1}),
        ("td3", "noise_type: normal\n  noise_std: 0.2", {"noise_std": 0.2, "normalize_observations": False}),
        ("ddpg", "train_freq: [1, episode]\n  gradient_steps: -1", {"updates_per_step": 1, "warmup_steps": 100}),
        ("dqn", "train_freq: 2\n  gradient_steps: 3", {"target_interval": 2500, "epsilon_steps": 20_000, "n_step": 1}),
    ],
)
def test_an_entry_is_translated_and_none_of_it_is_run(algorithm, own, wanted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    env = "Acrobot-v1" if algorithm == "dqn" else "Pendulum-v1"
    (tmp_path / "zoo.yml").write_text(ZOO.replace("OWN", own).replace("Pendulum-v1", env))
    assert main(["config", algorithm, "--env", env, "--from-zoo", "zoo.yml", "--seed", "4"]) == 0
    printed = capsys.readouterr()
    expected = SHARED | {"seed": 4} | {f"algo.{name}": value for name, value in wanted.items()}
    assert expected.items() <= flatten(tomllib.loads(printed.out), "").items()
    for text in printed:
        assert all(part in text for part in ("use_sde: True", "optimizer_class", "[400, 300] becomes 2 layers of 350"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Acrobot-v1: {}", "has no entry for CartPole-v1"),
        ("CartPole-v1: {n_envs: many}", "n_envs of CartPole-v1 in .* must be a number"),
        ("CartPole-v1: !!python/object/apply:os.getcwd []", "is not a YAML file of the zoo"),
        ("- 1", "must have an entry"),
        ("a: &a [*a]", "nested too deeply"),
        ("k0: &k0 {a: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(60)), "too large"),
    ],
    ids=range(6),
)
def test_wrong_files_are_refused(text, message, tmp_path):
    (file := tmp_path / "zoo.yml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_zoo_entry(file, "ppo", "CartPole-v1")


@pytest.mark.parametrize(
    ("algorithm", "flag", "answer"),
    [
        ("ppo", "--algo.ent-coef", "algo.entropy_weight?"),
        ("sac", "--algo.ent-coef", "algo.temperature?"),
        ("sac", "--buffer-size", "replay.capacity?"),
        ("ppo", "--n-steps", "algo.round_steps? It counts the steps of all envs together."),
        ("dqn", "--algo.n-steps", "algo.n_step?"),
    ],
)
def test_another_library_s_name_is_answered_with_ours(algorithm, flag, answer, capsys):
    assert main(["train", algorithm, "--env", "CartPole-v1", flag, "1"]) == 2
    assert f"Did you mean {answer}" in capsys.readouterr().err


def test_every_answer_is_a_setting():
    known = {key.rpartition(".")[2] for name in ALGORITHMS for key in fields(find_algorithm(name).Config)}
    assert {name for _, meant, _ in _NAMES for name in meant} <= known
