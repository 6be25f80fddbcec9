import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from learning import spec_of
from users_envs import EVERYTHING, PER_KEY, Everything

import volery
from volery.cli.main import main
from volery.config.keys import fields
from volery.learner.algorithms import ALGORITHMS, find_algorithm
from volery.learner.networks.raw import Frame

_FLAT = {"latent_size": 16, "transition": "gru", "jumps": 1}
CASES = {
    "sac": ("box", {"normalize_observations": True, "layer_norm": True}),
    "ddpg": ("scalar", {"noise": "ou"}),
    "td3": ("box", {"network": "keypoints:Keypoints", "points": 2}),
    "drqv2": ("box", {"per_key": {"eyes/right": {"augment": "crop,normalise", "encoder": "impala"}}}),
    "dqn": ("several", {}),
    "spr": ("discrete", _FLAT),
    "soft_q:SoftQ": ("binary", {}),
    "ppo": ("several", {"round_steps": 16, "memory_units": 4, "sequence_steps": 2, "epochs": 1}),
    "reinforce": ("box", {"round_steps": 16}),
}
WITH_ANOTHER_S_POLICY = "gail", "airl", "sqil", "bc"


def trained(folder, algorithm, env="users_envs:Everything", algo=None, **settings):
    usual = {"warmup_steps": 30, "batch_size": 4, "updates_per_step": 0.5}
    known = fields(find_algorithm(algorithm).Config)
    algo = {key: value for key, value in usual.items() if f"algo.{key}" in known} | (algo or {})
    algo |= {} if ":" in algorithm else {"width": 16}
    settings = {"eval": {"every": 0}, "replay": {"capacity": 100}} | settings
    return volery.train(algorithm, env, run_dir=folder, steps=36, runtime="inline", algo=algo, **settings)


def test_every_algorithm_is_covered_here():
    assert {*CASES, *WITH_ANOTHER_S_POLICY} >= ALGORITHMS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", WITH_ANOTHER_S_POLICY)
def test_what_imitation_learns_exports(algorithm, tmp_path):
    trained(tmp_path / "expert", "td3", "toy_envs:Target")
    assert main(["record", str(tmp_path / "expert"), "--out", str(tmp_path / "demos")]) == 0
    trained(tmp_path / "run", algorithm, "toy_envs:Target", demos=tmp_path / "demos")
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.onnx")]) == 0
    actions = (volery.load_policy(tmp_path / name).act([0.3, 0, 0]) for name in ("run", "policy.onnx"))
    np.testing.assert_allclose(*actions, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CASES)
def test_every_ordinary_space_trains_evaluates_and_exports(algorithm, tmp_path):
    actions, algo = CASES[algorithm]
    settings = {"env_kwargs": {"actions": actions}, "pixels": {"per_key": PER_KEY, "action_repeat": 1}}
    run, out = tmp_path / "my rün", tmp_path / "out" / "pölicy 1.onnx"
    trained(run, algorithm, algo=algo, **settings)
    assert main(["eval", str(run), "--episodes", "1"]) == 0
    assert main(["export", str(run), "--out", str(out)]) == 0
    assert list(out.parent.iterdir()) == [out]
    assert str(volery.__path__[0]).encode() not in out.read_bytes()

    session, env = onnxruntime.InferenceSession(out.read_bytes()), Everything(actions)
    policies, names = [volery.load_policy(path) for path in (run, out)], [each.name for each in session.get_outputs()]
    ports = json.loads(session.get_modelmeta().custom_metadata_map["volery"])["inputs"]
    for episode in range(2):
        feed = {port["name"]: np.zeros((1, *port["shape"]), port["dtype"]) for port in ports}
        obs, _ = env.reset(seed=episode)
        for policy in policies:
            policy.reset()
        for _ in range(5):
            raw = {f"obs/{key}": obs[key] for key in ("clock", "flags", "gears", "ticks")}
            raw |= {f"obs/arm/{i}": part for i, part in enumerate(obs["arm"])}
            raw |= {f"obs/eyes/{key}": image for key, image in obs["eyes"].items()}
            outputs = dict(
                zip(names, session.run(None, feed | {k: np.asarray(v)[None] for k, v in raw.items()}), strict=True)
            )
            action = outputs.pop("action")[0, ...]
            feed = {name.removeprefix("next_"): value for name, value in outputs.items()}
            span = env.action_space.high - env.action_space.low if action.dtype.kind == "f" else 1
            for policy in policies:
                assert np.all(np.abs(policy.act(obs) - action) <= 1e-5 * span)
            obs, *_ = env.step(action)


