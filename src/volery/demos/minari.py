"""Reading a local Minari dataset, after checking that it was recorded in the run's environment."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from volery.common.chunk import concatenate
from volery.common.errors import UserError, summarize_error
from volery.common.image import BRIGHTNESS_RANGES
from volery.common.spec import NO_LIMIT, ArraySpec, Columns, Spec, get_leaf
from volery.common.user_code import import_module

PREFIX = "minari:"
_DISCRETE_SPACES = "Discrete", "MultiDiscrete"
_OVERRIDE_HINT = (
    "To use it all the same, save its episodes' arrays as a .npz: observations, next_observations, actions, rewards, "
    "terminations and truncations."
)


def data_folder(source: str, path: Path) -> Path | None:
    """The data folder of `minari:ID`, or of a dataset's own folder at `path`. None for any other source."""
    if source.startswith(PREFIX):
        name = source.removeprefix(PREFIX)
        folder = Path(import_module("minari.storage", source).get_dataset_path(name), "data")
        if not folder.is_dir():
            raise UserError(f"it is not on this machine.\nGet it with: minari download {name}")
        return folder
    return next((folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()), None)


def stated_spaces(folder: Path) -> tuple[Any, Any]:
    with _opening(folder) as (minari, _):
        dataset = minari.MinariDataset(folder)
        return dataset.observation_space, dataset.action_space


def read_minari(folder: Path, spec: Spec, env_id: str | None) -> Columns:
    with _opening(folder) as (minari, metadata):
        check_same_env(metadata, spec, env_id)
        episodes = []
        for episode in minari.MinariDataset(folder).iterate_episodes():
            columns = {"action": episode.actions, "reward": episode.rewards, "terminated": episode.terminations}
            columns["truncated"] = np.append(episode.truncations[:-1], not episode.terminations[-1])
            for name, leaf in spec.observation.items():
                observed = get_leaf(episode.observations, leaf.path)
                columns |= {name: observed[:-1], f"next_{name}": observed[1:]}
            episodes.append(columns)
        return concatenate(episodes)


@contextlib.contextmanager
def _opening(folder: Path) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Yields the library and the dataset's metadata."""
    minari = import_module("minari", "a Minari dataset")
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        # Without its spaces, Minari would make the environment that the dataset names, and so run its code.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError("it does not state its spaces")
        yield minari, metadata
    except UserError:
        raise
    except Exception as error:  # each of its storages fails in its own way
        raise UserError(f"Minari cannot read it: {summarize_error(error)}") from error


def check_same_env(metadata: Mapping[str, Any], spec: Spec, env_id: str | None) -> None:
    ids = [json.loads(metadata[key])["id"] for key in ("env_spec", "eval_env_spec") if metadata.get(key)]
    if env_id and ids and not any(_same_id(stated, env_id) for stated in ids):
        raise UserError(
            f"it was recorded in {ids[0]}, but this run is in {env_id}.\nTrain in {ids[0]}. {_OVERRIDE_HINT}"
        )
    _check_space("action", json.loads(metadata["action_space"]), spec.action)
    observation = json.loads(metadata["observation_space"])
    for name, leaf in spec.observation.items():
        space = observation
        try:
            for key in leaf.path:
                space = space["subspaces"][key]
        except (LookupError, TypeError):
            raise UserError(
                f"its observations have no {name}.\nTrain in the environment that it was recorded in."
            ) from None
        _check_space(name, space, leaf)


def _same_id(stated: str, env_id: str) -> bool:
    """Another version is another environment: versions differ in dynamics, rewards or what an observation means."""
    # Gymnasium allows a module in front, and EnvPool names Atari games without their namespace.
    stated, env_id = (name.rpartition(":")[2].removeprefix("ALE/") for name in (stated, env_id))
    return env_id in (stated, re.sub(r"-v\d+$", "", stated))


def _check_space(name: str, space: dict[str, Any], field: ArraySpec) -> None:
    """Shapes are checked with the data. A `Spec` keeps no bounds for a Box of observations, unless it is an image."""
    space_type, dtype = space["type"], space.get("dtype", "int8")
    low: Any
    high: Any
    if space_type == "Box":
        low, high = space["low"], space["high"]
    elif space_type == "MultiBinary":
        low, high = np.zeros(space["n"]), np.ones(space["n"])
    elif space_type in _DISCRETE_SPACES:
        sizes = np.array(space["n" if space_type == "Discrete" else "nvec"])
        low = np.zeros_like(sizes) + space.get("start", 0)
        high = low + sizes - 1
    else:
        raise UserError(
            f"its {name} is a {space_type} space, but here it is one array.\n"
            "Train in the environment that it was recorded in."
        )
    low, high, expected_dtype = np.ravel(low), np.ravel(high), field.raw_dtype or field.dtype
    fits, expected = (np.dtype(dtype).kind == "f") == (np.dtype(expected_dtype).kind == "f"), expected_dtype
    if field.low:
        fits &= _same_bounds(low, field.low) and _same_bounds(high, field.high)
        expected += f" from {_format_bounds(field.low)} to {_format_bounds(field.high)}"
    elif field.picture:
        ranges = {(low.min(), high.max()), (field.picture.black, field.picture.white)}
        fits &= len(ranges) == 1 or not ranges <= set(BRIGHTNESS_RANGES)  # any other may be --pixels' own range
        expected += f" from {field.picture.black:g} to {field.picture.white:g}"
    elif space_type in _DISCRETE_SPACES:
        fits, expected = False, f"a Box or MultiBinary of {expected}"
    if not fits:
        raise UserError(
            f"its {name} space is a {space_type} of {dtype} from {_format_bounds(low)} to {_format_bounds(high)}, "
            f"but here it is {expected}.\n"
            f"Train in the environment that it was recorded in, with the same wrappers. {_OVERRIDE_HINT}"
        )


def _same_bounds(stated: Any, expected: Any) -> bool:
    stated, expected = (np.clip(np.array(bounds, float), -NO_LIMIT, NO_LIMIT) for bounds in (stated, expected))
    return bool(stated.shape == expected.shape and np.allclose(stated, expected, rtol=1e-6))


def _format_bounds(bounds: Any) -> str:
    values = [f"{value:g}" for value in np.array(bounds, float)]
    return values[0] if len(set(values)) == 1 else f"[{', '.join(values[:8])}{', ...' * (len(values) > 8)}]"
