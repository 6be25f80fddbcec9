"""A recording loads into a run that stores the same observations in another form, where that is exact."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from learning import spec_of

from volery.common.errors import UserError
from volery.common.spec import ArraySpec
from volery.demos.file import Demos, schema
from volery.demos.load import load_demos


def plain(shape, dtype, raw_dtype=None):
    field = ArraySpec(shape=shape, dtype=dtype, raw_dtype=raw_dtype)
    return spec_of(Box(0, 1, (1,))).model_copy(update={"observation": {"obs": field}})


def image(space, **settings):
    return spec_of(space, per_key={"obs": {"image": True, **settings}})


@pytest.fixture
def refit(tmp_path):
    def rows(observations, recorded, spec):
        columns = {name: field.zeros(2) for name, field in schema(recorded).items()} | recorded.leaves(observations)
        columns["first"][0] = columns["truncated"][1] = True
        (tmp_path / "demos").write_bytes(Demos(recorded, columns).encode())
        return load_demos(str(tmp_path / "demos"), spec, None).rows

    return rows


def test_floats_are_widened_and_narrowed(refit):
    narrow, wide, values = plain((1,), "float32", "float64"), plain((1,), "float64"), np.array([[0.1], [0.2]])
    np.testing.assert_array_equal(refit(values, narrow, wide)["obs"], np.float64(np.float32(values)), strict=True)
    np.testing.assert_array_equal(refit(values, wide, narrow)["obs"], np.float32(values), strict=True)
    with pytest.raises(UserError, match="infinity"):
        refit(values * 1e300, wide, narrow)


@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 3), (3, 8, 9), (8, 8, 8), (2, 8, 9, 3)])
def test_a_small_image_and_its_raw_array_stand_for_each_other(shape, refit):
    raw = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    as_image, as_array = image(Box(0, 255, shape, np.uint8)), plain(shape, "uint8")
    np.testing.assert_array_equal(refit(raw, as_image, as_array)["obs"], raw, strict=True)
    np.testing.assert_array_equal(refit(raw, as_array, as_image)["obs"], as_image.leaves(raw)["obs"], strict=True)


@pytest.mark.parametrize(
    ("high", "dtype", "settings"), [(255, "uint8", {"grey": True}), (255, "uint8", {"size": 16}), (1, "float32", {})]
)
def test_an_image_that_lost_something_is_refused(high, dtype, settings, refit):
    recorded = image(Box(0, high, (8, 8, 3), dtype), **settings)
    with pytest.raises(UserError, match=r"--pixels\.smallest-image 8"):
        refit(np.zeros((2, 8, 8, 3), dtype), recorded, plain((8, 8, 3), dtype))


@pytest.mark.parametrize("other", [Box(-1, 1, (32, 32, 3)), Box(0, 1, (3, 32, 32, 1))])
def test_images_of_one_shape_must_be_prepared_alike(other, refit):
    with pytest.raises(UserError, match=r"a colour image, uint8 \(3, 32, 32\), from 0.0 to 1.0, but here"):
        refit(np.zeros((2, 32, 32, 3)), image(Box(0, 1, (32, 32, 3))), image(other))


def test_keys_are_matched_by_name(refit):
    parts = [("a", Box(0, 9, (1,))), ("b", Box(0, 9, (1,)))]
    rows = refit({"a": [[1], [2]], "b": [[3], [4]]}, spec_of(Dict(parts)), spec_of(Dict(parts[::-1])))
    assert (rows["obs/a"].tolist(), rows["obs/b"].tolist()) == ([[1], [2]], [[3], [4]])
