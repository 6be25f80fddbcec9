"""Reading a stored run's config, and checking that new settings do not contradict it."""

from collections.abc import Mapping
from typing import Any

from volery.common.errors import UserError
from volery.common.settings import OBSERVATION_SETTINGS
from volery.common.storage import Readable
from volery.config import preset
from volery.config.keys import FlatSettings, flatten
from volery.config.layers import SettingLayers, SettingsLayer, given_layers, merged, preset_names, validate
from volery.config.regimes import regime_for
from volery.config.schema import Config, is_changeable

_NOT_STORED = {name for name, field in Config.model_fields.items() if field.exclude}
_ALWAYS_KEPT = "format", "actors.count", "actors.colocate", "replay.capacity", "spaces"
_NEW_DEFAULTS_IN_FORMAT_2 = (
    *("algo.normalize_observations", "algo.normalize_rewards", "algo.temperature", "algo.value_min", "algo.value_max"),
    *("algo.learning_rate_schedule", "algo.noise_std", "pixels.smallest_image"),
)


def stored_config(file: Readable, changes: Mapping[str, Any] | None = None) -> Config:
    """Reads a run's config, and applies `changes`. The file is complete, so no preset is applied again.

    Settings that are never stored, such as `redis` and `address`, are ignored in the file: a run folder must not choose
    which servers are contacted.
    """
    *layers, given = given_layers(changes or {}, file)
    layers = [
        layer._replace(values={key: value for key, value in layer.values.items() if key not in _NOT_STORED})
        for layer in layers
    ]
    stored, config = validate(layers), validate([*layers, given])
    refuse_contradictions(stored, config)
    if config.presets != stored.presets:
        raise UserError("a resume cannot apply presets.\nGive the settings themselves, or start a new run.")
    return config


def for_playing(config: Config, play_settings: Mapping[str, Any]) -> Config:
    """The config for playing its policy: in the evaluation's environment, or with another `env`, `env_kwargs` or
    translator, which `none` removes.

    Arguments are added to the stored ones, unless the environment is another.
    """
    config = config.for_evaluation
    values = flatten(config.model_dump(mode="json"), "") | {"runtime": "inline"}
    if "pixels.translator" in play_settings:
        values["pixels.reverse_translator"] = False
        play_settings = {
            key: None if (key, x) == ("pixels.translator", "none") else x for key, x in play_settings.items()
        }
    kept = config.env_kwargs if play_settings.get("env", config.env) == config.env else {}
    changed = validate([SettingsLayer(values | {"env_kwargs": {}}), SettingsLayer(dict(play_settings))])
    return changed.model_copy(update={"env_kwargs": kept | changed.env_kwargs})


def kept_settings(stored: Config, presets: SettingLayers) -> FlatSettings:
    """The stored values that a repeated command keeps without giving them, even if the defaults have changed."""
    values = flatten(stored.model_dump(mode="json"), "")
    keys = {*_ALWAYS_KEPT, *(key for key in values if key.startswith("eval."))}
    if stored.init_from:  # which may be gone by now
        algo = stored.algo.network_settings(True) | {
            name for with_critics in (False, True) for name in stored.algo.defaults_when_pretrained(with_critics)
        }
        keys |= {key for key in values if key.partition(".")[0] in OBSERVATION_SETTINGS}
        keys |= {f"algo.{name}" for name in algo}
    if stored.format == 1:
        keys |= {*_NEW_DEFAULTS_IN_FORMAT_2, *regime_for(stored).default_settings}
        names = set(preset_names(presets))
        if set(stored.presets) <= names <= {*stored.presets, *preset.brought_by(stored.presets, stored.env)}:
            keys |= {"presets", *merged(presets)}  # the same presets, which now set more
    return {key: values[key] for key in keys & values.keys()}


def refuse_contradictions(stored: Config, wanted: Config) -> None:
    """Raises UserError if `wanted` differs in a setting that cannot change on a resume."""
    old, new = flatten(stored.model_dump(), ""), flatten(wanted.model_dump(), "")
    for key, value in old.items():
        is_fixed = not is_changeable(key) or (key == "listen" and None in (value, new[key]))  # only its address may
        if value != new.get(key) and is_fixed and key != "presets":
            raise UserError(
                f"the stored run has {key} = {value}, which cannot become {new.get(key)} when it is resumed.\n"
                "Give the stored value, or start a new run in another folder."
            )
