"""The painter through the whole pipeline, and `volery paint`."""

import contextlib
import json
import signal

import imageio_ffmpeg
import numpy as np
import pytest
import safetensors.numpy
import tomli_w
from pictures import painting_settings, plain_colours, save
from PIL import Image

import volery
from volery.cli.main import main
from volery.painting.env import PaintEnv, squared_error

pytestmark = pytest.mark.slow


def test_it_learns_across_a_resume_and_paints_every_format(tmp_path, capsys):
    settings = painting_settings(plain_colours(tmp_path / "pictures"))
    volery.train("paint", steps=400, run_dir=tmp_path / "run", runtime="inline", **settings)
    status = volery.resume(tmp_path / "run", steps=1400)
    assert status.eval_return > 0.75
    assert Image.open(status.run_dir / "evaluation.png").size == (8 * 66 + 2, 3 * 66 + 2)
    events = b"".join(file.read_bytes() for file in (status.run_dir / "tensorboard").iterdir())
    assert (status.run_dir / "evaluation.png").read_bytes() in events

    env, policy = PaintEnv(**settings["env_kwargs"], for_evaluation=True), volery.load_policy(status.run_dir)
    obs, _ = env.reset(seed=0)
    for _ in range(2):
        obs, *_ = env.step(policy.act(obs))
    assert main(["paint", str(status.run_dir), str(env.paths[0]), "--out", str(tmp_path / "a.png")]) == 0
    assert capsys.readouterr().out.endswith("a.png: 8 strokes\n")
    np.testing.assert_allclose(volery.read_picture(tmp_path / "a.png").astype(int), obs["canvas"], atol=1)

    again = settings | {"algo": {"warmup_steps": 64, "batch_size": 4}}
    volery.train("paint", steps=16, run_dir=tmp_path / "again", runtime="inline", init_from=status.run_dir, **again)
    assert "renderer_updates = 0" in (tmp_path / "again" / "config.toml").read_text()

    def paint(name, *flags):
        assert main(["paint", str(status.run_dir), str(source), "--out", str(tmp_path / name), *flags]) == 0
        return tmp_path / name

    quarters = np.random.default_rng(1).integers(0, 256, (2, 2, 3), np.uint8).repeat(20, 0).repeat(31, 1)
    source = save(tmp_path / "quarters.png", quarters)
    whole, tiled = (volery.read_picture(paint(f"{grid}.png", "--grid", grid)) for grid in "14")
    assert squared_error(tiled, quarters) < 0.6 * squared_error(whole, quarters)
    assert paint("a.SVG").read_text().count("<circle") == 800
    assert Image.open(paint("a.gif")).n_frames > 4
    assert imageio_ffmpeg.count_frames_and_secs(paint("a.mp4"))[0] == 8 + 4
    for flags in ["--out", str(source)], ["--out", str(tmp_path / "a.txt")], ["--out", "a.png", "--grid", "0"]:
        assert main(["paint", str(status.run_dir), str(source), *flags]) == 2
    np.testing.assert_array_equal(volery.read_picture(source), quarters)


def test_on_ray_a_killed_learner_goes_on_with_its_renderer(tmp_path, start):
    settings = painting_settings(plain_colours(tmp_path / "pictures"))
    settings["algo"] |= {"reward": "wgan", "renderer_updates": 200, "renderer_width": 8}
    settings |= {"learner": {"capture": False}, "eval": {"every": 0}}
    (config := tmp_path / "paint.toml").write_text(tomli_w.dumps(settings | {"checkpoint": {"every_seconds": 0.3}}))
    run = start(folder := tmp_path / "run", "train", "paint", "--config", config, "--steps", 120, "--run-dir", folder)

    def prepared():
        names = [each["name"] for each in json.loads((folder / "manifest.json").read_text())["checkpoints"]]
        with contextlib.suppress(IndexError, OSError):
            return int(
                safetensors.numpy.load((folder / "checkpoints" / names[-1] / "learner.safetensors").read_bytes())[
                    "prepared"
                ]
            )
        return 0

    run.wait_for(lambda status: "training the renderer" in status.detail and prepared(), "the renderer's checkpoint")
    run.signal_role(signal.SIGKILL, "learner")
    status = run.finish()
    assert (status.state, status.env_steps, status.updates, prepared()) == ("finished", 120, 14, 200)
    assert "gradient_penalty" in (folder / "metrics.jsonl").read_text()
