"""Damaged, missing and irreplaceable files: nothing wrong is used, and nothing is destroyed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from inline import train_briefly

import volery
from volery.cli.main import main
from volery.common import tensor_file
from volery.demos.file import Demos

pytestmark = pytest.mark.slow

OBS = [0.6, 0.8, 0.5]
QUICK = {"runtime": "inline", "eval": {"episodes": 1}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    train_briefly(root / "run", "sac", "Pendulum-v1", 70, eval={"episodes": 1})
    for command, name in ("export", "p.onnx"), ("export", "p.safetensors"), ("record", "demos.safetensors"):
        assert main([command, str(root / "run"), "--out", str(root / name)]) == 0
    sources = {"demos": root / "demos.safetensors", "init_from": root / "run"}
    volery.train("bc", "Pendulum-v1", steps=2, run_dir=root / "bc", **sources, **QUICK)
    return root


@pytest.fixture(autouse=True)
def in_a_copy(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))


def contents(root="."):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def flip(path, at=-1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("name", ["p.safetensors", "p.onnx", "demos.safetensors", "run/policy/best.safetensors"])
def test_one_wrong_bit_anywhere_is_refused(name):
    read = (lambda: Demos.read(Path(name))) if "demos" in name else (lambda: volery.load_policy(name))
    data = Path(name).read_bytes()
    read()
    for at in *range(20, len(data), len(data) // 40), data.index(b"sha256"), data.index(b"format") + 9, -1:
        flip(name, at)
        with pytest.raises(volery.UserError, match="damaged"):
            read()
        flip(name, at)


def test_a_file_that_another_program_has_saved_again_still_opens():
    tensors, metadata = tensor_file.read(Path("p.safetensors"))
    safetensors.numpy.save_file(dict(reversed(tensors.items())), "again.safetensors", metadata)
    np.testing.assert_array_equal(volery.load_policy("again.safetensors").act(OBS), volery.load_policy("run").act(OBS))


def test_a_run_s_damaged_policy_gives_way_to_its_checkpoint_s(caplog):
    action = volery.load_policy("run").act(OBS)
    flip("run/policy/latest.safetensors")
    np.testing.assert_array_equal(volery.load_policy("run").act(OBS), action)
    assert "Using the policy of checkpoint" in caplog.text
    for path in Path("run/checkpoints").glob("*/policy.safetensors"):
        flip(path)
    with pytest.raises(volery.UserError, match=r"latest.safetensors is not a Volery policy, or is damaged"):
        volery.load_policy("run")


@pytest.mark.parametrize("name", ["demos.safetensors", "initial.safetensors"])
def test_a_resume_names_a_damaged_input(name):
    manifest = Path("bc/manifest.json")
    manifest.write_text(manifest.read_text().partition('"checkpoints"')[0] + '"checkpoints": []}')
    flip(f"bc/{name}")
    with pytest.raises(volery.RunFailed, match=f"{name}.*checksum"):
        volery.resume("bc", steps=4)


@pytest.mark.parametrize("also", [(), ("leases",), ("replay", "checkpoints"), ("replay", "checkpoints", "policy")])
@pytest.mark.parametrize("resume_if_present", [False, True])
def test_a_folder_that_lacks_its_manifest_is_never_trained_over(also, resume_if_present):
    shutil.copytree("run", "partial", ignore=shutil.ignore_patterns("manifest.json", *also))
    before = contents()
    with pytest.raises(volery.UserError, match=r"manifest.json is missing"):
        volery.train("dqn", "CartPole-v1", steps=10, run_dir="partial", resume_if_present=resume_if_present, **QUICK)
    assert contents() == before


def test_a_start_that_was_killed_before_its_manifest_begins_again():
    later = "manifest.json", "checkpoints", "policy", "replay", "tensorboard", "metrics.*"
    shutil.copytree("run", "begun", ignore=shutil.ignore_patterns(*later))
    assert volery.train("dqn", "CartPole-v1", steps=10, run_dir="begun", **QUICK).state == "finished"


@pytest.mark.parametrize(
    "command",
    [
        "record bc --out bc/demos.safetensors",
        "record run --out run/demos.safetensors",
        "record run --out demos.safetensors",
        "record run --out bc/replay/new",
        "export run --out bc/policy/best.safetensors",
        "export run --out bc/initial.safetensors",
        "export run --out bc/status.safetensors",
        "export run --out link.safetensors",
        "export run --out demos.safetensors",
        "export run --out demos.onnx",
        "eval run --video bc/checkpoints/film.gif",
        "report run --out bc/logs/report.html",
    ],
)
def test_an_output_replaces_no_file_of_a_run_and_no_demonstrations(command):
    Path("link.safetensors").symlink_to("bc/policy/latest.safetensors")
    shutil.copy("demos.safetensors", "demos.onnx")
    before = contents()
    assert main(command.split()) == 2
    assert contents() == before


def test_an_export_replaces_an_earlier_one_and_may_lie_in_its_run():
    flip("p.safetensors")
    for out in "p.safetensors", "run/policy.safetensors", "run/policy.safetensors":
        assert main(["export", "run", "--out", out]) == 0
        np.testing.assert_array_equal(volery.load_policy(out).act(OBS), volery.load_policy("run").act(OBS))


def test_a_folder_name_that_is_not_utf_8_is_refused():
    with pytest.raises(volery.UserError, match="is not UTF-8"):
        volery.train("dqn", "CartPole-v1", steps=10, run_dir=os.fsdecode(b"caf\xe9"), **QUICK)


def test_the_same_content_gives_the_same_bytes():
    tensors, metadata = tensor_file.read(Path("p.safetensors"))
    assert len({tensor_file.encode(tensors, metadata) for _ in range(20)}) == 1
