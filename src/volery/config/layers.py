"""Merging presets, the file and flags into one config, and saying which of them is wrong."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from volery.common.errors import UserError, did_you_mean
from volery.common.secrets import redacted, register_secrets
from volery.common.storage import Readable
from volery.common.user_code import import_path_of
from volery.config import preset
from volery.config.keys import FlatSettings, fields, flatten, nest, read_toml, section
from volery.config.schema import Config
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import ALGORITHMS, config_type, find_algorithm, plain_name

SettingLayers = list[tuple[str, FlatSettings]]
"""Settings with the place that they came from; later ones win."""


_PRESET, _FORMAT_1 = "the preset ", "format 1"
_UNWRITTEN_IN_FORMAT_1 = {"pixels.smallest_image": 8, "algo.normalize_rewards": False}
"""How a config of that format ran, before there were settings for it."""


def given_layers(settings: Mapping[str, Any], file: str | os.PathLike[str] | Readable | None = None) -> SettingLayers:
    """The file, and then the flags."""
    source = Path(file).expanduser() if isinstance(file, str | os.PathLike) else file
    layers = [] if source is None else [(str(file), flatten(read_toml(source), str(file)))]
    layers.append(("", flatten(settings, "the command")))
    return [(_FORMAT_1, _UNWRITTEN_IN_FORMAT_1), *layers] if merged(layers).get("format") == 1 else layers


def given_keys(layers: SettingLayers) -> set[str]:
    """Those that the user wrote."""
    return {key for origin, layer in layers if not _is_supplied(origin) for key in layer}


def merged(layers: SettingLayers) -> FlatSettings:
    return {key: value for _, layer in layers for key, value in layer.items()}


def preset_layers(given: SettingLayers, learner: str | None = None) -> SettingLayers:
    """The presets that match, are named or come along. Without `learner`, only as far as they hold for any."""
    draft = validate(given, skip_algo=True)  # which may make sense only together with a preset
    named = [name.lower() for name in draft.presets]
    names = preset.in_order(
        [*preset.matching(draft.env, draft.algorithm), *preset.brought_by(named, draft.env), *named]
    )
    learners = [learner] if learner else find_algorithm(draft.algorithm).learners()
    return [(_PRESET + name, preset.settings(name, draft.algorithm, learners, names)) for name in names]


def preset_names(layers: SettingLayers) -> list[str]:
    return [origin.removeprefix(_PRESET) for origin, _ in layers if origin.startswith(_PRESET)]


def with_presets(settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> SettingLayers:
    """As far as they can be told without the environment."""
    presets = preset_layers(given := given_layers(settings, file))
    return [*presets, *given, ("", {"presets": preset_names(presets)})]


def validate(layers: SettingLayers, *, skip_algo: bool = False) -> Config:
    values, given = merged(layers), given_keys(layers)
    register_secrets(values)
    origins = {key: f" in {origin}" if origin else "" for origin, layer in layers for key in layer}
    if "algorithm" not in values:
        raise UserError(f"no algorithm was given. Choose {', '.join(ALGORITHMS)}.")
    if "env" not in values:
        raise UserError("no environment was given. Add --env ID, such as --env Pendulum-v1.")
    values |= {key: import_path_of(values[key]) for key in ("algorithm", "env", "algo.network") if key in values}
    values["algorithm"] = name = plain_name(str(values["algorithm"]))
    values = {key: value for key, value in values.items() if not (skip_algo and key.startswith("algo."))}
    algo_type = config_type(name, section(values, "algo"))
    known = fields(algo_type)
    for key in list(values):
        setting = key.removeprefix("algo.")
        is_unused = key not in known and (setting in algo_type.model_fields or key in _UNWRITTEN_IN_FORMAT_1)
        if key not in given and (is_unused or setting in algo_type.fixed_settings):
            del values[key]  # a protocol's, such as clipped rewards, that means nothing to this algorithm
        elif key not in known:
            hint = " Its settings follow --algo.learner." * ("algo.learner" in known)
            raise UserError(f"{name} has no setting {key}{origins[key]}.{hint}{_suggestion(key, list(known))}")

    nested, within = nest(values), ["algo"]
    try:
        nested["algo"] = AlgorithmConfig() if skip_algo else algo_type.model_validate(nested.get("algo", {}))
        within = []
        return Config.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if not first["loc"] or first["loc"] == ("learner",):  # about several settings together
            raise UserError(f"{cause}.") from None
        path = [*within, *map(str, first["loc"])]
        key = path[0] if path[0] in known else ".".join(path[:2])
        if key not in values:
            raise UserError(f"{name} needs --{key.replace('_', '-')}, which has no default.") from None
        if key.endswith(".per_key") and len(path) > 2:
            cause = f"at {'.'.join(path[2:])}: {cause.replace('Extra inputs are not permitted', 'no such setting')}"
        raise UserError(f"{key}{origins[key]} is {redacted(values[key], key)!r:.100}, but {cause}.") from None


def _is_supplied(origin: str) -> bool:
    return origin == _FORMAT_1 or origin.startswith(_PRESET)


def _suggestion(key: str, known: list[str]) -> str:
    """The same name in another section is a likelier meaning than a similar one."""
    elsewhere = [option for option in known if option.rpartition(".")[2] == key.rpartition(".")[2]]
    return (
        f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(key, known) or " See volery train ALGO --help."
    )
