import imageio_ffmpeg
import numpy as np
import pytest
from inline import train_counting
from PIL import Image

from volery.cli.main import main


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kwargs", "frames", "size", "fps"),
    [
        ("turret:Turret", {"step_seconds": 0}, 3 * 21, 256, 5),
        ("pixel_envs:Recall", {"continuous": True}, 3 * 3, 256, 30),
    ],
    ids=["rendered", "observed"],
)
def test_the_first_three_episodes_are_filmed_and_score_as_without(env, kwargs, frames, size, fps, tmp_path, capsys):
    train_counting(run := tmp_path / "run", 22, env=env, env_kwargs=kwargs, replay={"capacity": 50})
    capsys.readouterr()
    for video in [], ["--video", str(tmp_path / "-my vidéo.MP4")], ["--video", str(tmp_path / "a.gif")]:
        assert main(["eval", str(run), "--episodes", "4", "--json", *video]) == 0
    assert len(set(capsys.readouterr().out.splitlines())) == 1
    facts, *pictures = imageio_ffmpeg.read_frames(str(tmp_path / "-my vidéo.MP4"))
    assert (len(pictures), facts["size"], facts["fps"]) == (frames, (size, size), fps)
    assert np.frombuffer(pictures[0], np.uint8).max() > 200
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == frames


@pytest.mark.parametrize(("name", "words"), [("a.mp4", "renders nothing"), ("a.txt", "ends in .mp4 or .gif")])
def test_a_video_that_cannot_be_made_overwrites_nothing(name, words, tmp_path, capsys):
    train_counting(tmp_path / "run", 22)
    (tmp_path / name).write_text("earlier")
    assert main(["eval", str(tmp_path / "run"), "--video", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "earlier"
