"""From what the user gave to a checked experiment: defaults, then presets, then the file, then flags."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from volery.actors.source import EnvFacts
from volery.actors.timing import step_seconds
from volery.common import machine
from volery.common.errors import UserError, nearest
from volery.common.imports import path_of
from volery.config import preset, sizing
from volery.config.experiment import Experiment
from volery.config.keys import Flat, fields, flatten, nest, read_toml, section
from volery.config.schema import Config, is_changeable
from volery.learner.algorithms import ALGORITHMS, config_type, plain_name
from volery.learner.settings import AlgorithmConfig
from volery.replay_server.config import DEFAULT_BYTES, default_capacity

_KEPT_ROUNDS, _ENVS_IN_ROUNDS = 64, 8

Layers = list[tuple[str, Flat]]
"""Settings with the place that they came from; later ones win."""


def resolve(
    settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None, stored: Config | None = None
) -> Experiment:
    """The defaults that depend on the machine as it is just now are taken from `stored`, if that is given."""
    layers = with_presets(settings, file)
    experiment = experiment_for(layers, validate(layers, skip_algo=True).source.probe(), stored)
    config = experiment.config
    # An inline run keeps the fixed default, as its results follow from the seed alone.
    if config.runtime == "inline" or "count" in config.actors.model_fields_set or experiment.is_offline:
        return experiment
    if (seconds := step_seconds(config.source)) is None:
        return experiment
    return replace(experiment, config=config.with_actors(sizing.actor_count(experiment, seconds)))


def experiment_for(layers: Layers, facts: EnvFacts, stored: Config | None = None) -> Experiment:
    """With the defaults that follow from the environment's spaces."""
    draft = validate(layers, skip_algo=True)
    budget = DEFAULT_BYTES if draft.cluster else min(DEFAULT_BYTES, machine.memory_bytes() // 2)
    defaults = {"replay.capacity": stored.replay.capacity if stored else default_capacity(facts.spec, budget)}
    defaults |= {"actors.count": stored.actors.count} if stored else {}
    given = section({key: value for _, layer in layers for key, value in layer.items()}, "algo")
    given |= {"network": path_of(given.get("network"))}
    usual = config_type(draft.algorithm, given).defaults_for(facts.spec)
    usual = config_type(draft.algorithm, usual | given).defaults_for(facts.spec)  # they may have chosen another class
    defaults |= {f"algo.{key}": value for key, value in usual.items()}
    config = validate([("", defaults), *layers])
    if (round_steps := getattr(config.algo, "round_steps", None)) and not stored:
        defaults["replay.capacity"] = min(defaults["replay.capacity"], _KEPT_ROUNDS * round_steps)
    if round_steps:  # a policy call costs more than most steps, and the learner waits for all of them
        defaults["actors.envs"] = stored.actors.envs if stored else _ENVS_IN_ROUNDS
    return Experiment.checked(validate([("", defaults), *layers]), facts)


def with_presets(settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> Layers:
    given = [("", flatten(settings, "the command"))]
    if file is not None:
        given.insert(0, file_layer(file))
    draft = validate(given, skip_algo=True)  # which may make sense only together with a preset
    names = preset.in_order([*preset.matching(draft.env, draft.algorithm), *(name.lower() for name in draft.presets)])
    presets = [(f"the preset {name}", preset.settings(name, draft.algorithm)) for name in names]
    return [*presets, *given, ("", {"presets": names})]


def job_name(settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> str:
    """A name that follows from the settings that make it this experiment, however they were written.

    Defaults and what presets hold are left out, so that a new release finds the same name.
    """
    layers = with_presets(settings, file)
    config = validate(layers)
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
