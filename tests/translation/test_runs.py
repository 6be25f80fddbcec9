"""Training a translator, applying it, and passing an environment's frames through it."""

import filecmp
import json
import shutil
import signal

import numpy as np
import pytest
from audit import all_samples, stored_shards
from catch import Catch
from pictures import folder_of, squares
from processes import SOAK

import volery
from volery.actors.envs import as_envs
from volery.actors.translated import TranslatedEnvs
from volery.cli.main import main
from volery.config.resolve import resolve
from volery.demos.file import Demos
from volery.learner.trainer import Trainer
from volery.translation.config import new_config
from volery.translation.dataset import Dataset

TINY = {"channels": 4, "batch_size": 2}
RED = {"colour": (220, 30, 30), "background": 90}


def sides(folder, paired=False):
    return folder_of(folder / "sim", squares(40)), folder_of(folder / "real", squares(40, seed=int(not paired), **RED))


@pytest.fixture
def translator(tmp_path):
    algo = TINY | {"generator": "resnet", "blocks": 1}
    return volery.translate(*sides(tmp_path), run_dir=tmp_path / "translator", steps=2, algo=algo).run_dir


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "paired"] + ["resnet"] * SOAK)
def test_it_learns_the_other_look_and_keeps_the_square_where_it_is(kind, tmp_path):
    paired, resnet = kind == "paired", {"generator": "resnet", "blocks": 1, "batch_size": 2}
    algo = {"channels": 8, "learning_rate": 2e-3} | (resnet if kind == "resnet" else {})
    status = volery.translate(*sides(tmp_path, paired), run_dir=tmp_path / "run", paired=paired, steps=200, algo=algo)
    assert (status.state, status.updates, len(list((status.run_dir / "samples").iterdir()))) == ("finished", 200, 20)
    sim, real = squares(seed=5), squares(seed=5, **RED)
    directions = [(False, sim, real)] if paired else [(False, sim, real), (True, real, sim)]
    for reverse, given, wanted in directions:
        error = np.abs(volery.load_translator(status.run_dir, reverse=reverse)(given) - wanted.astype(int)).mean()
        assert error < 0.7 * np.abs(np.median(wanted, axis=0) - wanted).mean()
    if paired:
        with pytest.raises(volery.UserError, match="cannot be reversed"):
            volery.load_translator(status.run_dir, reverse=True)


def test_a_thing_that_mostly_rests_is_not_background():
    frames = squares(20, (32, 32), background=90)
    frames[:14] = frames[0]
    assert (Dataset(*[np.moveaxis(frames, -1, 1)] * 2).backgrounds() == 90).all()


def test_the_default_generator_is_local_only_with_a_fixed_background():
    fixed, moving = np.moveaxis(squares(), -1, 1), np.random.default_rng(0).integers(256, size=(12, 3, 16, 16))
    for source, target, generator in (moving, fixed, "local"), (fixed, moving, "local"), (moving, moving, "resnet"):
        config = new_config({"source": "a", "target": "b"}, 16, Dataset(source, target).fixed_backgrounds() > 0)
        assert (config.algo.generator, config.algo.identity_weight) == (generator, 5 * (generator == "resnet"))


