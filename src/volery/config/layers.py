"""Merging presets, the config file and flags into one config, with errors that say where a wrong value came from."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from volery.actors.config import EnvKwargs
from volery.common.errors import UserError, did_you_mean
from volery.common.locations import storage_at
from volery.common.secrets import redacted, register_secrets
from volery.common.storage import Readable
from volery.common.user_code import import_path_of
from volery.config import preset
from volery.config.keys import FlatSettings, fields, flatten, nest, read_toml, section
from volery.config.other_names import OTHER_NAMES, answer_to
from volery.config.schema import NO_ENV, NO_ENV_GIVEN, Config
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import ALGORITHMS, config_type, find_algorithm, normalize_algorithm_name

_FORMAT_1_DEFAULTS = {"pixels.smallest_image": 8, "algo.normalize_rewards": False}
"""How runs of format 1 behaved, before these settings existed."""

_REQUIREMENTS = {
    "greater_than": "must be greater than {gt}",
    "greater_than_equal": "must be greater than or equal to {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be less than or equal to {le}",
    "finite_number": "must be a finite number",
    "literal_error": "must be {expected}",
    "string_type": "must be text",
    "string_too_short": "must have a length of at least {min_length}",
    "too_short": "must have a length of at least {min_length}",
    "too_long": "must have a length of at most {max_length}",
    "extra_forbidden": "no such setting",
    **dict.fromkeys(["value_error", "assertion_error"], "{error}"),
    **dict.fromkeys(["float_type", "float_parsing"], "must be a number"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "must be a whole number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "must be true or false"),
    **dict.fromkeys(["dict_type", "model_type"], "must be a table (a JSON object)"),
    **dict.fromkeys(["list_type", "tuple_type"], "must be a list"),
}
"""What to tell the user for each of pydantic's error types. The fields are filled in from the error's context."""


class SettingsLayer(NamedTuple):
    """The settings from one source, such as a preset, the file or the flags."""

    values: FlatSettings
    origin: str = ""
    """How an error message names the source."""
    is_builtin: bool = False
    """Whether Volery supplied the settings. They are then dropped if the algorithm has no use for them."""
    preset: str | None = None


SettingLayers = list[SettingsLayer]
"""Later layers override earlier ones."""


def given_layers(settings: Mapping[str, Any], file: str | os.PathLike[str] | Readable | None = None) -> SettingLayers:
    """The layers of the config file and of the flags, in that order."""
    source = storage_at(file) if isinstance(file, str | os.PathLike) else file
    layers = [] if source is None else [SettingsLayer(flatten(read_toml(source), str(file)), str(file))]
    layers.append(SettingsLayer(flatten(settings, "the command")))
    if merged(layers).get("format") == 1:
        layers.insert(0, SettingsLayer(_FORMAT_1_DEFAULTS, "format 1", is_builtin=True))
    return layers


def given_keys(layers: SettingLayers) -> set[str]:
    """The keys that the user set."""
    return {key for layer in layers if not layer.is_builtin for key in layer.values}


def merged(layers: SettingLayers) -> FlatSettings:
    return {key: value for layer in layers for key, value in layer.values.items()}


def preset_layers(
    given: SettingLayers, learner: str | None = None, envs: int | None = None, has_images: bool = False
) -> SettingLayers:
    """The layers of the presets that match the environment, that the user named, or that those bring along.

    For an imitation algorithm whose `learner` is not known yet, they hold only what is true for every learner.
    Until the number of `envs` is known, they leave out what follows from it.
    """
    draft = validate(given, skip_algo=True)  # the algo section may be valid only together with a preset
    named = [name.lower() for name in draft.presets]
    names = preset.in_order(
        [*preset.matching(draft.env, draft.algorithm), *preset.brought_by(named, draft.env), *named]
    )
    learners = [learner] if learner else find_algorithm(draft.algorithm).learners()
    return [
        SettingsLayer(
            preset.settings(name, draft.algorithm, learners, names, envs, has_images),
            f"the preset {name}",
            is_builtin=True,
            preset=name,
        )
        for name in names
    ]


def preset_names(layers: SettingLayers) -> list[str]:
    return [layer.preset for layer in layers if layer.preset]


def with_presets(settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> SettingLayers:
    """The user's layers on top of the presets, as far as those can be chosen without making the environment."""
    presets = preset_layers(given := given_layers(settings, file))
    return [*presets, *given, SettingsLayer({"presets": preset_names(presets)})]


