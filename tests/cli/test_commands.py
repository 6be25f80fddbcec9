import json
import os
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest
from inline import train_counting
from processes import free_port
from toy_envs import Nested

import volery
from volery.cli.main import main

PENDULUM = "train sac --env Pendulum-v1"
PER_KEY = '{"camera":{"size":16}}'
GREY = "train dqn --env pixel_envs:Constant"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", "no command trian. Did you mean train?"),
        ("train", "no algorithm was given"),
        ("train sca --env Pendulum-v1", "no algorithm sca. Did you mean sac?"),
        ("train sac", "--env"),
        ("train sac --env", "env is True"),
        ("train sac --env Pendulm-v1", "Did you mean Pendulum-v1?"),
        ("train sac --env Pendulum-v7", "Did you mean Pendulum-v1?"),
        ("train sac --env toy_envs:Targt", "Did you mean Target?"),
        ("train sac --env no_such_module:Env-v0", "needs the module no_such_module"),
        ("train sac --env envs/arm.py:Arm", "write envs.arm:NAME"),
        ("train sac --env toy_envs:LOW", "no environment"),
        ("train sac --env CartPole-v1", "sac needs continuous actions, but CartPole-v1 has Discrete(2)"),
        ("train td3 --env toy_envs:Unbounded", "td3 needs bounded actions, but toy_envs:Unbounded has Box(-inf, inf"),
        ("train sac --env toy_envs:Wordy", "obs/note is a Text space"),
        (f"{PENDULUM} --env-kwargs {{g:1}}", "must be JSON"),
        (f'{PENDULUM} --env-kwargs {{"gravity":1}}', "unexpected keyword argument 'gravity'"),
        (f"{PENDULUM} --algo.batchsize 4", "Did you mean algo.batch_size?"),
        ("train ppo --env Pendulum-v1 --algo.gamma 0.9", "Did you mean algo.discount?"),
        (f"{PENDULUM} --algo.lr 0.1", "Did you mean algo.policy_learning_rate or algo.critic_learning_rate?"),
        (f"{PENDULUM} --algo.clip-range 0.1", "See volery train sac --help-all."),
        (f"{PENDULUM} --replay.prioritized", "Did you mean algo.prioritized?"),
        (f"{PENDULUM} --algo.noise-std 4", "sac has no setting algo.noise_std"),
        (f"{PENDULUM} --rundir x", "Did you mean --run-dir?"),
        (f"{PENDULUM} --preset mujoko", "Did you mean mujoco?"),
        (f"{PENDULUM} --config missing.toml", "missing.toml cannot be read"),
        (f"{PENDULUM} --steps -5", "steps is '-5', but must be greater than or equal to 1"),
        (f"{PENDULUM} --steps 1e999999999", "whole number"),
        (f"{PENDULUM} --steps 1.5", "whole number"),
        (f"{PENDULUM} --algo.discount 1.5", "algo.discount is '1.5', but must be less than or equal to 1"),
        (f"{PENDULUM} --algo.tau nan", "finite"),
        (f"{PENDULUM} --algo.tau", "must be a number"),
        (f"{PENDULUM} --learner.precision fp16", "'auto', 'fp32' or 'bf16'"),
        (f"{PENDULUM} --learner.device gpu", "must be auto, cpu, cuda or cuda:N"),
        (f"{PENDULUM} --learner.device cuda:99", "GPUs"),
        (f"{PENDULUM} --replay.capacity 500", "algo.warmup_steps is 1,000, but replay.capacity holds only 500"),
        (f"{PENDULUM} --replay.capacity 1e12 --steps 1e12", "GB of memory"),
        (f"{PENDULUM} --redis localhost", "Redis URL"),
        (f"{PENDULUM} --learner.gpus 1.5", "a whole number"),
        (f"{PENDULUM} --learner.gpus", "must be a number"),
        (f"{PENDULUM} --learner.device cuda --learner.gpus 0", "learner.gpus cannot be 0"),
        (f"{PENDULUM} --actors.resources GPU", "must be JSON"),
        (f"{PENDULUM} --address 127.0.0.1:1", "no Ray head answers at 127.0.0.1:1"),
        (f"{PENDULUM} --address http://127.0.0.1:1", "use `volery submit`"),
        ("submit --address 127.0.0.1:1 -- sac", "not the URL of a Ray dashboard"),
        ("metrics nowhere", "nowhere is not a folder"),
        (f"{PENDULUM} --run-dir /dev/null/run", "cannot be written"),
        ("train dqn --env Pendulum-v1", "dqn needs discrete actions"),
        ("train spr --env CartPole-v1", "Add --pixels.render"),
        ("train spr --env ALE/Asault-v5", "Did you mean ALE/Assault-v5?"),
        ("train spr --env ALE/Pong-v5 --algo.transition gru", "a gru transition needs a flat latent"),
        ("train spr --env ALE/Pong-v5 --preset rainbow", "the preset rainbow is for dqn"),
        ("train dqn --env CartPole-v1 --preset atari100k", "is not an ALE game"),
        ("train sac --env toy_envs:Target --pixels.render", "render_mode"),
        (f"{PENDULUM} --pixels.size 32", "there is no image"),
        (f"{PENDULUM} --algo.augment shift", "hold no image"),
        (f"{PENDULUM} --algo.encoder nature", "hold no image"),
        (f"{GREY} --algo.encoder nature", "at least 36x36"),
        (f"{GREY} --algo.augment shfit", "Did you mean shift?"),
        (f"{GREY} --algo.augment RandomMixUpV2", "cannot use RandomMixUpV2"),
        (f"{GREY} --algo.augment RandomGrayscale", "needs colour images"),
        (f"{GREY} --algo.augment RandomAffine", "degrees"),
        (f"{GREY} --algo.augment [1]", "must list names"),
        (f'{GREY} --algo.augment {{"name":"shift","pads":2}}', "cannot take that pads"),
        (f'{GREY} --algo.augment {{"name":"crop","p":0.5}}', "its p must be 1"),
        (f'{GREY} --algo.augment {{"name":"blur","p":5}}', "from 0 to 1"),
        (f'{GREY} --algo.augment {{"name":"affine","same_on_batch":true}}', "a draw of its own"),
        (f'{GREY} --algo.augment {{"name":"crop","size":24,"pad_if_needed":true}}', "larger than the image"),
        (f'{GREY} --algo.augment {{"name":"normalise","std":0}}', "not finite"),
        (f'{GREY} --algo.augment {{"name":"spr","p":0.5}}', "is a recipe"),
        (f'{GREY} --env-kwargs {{"shape":[16,16,4]}} --pixels.grey', "Drop the alpha channel"),
        ("train dqn --env ale_py:MsPacmanNoFrameskip-v4", "Use ALE/MsPacman-v5"),
        ('train dqn --env ALE/Pong-v5 --env-kwargs {"frameskip":1}', "cannot set frameskip"),
        ("train spr --env ALE/Pong-v5 --algo.encoder drq --algo.projection none", "a latent of 39,200 values"),
        (f"{GREY} --algo.value-min 20", "must be below algo.value_max"),
        ("train toy_envs:Target --env Pendulum-v1", "must be a subclass of volery.Algorithm"),
        ("train volery:Algorithm --env Pendulum-v1", "lacks __init__ and make_policy and plan"),
        ("train soft_q:Softq --env CartPole-v1", "Did you mean SoftQ?"),
        ("train soft_q:SoftQ --env Pendulum-v1", "soft_q:SoftQ needs discrete actions"),
        (f"{PENDULUM} --algo.network torch.nn:Identity", "must return a tensor of [batch, features]"),
        (f"{PENDULUM} --algo.network keypoints:Keypoints --algo.ponts 3", "Did you mean algo.points?"),
        (f"{PENDULUM} --wrappers TimeLimit", "is not an import path"),
        (f"{PENDULUM} --wrappers gymnasium.wrappers:TimeLimit", "'max_episode_steps'"),
        (f'{GREY} --pixels.per-key {{"obs":{{"sise":9}}}}', "at obs.sise: no such setting"),
        (f"{PENDULUM} --init-from nowhere", "nowhere is not a run folder"),
        ("check", "no environment was given"),
        ("report .", "holds no run folder"),
        ("resume", "name the run folder"),
        ("resume nowhere", "nowhere is not a run folder"),
        ("status .", "has no manifest.json"),
        ("eval", "required: DIR"),
        ("scale . many", "invalid count value"),
    ],
)
def test_bad_input_gets_one_message_before_anything_starts(command, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("error: "), printed.err[:7]) == ("", 1, "error: ")
    assert words in printed.err
    assert list(tmp_path.iterdir()) == []


