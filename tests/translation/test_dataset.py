"""Every form of source gives the same pictures, and what is wrong with one is named before training."""

import contextlib

import numpy as np
import pytest
from gymnasium import spaces
from learning import image_space, spec_of
from pictures import folder_of, save, squares

from volery import UserError
from volery.actors.video import open_video
from volery.cli.main import main
from volery.demos.file import Demos, schema
from volery.translation.config import new_config
from volery.translation.dataset import load_dataset

PICTURES = squares(10, (16, 20), colour=(200, 100, 50))


def load(source, target=None, **settings):
    dataset = load_dataset(new_config({"source": source, "target": target or source} | settings))
    return [np.moveaxis(side, 1, -1) for side in dataset]


def recorded(path, **images):
    spec = spec_of(spaces.Dict({key: image_space(16, 20, 3) for key in images}))
    rows = {name: field.zeros(10) for name, field in schema(spec).items()} | spec.leaves(images)
    path.write_bytes(Demos(spec, rows | {"first": np.ones(10, bool)}).encode())
    return path


def test_a_folder_an_array_recorded_episodes_and_a_video(tmp_path):
    np.save(tmp_path / "a.npy", PICTURES)
    for source in folder_of(tmp_path / "a", PICTURES), tmp_path / "a.npy", recorded(tmp_path / "demos", eye=PICTURES):
        np.testing.assert_array_equal(load(source)[0], PICTURES, strict=True)
    with contextlib.closing(open_video(tmp_path / "a b.mp4", 16, 20, fps=3)) as writer:
        for picture in PICTURES:
            writer.send(picture)
    assert np.abs(load(tmp_path / "a b.mp4")[0] - PICTURES.astype(int)).mean(axis=(1, 2, 3)).max() < 6


def test_one_of_several_cameras_must_be_chosen(tmp_path):
    path = recorded(tmp_path / "demos", front=0 * PICTURES, wrist=PICTURES)
    np.testing.assert_array_equal(load(path, key="wrist")[0], PICTURES)
    with pytest.raises(UserError, match="several images: front, wrist"):
        load(path)


def test_the_size_is_the_source_s_most_common_and_a_long_source_is_thinned(tmp_path):
    save(folder_of(tmp_path / "a", PICTURES) / "odd.jpg", np.zeros((100, 100)))
    np.save(tmp_path / "b.npy", np.arange(50, dtype=np.uint8)[:, None, None] + np.zeros((600, 300), np.uint8))
    assert [side.shape for side in load(tmp_path / "a", tmp_path / "b.npy")] == [(11, 16, 20, 3), (50, 16, 20, 3)]
    frames = load(tmp_path / "b.npy", max_pictures=10)[0]
    assert (frames.shape[1:], (frames[:, 0, 0, 0] // 5).tolist()) == ((256, 128, 3), list(range(10)))
    assert len(set(frames[:, 0, 0, 0] % 5)) > 1, "or all could be from the same moment of an episode"


def test_pairs_are_matched_by_name_and_an_unreadable_one_takes_its_partner(tmp_path, caplog):
    source, target = folder_of(tmp_path / "a", PICTURES), folder_of(tmp_path / "b", 255 - PICTURES, ".bmp")
    save(source / "3.c.png", PICTURES[0]), (target / "3.c.jpg").write_text("not a picture")
    sides = load(source, target, paired=True)
    np.testing.assert_array_equal(sides, [PICTURES, 255 - PICTURES])
    assert "3.c.jpg cannot be read" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target few", "few has 3 usable pictures, and a translator needs at least 10"),
        ("--target other --paired", "no partner:\n       other/extra.png"),
        ("--target a.npy --paired", "only with another folder"),
        ("--source a.npy --target longer.npy --paired", "a.npy has 10 and longer.npy has 20"),
        ("--target floats.npy", "holds float64 [10, 16, 20, 3]"),
        ("--target text.mp4", "text.mp4 cannot be read as a video"),
        ("--target a/0.png", "is one picture"),
        ("--target gone", "gone does not exist"),
        ("", "name both sets of pictures"),
        ("--target a --algo.chanels 4", "Did you mean algo.channels"),
        ("--target a --paired --algo.pool-size 4", "pix2pix has no setting algo.pool_size"),
        ("--target a --steps 0", "steps is '0', but must be greater than or equal to 1"),
        ("--target a --algo.discriminator-halvings 3", "cannot be halved 3 times"),
    ],
)
def test_wrong_input_is_named_and_nothing_is_written(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder_of(tmp_path / "a", PICTURES), folder_of(tmp_path / "few", PICTURES[:3])
    save(folder_of(tmp_path / "other", PICTURES) / "extra.png", PICTURES[0])
    for name, array in {"a": PICTURES, "longer": PICTURES.repeat(2, 0), "floats": PICTURES / 255}.items():
        np.save(name, array)
    (tmp_path / "text.mp4").write_text("not a video")
    assert main(["translate", "--source", "a", *flags.split(), "--run-dir", "run"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
