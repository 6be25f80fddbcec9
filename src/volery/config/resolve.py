"""From what the user gave to a checked experiment: defaults, then presets, then the file, then flags."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from volery.actors.source import EnvFacts
from volery.actors.timing import step_seconds
from volery.common import machine
from volery.common.imports import path_of
from volery.config import sizing
from volery.config.checks import checked
from volery.config.experiment import Experiment
from volery.config.keys import section
from volery.config.layers import Layers, validate, with_presets
from volery.config.schema import Config
from volery.learner.algorithms import config_type
from volery.replay_server.config import DEFAULT_BYTES, default_capacity

_KEPT_ROUNDS, _ENVS_IN_ROUNDS = 64, 8


def resolve(
    settings: Mapping[str, Any], file: str | os.PathLike[str] | None = None, stored: Config | None = None
) -> Experiment:
    """The defaults that depend on the machine as it is just now are taken from `stored`, if that is given."""
    experiment = experiment_for(with_presets(settings, file), stored=stored)
    config = experiment.config
    # An inline run keeps the fixed default, as its results follow from the seed alone.
    if config.runtime == "inline" or "count" in config.actors.model_fields_set or experiment.is_offline:
        return experiment
    if (seconds := step_seconds(config.source)) is None:
        return experiment
    return replace(experiment, config=config.with_actors(sizing.actor_count(experiment, seconds)))


def experiment_for(layers: Layers, facts: EnvFacts | None = None, stored: Config | None = None) -> Experiment:
    """With the defaults that follow from the environment's spaces. Without those, `algo` cannot be judged."""
    draft = validate(layers, skip_algo=True)
    facts = facts or draft.source.probe()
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
    return checked(validate([("", defaults), *layers]), facts)
