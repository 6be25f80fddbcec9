"""Merging presets, the file and flags into one config, and saying which of them is wrong."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from volery.common.errors import UserError, nearest
from volery.common.imports import path_of
from volery.config import preset
from volery.config.keys import Flat, fields, flatten, nest, read_toml, section
from volery.config.schema import Config
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import ALGORITHMS, config_type, plain_name

Layers = list[tuple[str, Flat]]
"""Settings with the place that they came from; later ones win."""


def with_presets(settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> Layers:
    given = [("", flatten(settings, "the command"))]
    if file is not None:
        given.insert(0, file_layer(file))
    draft = validate(given, skip_algo=True)  # which may make sense only together with a preset
    names = preset.in_order([*preset.matching(draft.env, draft.algorithm), *(name.lower() for name in draft.presets)])
    presets = [(f"the preset {name}", preset.settings(name, draft.algorithm)) for name in names]
    return [*presets, *given, ("", {"presets": names})]


def validate(layers: Layers, *, skip_algo: bool = False) -> Config:
    merged = {key: value for _, layer in layers for key, value in layer.items()}
    origins = {key: f" in {origin}" if origin else "" for origin, layer in layers for key in layer}
    if "algorithm" not in merged:
        raise UserError(f"no algorithm was given. Choose {', '.join(ALGORITHMS)}.")
    if "env" not in merged:
        raise UserError("no environment was given. Add --env ID, such as --env Pendulum-v1.")
    merged |= {key: path_of(merged[key]) for key in ("algorithm", "env", "algo.network") if key in merged}
    merged["algorithm"] = name = plain_name(str(merged["algorithm"]))
    merged = {key: value for key, value in merged.items() if not (skip_algo and key.startswith("algo."))}
    algo_type = config_type(name, section(merged, "algo"))
    known = fields(algo_type)
    for key in [key for key in merged if key not in known]:
        if origins[key].startswith(" in the preset ") and key.removeprefix("algo.") in algo_type.model_fields:
            del merged[key]  # a protocol's, such as clipped rewards, that means nothing to this algorithm
        else:
            hint = " Its settings follow --algo.learner." * ("algo.learner" in known)
            raise UserError(f"{name} has no setting {key}{origins[key]}.{hint}{_suggestion(key, list(known))}")

    nested, within = nest(merged), ["algo"]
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
        if key not in merged:
            raise UserError(f"{name} needs --{key.replace('_', '-')}, which has no default.") from None
        if key.endswith(".per_key") and len(path) > 2:
            cause = f"at {'.'.join(path[2:])}: {cause.replace('Extra inputs are not permitted', 'no such setting')}"
        raise UserError(f"{key}{origins[key]} is {merged[key]!r:.100}, but {cause}.") from None


def file_layer(path: str | os.PathLike[str]) -> tuple[str, Flat]:
    return str(path), flatten(read_toml(Path(path).expanduser()), str(path))


def _suggestion(key: str, known: list[str]) -> str:
    """The same name in another section is a likelier meaning than a similar one."""
    elsewhere = [option for option in known if option.rpartition(".")[2] == key.rpartition(".")[2]]
    return f" Did you mean {elsewhere[0]}?" if elsewhere else nearest(key, known) or " See volery train ALGO --help."
