"""Images, from an environment's layout to the frame that is stored."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from learning import image_space, spec_of
from PIL import Image
from processes import command_environment, require_gl
from toy_envs import reward_of

from volery.actors.config import PixelsConfig
from volery.actors.env_factory import EnvFactory
from volery.actors.envs import make_envs
from volery.common import machine
from volery.common.errors import UserError
from volery.config.resolve import resolve

PICTURE = np.random.default_rng(0).integers(256, size=(3, 10, 14), dtype=np.uint8)


@pytest.mark.parametrize(
    ("raw", "space", "stored", "stack"),
    [
        (PICTURE, None, PICTURE, 3),
        (PICTURE.transpose(1, 2, 0), None, PICTURE, 3),
        (PICTURE[0], None, PICTURE[:1], 4),
        (PICTURE[0, :, :, None], None, PICTURE[:1], 4),
        (PICTURE[:2], None, PICTURE[:2], 1),
        (np.stack([PICTURE, 255 - PICTURE]).transpose(0, 2, 3, 1), None, np.concatenate([PICTURE, 255 - PICTURE]), 1),
        (PICTURE / 255, spaces.Box(0, 1, PICTURE.shape), PICTURE, 3),
        (PICTURE / 127.5 - 1, spaces.Box(-1, 1, PICTURE.shape), PICTURE, 3),
        (PICTURE.astype(np.float32), spaces.Box(0, 255, PICTURE.shape), PICTURE, 3),
        (PICTURE // 128, spaces.Box(0, 1, PICTURE.shape, np.uint8), PICTURE // 128 * 255, 3),
    ],
)
def test_every_layout_is_stored_as_planes_of_bytes(raw, space, stored, stack):
    spec = spec_of(space or image_space(*raw.shape))
    assert spec.stack == stack
    np.testing.assert_array_equal(spec.leaves(raw)["obs"], stored, strict=True)
    np.testing.assert_array_equal(spec.leaves([raw, raw])["obs"], np.stack([stored, stored]), strict=True)
    assert not np.shares_memory(spec.leaves(raw)["obs"], raw)


@pytest.mark.parametrize(
    "space", [image_space(128), image_space(7, 7, 3), spaces.Box(0, 1, (20, 20)), spaces.Box(0, 2, (8, 8), np.uint8)]
)
def test_other_boxes_are_not_images(space):
    assert (spec_of(space).images, spec_of(space).stack) == ({}, 1)


def test_resizing_and_greying():
    raw = np.zeros((200, 300, 3), np.uint8)
    raw[:100, :150], raw[100:, 150:] = (255, 0, 0), (0, 200, 100)
    assert spec_of(image_space(*raw.shape)).observation["obs"].shape == (3, 84, 84)
    (frame,) = spec_of(image_space(*raw.shape), size=10, grey=True).leaves(raw)["obs"]
    assert frame[[1, 1, 8, 8], [1, 8, 1, 8]].tolist() == [76, 0, 0, 129]


@pytest.mark.parametrize("raw", [np.zeros((10, 14, 3), np.uint8), np.full((3, 10, 14), np.nan)])
def test_a_wrong_image_is_not_converted(raw):
    with pytest.raises(ValueError, match=r"shape|NaN"):
        spec_of(image_space(3, 10, 14), size=8).leaves(raw)


def test_a_repeated_action_is_one_step_with_the_summed_reward():
    source = EnvFactory("toy_envs:Counting-v0", {"endless": True}, PixelsConfig(action_repeat=3))
    envs = make_envs(source, source.probe().spec, 1)
    envs.reset([4])
    result = envs.step(np.float32([[350, 0]]))
    assert result.final_obs["obs"][0].tolist() == [5, 0, 3, 3, 350, 0]
    assert result.reward[0] == sum(reward_of(5, 0, step) for step in range(3))
    assert EnvFactory("Pendulum-v1", pixels=PixelsConfig(action_repeat=3)).probe().time_limit == 67


def test_a_state_environment_can_be_rendered():
    source = EnvFactory("Pendulum-v1", pixels=PixelsConfig(render=True, size=32))
    result = make_envs(source, source.probe().spec, 2).reset([0, 1])
    assert result.obs["obs"].shape == (2, 3, 32, 32)
    assert np.abs(np.diff(result.obs["obs"].astype(int), axis=0)).max() > 100, "the two pendulums point elsewhere"


@pytest.mark.slow
def test_mujoco_renders_without_a_screen(tmp_path):
    require_gl()
    flags = "--pixels.render --pixels.size 32 --runtime inline --steps 30 --algo.warmup-steps 26 --algo.batch-size 4"
    flags += " --algo.width 16"
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    result = subprocess.run(
        [sys.executable, "-m", "volery", *f"train drqv2 --env Reacher-v5 {flags} --eval.every 0 --run-dir run".split()],
        cwd=tmp_path,
        env={name: value for name, value in command_environment().items() if name not in hidden},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    first_frame = np.array(Image.open(tmp_path / "run" / "augmentation.png"))[:32, 64:96]
    assert len(np.unique(first_frame.reshape(-1, 3), axis=0)) > 20


def test_a_missing_gl_library_is_named(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(machine, "has_screen", lambda: False)
    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    with pytest.raises(UserError, match="apt install libosmesa6"):
        EnvFactory("Hopper-v5", pixels=PixelsConfig(render=True)).probe()


@pytest.mark.parametrize("free_bytes", [64 * 10**9, 2 * 10**9])
def test_memory_is_needed_for_the_run_s_frames_and_never_sets_the_capacity(free_bytes, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: free_bytes)
    experiment = resolve({"algorithm": "spr", "env": "ALE/Pong-v5"})
    assert experiment.config.replay.capacity == 1_000_000
    assert 84 * 84 < experiment.replay_bytes / experiment.config.steps < 1.1 * 84 * 84
