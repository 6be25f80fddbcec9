"""A column whose values repeat is stored once for each value, in memory and in the log, and reads back the same."""

import numpy as np
import pytest
from audit import all_samples, stored_shards
from pictures import folder_of, painting_settings

import volery
from volery.common.chunk import Chunk
from volery.common.spec import ArraySpec
from volery.replay_server.deduplication import DeduplicatedColumn, SegmentValues


def test_it_behaves_like_an_array_and_forgets_what_is_overwritten():
    field, rng = ArraySpec(shape=(2,), dtype="int16"), np.random.default_rng(0)
    column, plain = DeduplicatedColumn(field, 10), field.zeros(10)
    assert not column.take(np.array([[3, -1]])).any()
    for rows in slice(0, 4), slice(3, 3), slice(2, 10), np.array([8, 0]):
        column[rows] = plain[rows] = rng.integers(0, 2, plain[rows].shape, np.int16)
        asked = rng.integers(-1, 10, (4, 3))
        np.testing.assert_array_equal(column.take(asked), plain.take(asked, 0), strict=True)
    column[0:10] = np.full((10, 2), 7, np.int16)
    assert column.nbytes == field.nbytes


@pytest.mark.slow
def test_samples_are_unchanged_over_wraps_a_resume_and_resharding_and_take_less_room(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (50, 32, 32, 3))
    settings = painting_settings(folder_of(tmp_path / "pictures", noise), size=32, steps=12, strokes=1)
    settings |= {"eval": {"every": 0}, "runtime": "inline", "actors": {"count": 1, "envs": 2}}
    settings["algo"] |= {"renderer_updates": 0, "warmup_steps": 290, "updates_per_step": 0.01, "batch_size": 2}
    samples, sizes = [], []
    for keys in ["target"], []:
        run, replay = tmp_path / str(len(keys)), {"capacity": 300, "deduplicate": keys}
        volery.train("paint", steps=400, run_dir=run, **settings | {"replay": replay})
        volery.resume(run, steps=460, replay={"shards": 2})
        samples.append(all_samples(shards := stored_shards(run, tmp_path)))
        sizes.append(sum(shard.stats().bytes for shard in shards))
    assert len(samples[0]["action"]) > 250
    np.testing.assert_equal(*samples)
    assert sizes[0] < 0.65 * sizes[1]


def test_a_segment_of_the_log_holds_each_value_once():
    writer, reader = SegmentValues(), SegmentValues()
    chunks = [
        Chunk(0, 0, n, {"obs": np.array(x, np.uint8).reshape(-1, 1)}) for n, x in enumerate([[5, 3, 5], [3], [9, 5]])
    ]
    short = [writer.shorten(chunk, ["obs"]) for chunk in chunks]
    assert [chunk.rows["obs"].ravel().tolist() for chunk in short] == [[5, 3], [], [9]]
    np.testing.assert_equal([reader.restore(chunk).rows for chunk in short], [chunk.rows for chunk in chunks])
