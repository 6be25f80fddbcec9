import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from learning import spec_of
from onnx_checks import CASES, check_export, trained
from pictures import painting_settings, plain_colours, squares
from processes import SOAK
from users_envs import EVERYTHING, PARTS, PER_KEY

import volery
from volery.cli.main import main
from volery.learner.algorithms import ALGORITHMS
from volery.learner.networks.exportable import ImagePreprocessor

OBSERVED = {
    "sac": ["arm", "clock"],
    "ddpg": ["ticks"],
    "td3": ["eyes/left"],
    "drqv2": ["eyes/right"],
    "dqn": ["gears"],
    "spr": ["eyes/depth", "flags"],
    "soft_q:SoftQ": ["flags"],
    "ppo": PARTS,
    "appo": ["clock"],
    "reinforce": ["clock"],
}
"""An export takes a second or more for each part. benchmarks/exports.py gives every algorithm all of them."""
WITH_ANOTHER_S_POLICY = "gail", "airl", "sqil", "bc", "iql", "td3bc"


def test_every_algorithm_is_covered_here():
    assert {*CASES, *WITH_ANOTHER_S_POLICY, "paint"} >= ALGORITHMS.keys()


@pytest.mark.slow
def test_a_painter_exports(tmp_path):
    settings = painting_settings(plain_colours(tmp_path / "pictures", 2))
    settings["algo"] |= {"renderer_updates": 1}
    volery.train("paint", steps=72, run_dir=tmp_path / "run", runtime="inline", **settings)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.onnx")]) == 0
    obs = {"canvas": squares(3, (8, 8)), "target": squares(3, (8, 8), seed=1), "step": np.arange(3)}
    np.testing.assert_allclose(*(volery.load_policy(tmp_path / x).act(obs) for x in ("run", "policy.onnx")), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", WITH_ANOTHER_S_POLICY if SOAK else ["gail", "iql"])
def test_what_imitation_learns_exports(algorithm, tmp_path):
    trained(tmp_path / "expert", "td3", "toy_envs:Target")
    assert main(["record", str(tmp_path / "expert"), "--out", str(tmp_path / "demos")]) == 0
    trained(tmp_path / "run", algorithm, "toy_envs:Target", demos=tmp_path / "demos")
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.onnx")]) == 0
    actions = (volery.load_policy(tmp_path / name).act([0.3, 0, 0]) for name in ("run", "policy.onnx"))
    np.testing.assert_allclose(*actions, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CASES)
def test_every_algorithm_trains_and_evaluates_on_all_ordinary_spaces_at_once(algorithm, tmp_path):
    actions, algo = CASES[algorithm]
    pixels = {"per_key": PER_KEY, "action_repeat": 1}
    assert trained(tmp_path, algorithm, algo=algo, env_kwargs={"actions": actions}, pixels=pixels).updates > 0
    assert main(["eval", str(tmp_path), "--episodes", "1"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CASES)
def test_every_algorithm_and_every_ordinary_space_exports(algorithm, tmp_path):
    check_export(algorithm, OBSERVED[algorithm], tmp_path)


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
        ImagePreprocessor(leaf, leaf.picture)(torch.from_numpy(raw)), leaf.stored(raw), 0, tolerance, strict=True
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
    monkeypatch.setattr(ImagePreprocessor, "forward", lambda self, raw: 255 - raw.movedim(-1, 1))
    assert main(["export", str(tmp_path / "other"), "--out", str(tmp_path / "wrong.onnx")]) == 1
    assert "the export is wrong" in capsys.readouterr().err
    assert not (tmp_path / "wrong.onnx").exists()
