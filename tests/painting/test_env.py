"""volery:Paint-v0."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pictures import folder_of, painting_settings, plain_colours, save

from volery import UserError
from volery.config.resolve import resolve


def make(images, **kwargs):
    return gym.make("volery:Paint-v0", images=images, **{"size": 8, "steps": 3, "strokes": 2} | kwargs).unwrapped


def colours_shown(env, seeds):
    return [tuple(env.reset(seed=seed)[0]["target"][0, 0]) for seed in seeds]


def test_it_follows_gymnasium_s_rules(tmp_path):
    check_env(make(plain_colours(tmp_path, 5), render_mode="rgb_array"))


@pytest.mark.parametrize("imports", ["volery, gymnasium", "gymnasium"])
def test_it_is_registered_whichever_is_imported_first(imports, tmp_path):
    code = f"import {imports}; print(gymnasium.make('volery:Paint-v0', images='.').action_space.shape)"
    result = subprocess.run([sys.executable, "-c", code], cwd=plain_colours(tmp_path, 2), capture_output=True)
    assert result.stdout == b"(5, 13)\n", result.stderr


def test_the_return_is_the_share_of_the_error_that_was_painted_away(tmp_path):
    env = make(folder_of(tmp_path, [np.full((20, 10), 102)]), held_out=0)
    env.action_space.seed(0)
    assert env.reset(seed=0)[1]["error"] == pytest.approx(0.16)
    observations, rewards, terminated, truncated, infos = zip(
        *(env.step(env.action_space.sample()) for _ in range(3)), strict=True
    )
    assert (terminated, truncated) == ((False, False, True), (False,) * 3)
    assert [obs["step"] for obs in observations] == [1, 2, 3]
    error = np.square(observations[-1]["canvas"] / 255 - 0.4).mean()
    assert (infos[-1]["error"], sum(rewards)) == pytest.approx((error, 1 - error / 0.16))


def test_held_out_pictures_are_never_trained_on_and_are_evaluated_in_turn(tmp_path):
    training, evaluation = (make(plain_colours(tmp_path, 20), held_out=0.25, for_evaluation=x) for x in (False, True))
    trained_on, held_out = set(colours_shown(training, range(300))), colours_shown(evaluation, range(16))
    assert (len(trained_on), len(set(held_out))) == (12, 8)
    assert held_out[:8] == held_out[8:]
    assert trained_on.isdisjoint(held_out)


def test_unreadable_files_are_named_and_left_out(tmp_path, caplog):
    noise = save(tmp_path / "cut.png", np.random.default_rng(0).integers(0, 256, (64, 64, 3)))
    noise.write_bytes(noise.read_bytes()[:5000])
    (tmp_path / "empty.jpg").touch()
    assert len(set(colours_shown(make(plain_colours(tmp_path, 2), held_out=0), range(30)))) == 2
    assert "empty.jpg" in caplog.text
    assert "cut.png" in caplog.text


@pytest.mark.parametrize(
    ("count", "kwargs", "message"),
    [
        (0, {}, "holds no picture"),
        (1, {}, "holds one picture"),
        (2, {"size": 30}, "size is 30, but must be a multiple of 8"),
        (2, {"steps": 0}, "steps is 0"),
        (2, {"held_out": 1}, "held_out is 1"),
    ],
)
def test_wrong_arguments_are_named(count, kwargs, message, tmp_path):
    with pytest.raises(UserError, match=message):
        make(plain_colours(tmp_path, count), **kwargs)


def test_adding_pictures_moves_none_between_training_and_evaluation(tmp_path):
    few, many = (
        {path.name for path in make(plain_colours(tmp_path / str(count), count), for_evaluation=True).paths}
        for count in (60, 90)
    )
    assert few == {name for name in many if int(name.removesuffix(".png")) < 60}


def test_a_run_stores_the_folder_s_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(plain_colours(tmp_path / "photos", 2).parent)
    settings = {"algorithm": "paint", "runtime": "inline"} | painting_settings("photos")
    assert resolve(settings).config.env_kwargs["images"] == str(tmp_path / "photos")
