"""Steps in a Minari dataset that is already on this machine."""

from pathlib import Path

import numpy as np

from volery.common.chunk import concatenate
from volery.common.errors import UserError, summary
from volery.common.imports import import_module
from volery.common.spec import Columns, Spec, leaf_of
from volery.demos.minari_env import check_same_env

PREFIX = "minari:"


def data_folder(source: str) -> Path | None:
    """Of `minari:ID`, or of a dataset's own folder. None for anything else."""
    if source.startswith(PREFIX):
        name = source.removeprefix(PREFIX)
        folder = Path(import_module("minari.storage", source).get_dataset_path(name), "data")
        if not folder.is_dir():
            raise UserError(f"it is not on this machine.\nGet it with: minari download {name}")
        return folder
    path = Path(source).expanduser()
    return next((folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()), None)


def read_minari(folder: Path, spec: Spec, env_id: str | None) -> Columns:
    minari, episodes = import_module("minari", "a Minari dataset"), []
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        # Without its spaces, Minari would make the environment that the dataset names, and so run its code.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError("it does not state its spaces")
        check_same_env(metadata, spec, env_id)
        for episode in minari.MinariDataset(folder).iterate_episodes():
            columns = {"action": episode.actions, "reward": episode.rewards, "terminated": episode.terminations}
            columns["truncated"] = np.append(episode.truncations[:-1], not episode.terminations[-1])
            for name, leaf in spec.observation.items():
                observed = leaf_of(episode.observations, leaf.path)
                columns |= {name: observed[:-1], f"next_{name}": observed[1:]}
            episodes.append(columns)
        return concatenate(episodes)
    except UserError:
        raise
    except Exception as error:  # each of its storages fails in its own way
        raise UserError(f"Minari cannot read it: {summary(error)}") from error