def test_spr_s_variants_are_only_in_the_long_help(capsys):
    for flag in "--help", "--help-all":
        assert main(["train", "spr", flag]) == 0
        printed = capsys.readouterr().out
        assert "--algo.jumps VALUE  (default: 5)" in printed
        assert "--algo.batch-size VALUE  (default: 32)" in printed
        assert ("--algo.target-encoder" in printed) == (flag == "--help-all")


@pytest.mark.slow
def test_a_taken_folder_or_port_is_refused_and_left_alone(tmp_path, capsys):
    train_counting(tmp_path / "run", 30)
    (tmp_path / "config.toml").write_text("steps = 5")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in [
            (["--run-dir", tmp_path / "run"], f"volery resume {tmp_path / 'run'}"),
            (["--run-dir", tmp_path], "has a config.toml that the run would overwrite"),
            (["--run-dir", tmp_path / "new", "--metrics-port", taken.getsockname()[1]], "--metrics-port"),
        ]:
            assert main([*PENDULUM.split(), *map(str, flags)]) == 2
            assert words in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_train_status_and_eval(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--steps=4e2 --runtime INLINE --algo.warmup_steps 3_90 --algo.layer-norm --eval.episodes 1"
    assert main(f"train SAC --env Pendulum-v1 {flags}".split()) == 0
    printed = capsys.readouterr().out
    assert "presets  pendulum" in printed
    assert "1 x 1,000,000 steps, 1 MB at most" in printed
    *_, folder = printed.split()

    assert main(["status", folder, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert [status[key] for key in ("state", "env_steps", "updates", "replay_steps")] == ["finished", 400, 10, 400]
    assert {role["role"] for role in status["roles"]} == {"supervisor", "learner", "shard", "actor", "evaluator"}
    assert all({"role", "index", "host", "pid", "restarts"} <= role.keys() for role in status["roles"])
    assert main(["status", folder]) == 0
    assert "400/400" in capsys.readouterr().out

    results = []
    for seed in "5", "6":
        assert main(["eval", folder, "--episodes", "2", "--seed", seed, "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0]["lengths"] == [200, 200]
    assert results[0]["mean_return"] == pytest.approx(np.mean(results[0]["returns"]))
    assert results[0]["returns"][0] != results[0]["returns"][1] == results[1]["returns"][0]
    assert (main(["stop", folder]), main(["scale", folder, "3"])) == (0, 2)


def test_a_loaded_policy_takes_raw_observations_alone_or_in_a_batch(tmp_path):
    train_counting(tmp_path, 60, "sac", "toy_envs:Nested")
    policy, observation = volery.load_policy(tmp_path), Nested.observation_space.sample()
    action = policy.act(observation)
    assert Nested.action_space.contains(action)
    batch = {key: [value] * 3 for key, value in observation.items()} | {
        "arm": [[part] * 3 for part in observation["arm"]]
    }
    np.testing.assert_allclose(policy.act(batch), [action] * 3, atol=1e-6)
    with pytest.raises(ValueError, match=r"obs/flags has the shape \(3,\)"):
        policy.act(observation | {"flags": [0, 0, 0]})
    with pytest.raises(volery.UserError, match="has no best policy"):
        volery.load_policy(tmp_path, "best")


def test_config_lists_what_there_is_and_prints_a_file_that_means_the_same(tmp_path, capsys):
    assert main(["config"]) == 0
    assert {"spr", "drqv2", "atari100k", "fast"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert (
        main(f"config DrQ-v2 --env turret:Turret --Steps 1_000 --actors.count 3 --pixels.per-key {PER_KEY}".split())
        == 0
    )
    (tmp_path / "job.toml").write_text(printed := capsys.readouterr().out)
    assert all(line in printed for line in ('algorithm = "drqv2"', "steps = 1000", "[pixels.per_key.camera]"))
    assert main(["config", "--config", str(tmp_path / "job.toml")]) == 0
    assert capsys.readouterr().out == printed


def test_help_lists_an_algorithm_s_settings(capsys):
    assert main(["train", "td3", "--help-all"]) == 0
    assert "--algo.policy-delay VALUE  (default: 2)\n        Critic updates" in capsys.readouterr().out


def test_status_and_the_top_help_import_nothing_heavy(tmp_path):
    train_counting(tmp_path, 30)
    script = (
        "import sys; from volery.cli.main import main; main(['status', sys.argv[1]]);"
        "sys.exit(len({'torch', 'ray', 'numba', 'gymnasium'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "words"), [(None, "no Ray dashboard answers at"), ("token", "is wrong or missing")])
def test_submit_says_why_it_cannot_reach_a_cluster(mode, words, tmp_path):
    command = [sys.executable, "-m", "volery", "submit", "--address", f"http://127.0.0.1:{free_port()}", "--", "sac"]
    env = {"HOME": str(tmp_path), "RAY_ADDRESS": "http://127.0.0.1:1"} | ({"RAY_AUTH_MODE": mode} if mode else {})
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr, "127.0.0.1:1." in done.stderr) == (2, True, False), done.stderr


def test_the_next_command_that_a_run_suggests_works_for_a_folder_named_like_a_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_counting("-dash", 30)
    assert main(shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]) == 0


@pytest.mark.slow
def test_a_reader_that_leaves_causes_no_traceback(forked_python):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        result = subprocess.run([sys.executable, "-m", "volery", "config"], stdout=closed, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")