def validate(layers: SettingLayers, *, skip_algo: bool = False) -> Config:
    """Returns the config, or raises UserError. With `skip_algo`, the algo section is left at its defaults."""
    values, given = merged(layers), given_keys(layers)
    register_secrets(values)
    origins = {key: f" in {layer.origin}" if layer.origin else "" for layer in layers for key in layer.values}
    if "algorithm" not in values:
        raise UserError(f"no algorithm was given. Choose {', '.join(ALGORITHMS)}.")
    if "env" not in values and not values.keys() & {"listen", "demos"}:
        raise UserError(NO_ENV_GIVEN)
    values.setdefault("env", NO_ENV)
    values |= {key: import_path_of(values[key]) for key in ("algorithm", "env", "algo.network") if key in values}
    values["algorithm"] = name = normalize_algorithm_name(str(values["algorithm"]))
    values = {key: value for key, value in values.items() if not (skip_algo and key.startswith("algo."))}
    values |= _env_kwargs_over_presets(layers)
    algo_type = config_type(name, section(values, "algo"))
    known = fields(algo_type)
    for key in list(values):
        setting = key.removeprefix("algo.")
        is_unused = key not in known and (setting in algo_type.model_fields or key in _FORMAT_1_DEFAULTS)
        if key not in given and (is_unused or setting in algo_type.fixed_settings):
            del values[key]  # a preset's setting, such as clipped rewards, that this algorithm has no use for
        elif key not in known:
            hint = " Its settings follow --algo.learner." * ("algo.learner" in known)
            raise UserError(f"{name} has no setting {key}{origins[key]}.{hint}{_suggestion(key, list(known), name)}")

    nested, within = nest(values), ["algo"]
    try:
        nested["algo"] = AlgorithmConfig() if skip_algo else algo_type.model_validate(nested.get("algo", {}))
        within = []
        return Config.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        cause = requirement(first)
        if not first["loc"] or first["loc"] == ("learner",):  # the error is about a combination of settings
            raise UserError(f"{cause}.") from None
        path = [*within, *map(str, first["loc"])]
        key = path[0] if path[0] in known else ".".join(path[:2])
        if key not in values:
            raise UserError(f"{name} needs --{key.replace('_', '-')}, which has no default.") from None
        if key.endswith(".per_key") and len(path) > 2:
            cause = f"at {'.'.join(path[2:])}: {cause}"
        raise UserError(f"{key}{origins[key]} is {redacted(values[key], key)!r:.100}, but {cause}.") from None


def _env_kwargs_over_presets(layers: SettingLayers) -> FlatSettings:
    """The user's arguments for the environment add to a preset's, and do not replace them all."""
    from_presets = {key: x for layer in layers if layer.preset for key, x in layer.values.get("env_kwargs", {}).items()}
    with contextlib.suppress(ValidationError):  # which validating the whole config reports
        if from_presets:
            return {"env_kwargs": from_presets | TypeAdapter(EnvKwargs).validate_python(merged(layers)["env_kwargs"])}
    return {}


def requirement(error: Mapping[str, Any]) -> str:
    """Words one of pydantic's errors, as in "must be greater than 0"."""
    if error["type"] not in _REQUIREMENTS:
        return f"is not valid: {error['msg']}"
    context = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in error.get("ctx", {}).items()
    }
    return _REQUIREMENTS[error["type"]].format_map(context)


def _suggestion(key: str, known: list[str], algorithm: str) -> str:
    """The same name in another section, or another library's name, is more likely meant than a similar name."""
    name = key.rpartition(".")[2]
    if elsewhere := [option for option in known if option.rpartition(".")[2] == name]:
        return f" Did you mean {elsewhere[0]}?"
    similar = answer_to(name, known) if name in OTHER_NAMES else did_you_mean(key, known)
    return similar or f" See volery train {algorithm} --help-all."
