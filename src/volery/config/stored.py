"""Telling whether settings describe a run that is already stored."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from volery.common.errors import UserError
from volery.config.keys import flatten
from volery.config.layers import file_layer, validate, with_presets
from volery.config.resolve import experiment_for
from volery.config.schema import Config, is_changeable


def job_name(settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> str:
    """A name that follows from the settings that make it this experiment, however they were written.

    Defaults and what presets hold are left out, so that a new release finds the same name.
    """
    layers = with_presets(settings, file)
    config = experiment_for(layers).config
    given = {key for origin, layer in layers if not origin.startswith("the preset ") for key in layer}
    values = flatten(config.model_dump(mode="json"), "")
    defining = {key: values[key] for key in given if key == "steps" or not is_changeable(key)}
    digest = hashlib.sha256(json.dumps(defining, sort_keys=True).encode()).hexdigest()
    return f"{config.algorithm}-{config.env.rpartition(':')[2]}-{digest[:8]}"


def stored_config(file: Path, changes: Mapping[str, Any] | None = None) -> Config:
    """A run's own config, which is complete, so no preset is applied again."""
    stored, changed = validate([file_layer(file)]), flatten(changes or {}, "the command")
    config = validate([file_layer(file), ("", changed)])
    refuse_contradictions(stored, config)
    return config


def refuse_contradictions(stored: Config, wanted: Config) -> None:
    old, new = flatten(stored.model_dump(), ""), flatten(wanted.model_dump(), "")
    for key, value in old.items():
        if value != new.get(key) and not is_changeable(key) and key != "presets":
            raise UserError(
                f"the stored run has {key} = {value}, which cannot become {new.get(key)} when it is resumed.\n"
                "Give the stored value, or start a new run in another folder."
            )