@pytest.mark.slow
def test_a_failed_run_resumes_to_the_bits_of_an_unbroken_one_without_its_sources(tmp_path, monkeypatch):
    settings = {"steps": 8, "algo": TINY | {"pool_size": 3}, "checkpoint": {"every_seconds": 1e-9}}
    volery.translate(*sides(tmp_path), run_dir=tmp_path / "unbroken", **settings)

    def update(trainer, *arguments, real=Trainer.update):
        if trainer.updates == 5:
            raise FloatingPointError("not finite")
        real(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(volery.RunFailed):  # noqa: PT012
        patch.setattr(Trainer, "update", update)
        volery.translate(*sides(tmp_path), run_dir=tmp_path / "broken", **settings)
    shutil.rmtree(tmp_path / "sim")
    with pytest.raises(volery.UserError, match="seed cannot change"):
        volery.resume(tmp_path / "broken", seed=1)
    assert volery.resume(tmp_path / "broken").state == "finished"
    assert filecmp.cmp(*(tmp_path / name / "translator.safetensors" for name in ("broken", "unbroken")), shallow=False)


@pytest.mark.slow
def test_it_is_watched_killed_resumed_and_stopped_like_any_run(tmp_path, start, capsys):
    (source, target), folder = sides(tmp_path), tmp_path / "run"
    flags = "--algo.channels", 2, "--checkpoint.every-seconds", 0.2, "--steps", 10**6
    run = start(folder, "translate", "--source", source, "--target", target, "--run-dir", folder, *flags)
    run.wait_for(lambda status: status.updates and (folder / "translator.safetensors").exists(), "a checkpoint")
    assert run.scrape()["volery_cycle_loss",] > 0
    assert main(["resume", str(folder)]) == 2, "it is in use"
    run.process.send_signal(signal.SIGKILL)
    run.process.wait()
    saved = volery.load_translator(folder).info.updates
    (folder / "status.json").unlink()  # or the killed run's would pass for the new one's
    run = start(folder, "resume", folder)
    run.wait_for(lambda status: status.state == "running" and status.updates > saved, "progress")
    assert (main(["stop", str(folder)]), main(["status", str(folder)])) == (0, 0)
    assert run.finish().updates == volery.load_translator(folder).info.updates > saved
    assert "cyclegan on sim to real: stopped\n  updates " in capsys.readouterr().out


@pytest.mark.slow
def test_applying_it_and_the_commands_that_it_is_not_for(translator, tmp_path, capsys):
    def apply(image, out, *flags):
        return main(
            ["translate", str(translator), "--apply", str(tmp_path / image), "--out", str(tmp_path / out), *flags]
        )

    (picture,) = squares(1, (30, 50))
    (folder_of(tmp_path / "in" / "sub", [picture]) / "empty.png").touch()
    assert apply("in/sub/0.png", "back.png", "--reverse") == 0
    np.testing.assert_array_equal(
        volery.read_picture(tmp_path / "back.png"), volery.load_translator(translator, reverse=True)(picture)
    )
    assert apply("in", "out") == 2
    assert "empty.png cannot be read" in capsys.readouterr().err
    np.testing.assert_array_equal(
        volery.read_picture(tmp_path / "out/sub/0.png"), volery.load_translator(translator)(picture)
    )
    assert [apply("in", "real"), apply("in/sub/0.png", "in/sub/0.png")] == [2, 2], "neither may be overwritten"
    for command in ["eval"], ["export", "--out", str(tmp_path / "a.onnx")], ["scale", "2"]:
        capsys.readouterr()
        assert main([command[0], str(translator), *command[1:]]) == 2
        assert "trains a translator" in capsys.readouterr().err


def test_every_frame_is_translated_once_in_one_call_final_ones_too():
    spec, calls = resolve({"algorithm": "dqn", "env": "catch:Catch", "runtime": "inline"}).spec, []
    plain = as_envs(Catch(), spec)
    envs = TranslatedEnvs(as_envs(Catch(), spec), spec, ["obs"], lambda x, _: calls.append(len(x)) or 255 - x)
    results = [[each.reset([0]), *(each.step(np.array([2])) for _ in range(7))] for each in (plain, envs)]
    for raw, translated in zip(*results, strict=True):
        np.testing.assert_array_equal(translated.obs["obs"], 255 - raw.obs["obs"])
        np.testing.assert_array_equal(translated.final_obs["obs"], 255 - raw.final_obs["obs"])
    assert calls == [1] * 6 + [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("colocate", [False, True])
def test_a_run_sees_translated_frames_and_keeps_its_own_copy(colocate, translator, tmp_path):
    run, translate = tmp_path / "run", volery.load_translator(translator, reverse=True)
    settings = {"algo": {"warmup_steps": 20, "batch_size": 2, "width": 8}, "eval": {"episodes": 1, "images": "obs"}}
    settings |= {"pixels": {"translator": translator, "reverse_translator": True, "stack": 1}, "runtime": "inline"}
    volery.train("dqn", "catch:Catch", steps=12, run_dir=run, actors={"count": 1, "colocate": colocate}, **settings)
    shutil.rmtree(translator)
    volery.resume(run, steps=24)

    def recorded(name, *flags):
        assert main(["record", str(run), "--episodes", "1", "--out", str(tmp_path / name), *flags]) == 0
        return np.moveaxis(Demos.read(tmp_path / name).rows["obs"], 1, -1).astype(int)

    first, in_reality = Catch().reset(seed=0)[0], Catch("real").reset(seed=0)[0]
    seen = recorded("as-trained")
    np.testing.assert_allclose(seen[0], translate(first), atol=1)
    np.testing.assert_allclose(volery.read_picture(run / "evaluation.png")[2:-2:2, 2:-2:2], seen[-1], atol=1)
    elsewhere = "--env-kwargs", '{"look": "real"}', "--pixels.translator"
    np.testing.assert_array_equal(recorded("raw", *elsewhere, "none")[0], in_reality)
    np.testing.assert_allclose(
        recorded("forwards", *elsewhere, str(run))[0], volery.load_translator(run)(in_reality), atol=1
    )

    stored = all_samples(stored_shards(run, tmp_path))
    for frames in stored["obs"], stored["next_obs"]:
        assert len(frames) == 24
        assert np.abs(frames.mean(axis=(2, 3)) - seen.mean(axis=(0, 1, 2))).max() < 5 < abs(seen.mean() - first.mean())
    assert main(["export", str(run), "--out", str(tmp_path / "policy.safetensors")]) == 0
    assert "in reverse" in json.loads((tmp_path / "policy.json").read_text())["outside"]["translator"]
    volery.train(
        "dqn", "catch:Catch", steps=6, run_dir=tmp_path / "next", init_from=run, runtime="inline", eval={"every": 0}
    )
    assert not (tmp_path / "next" / "translator.safetensors").exists()