@pytest.mark.parametrize(
    ("space", "pixels"),
    [
        (spaces.Box(0, 255, (210, 160, 3), np.uint8), {}),
        (spaces.Box(0, 255, (2, 13, 29, 3), np.uint8), {"size": 17, "grey": True}),
        (spaces.Box(-1, 1, (3, 20, 20), np.float64), {"grey": True}),
        (spaces.Box(0, 1, (40, 33)), {"size": 9}),
        (spaces.Box(300, 9000, (64, 48, 1), np.uint16), {"size": 32}),
    ],
)
def test_an_export_prepares_images_as_actors_do(space, pixels):
    space.seed(0)
    leaf, raw = spec_of(space, **pixels).observation["obs"], np.array([space.sample() for _ in range(8)])
    tolerance = 0 if leaf.dtype == "uint8" else 5e-4
    np.testing.assert_allclose(
        Frame(leaf, leaf.picture)(torch.from_numpy(raw)), leaf.stored(raw), 0, tolerance, strict=True
    )


@pytest.mark.slow
def test_safetensors_with_a_description_and_no_ray(tmp_path, capsys):
    trained(tmp_path / "run", "sac", wrappers="users_envs:Paid")
    (tmp_path / "taken.json").write_text('{"mine": 1}')
    assert main(["record", str(tmp_path / "run"), "--episodes", "1", "--out", str(tmp_path / "demos.safetensors")]) == 0
    refusals = {"taken.safetensors": "something else", "demos.safetensors": "recorded demonstrations"}
    for name, words in (refusals | {"policy.pt": "ends in .onnx or .safetensors"}).items():
        assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / name)]) == 2
        assert words in capsys.readouterr().err
    for _ in range(2):
        assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.safetensors")]) == 0
    description = json.loads((tmp_path / "policy.json").read_text())
    assert description["outside"]["wrappers"] == [{"name": "users_envs:Paid"}]
    assert {"name": "obs/arm/0", "shape": [2, 2], "dtype": "float64"} in description["inputs"]
    obs = EVERYTHING.sample()
    policies = [volery.load_policy(tmp_path / name) for name in ("run", "policy.safetensors")]
    for policy in policies:
        policy.reset()
    np.testing.assert_array_equal(*(policy.act(obs) for policy in policies))
    script = "import sys, volery; volery.load_policy(sys.argv[1]); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "policy.safetensors"], cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_atari_s_own_preprocessing_is_described_and_a_wrong_export_is_refused(tmp_path, monkeypatch, capsys):
    trained(tmp_path / "run", "spr", "ALE/Pong-v5", {"jumps": 1})
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "pong.safetensors")]) == 0
    description = json.loads((tmp_path / "pong.json").read_text())
    assert description["outside"]["ale"].items() >= {"frameskip": 4, "stack_num": 1, "grayscale": True}.items()
    assert [port["shape"] for port in description["inputs"]] == [[1, 84, 84], [3, 1, 84, 84]]

    trained(
        tmp_path / "other", "sac", "pixel_envs:Recall", env_kwargs={"continuous": True}, pixels={"smallest_image": 8}
    )
    monkeypatch.setattr(Frame, "forward", lambda self, raw: 255 - raw.movedim(-1, 1))
    assert main(["export", str(tmp_path / "other"), "--out", str(tmp_path / "wrong.onnx")]) == 1
    assert "the export is wrong" in capsys.readouterr().err
    assert not (tmp_path / "wrong.onnx").exists()
