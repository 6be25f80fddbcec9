"""Building the experiment of a new run from its settings, or of a stored run from its config.toml."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from volery.actors.env_id import EnvId
from volery.actors.space_descriptions import spaces_to_json
from volery.common.errors import UserError
from volery.common.locations import storage_at
from volery.common.python_objects import UNNAMED
from volery.common.secrets import redacted
from volery.config import preset
from volery.config.checks import build_experiment
from volery.config.experiment import Experiment
from volery.config.keys import flatten, read_toml
from volery.config.layers import SettingsLayer, given_keys, given_layers, merged, validate, with_presets
from volery.config.probing import probe_here, settings_without_env
from volery.config.regimes import regime_for
from volery.config.resolve import experiment_for, resolve
from volery.config.schema import NO_ENV_GIVEN, Config, is_changeable
from volery.config.stored import for_playing, refuse_contradictions, stored_config
from volery.demos.spaces import spaces_of
from volery.runs.fingerprint import fingerprint
from volery.runs.folder import RunFolder
from volery.runs.init_from import read_pretrained
from volery.runs.manifest import Manifest
from volery.runs.starts import changed_code
from volery.runs.status import read_status
from volery.runs.trust import (
    CodeReference,
    code_references,
    refuse_unnamed_address,
    refuse_unnamed_trackers,
    refuse_untrusted,
)

ConfigPath = str | os.PathLike[str] | None


def write_config(folder: RunFolder, config: Config) -> None:
    """A config that holds a secret is readable only by its owner."""
    settings = config.model_dump(mode="json")
    folder.config.write(config.to_toml().encode(), private=redacted(settings) != settings)


def refuse_untrusted_config(
    folder: RunFolder,
    given: Mapping[str, Any],
    find_references: Callable[[Mapping[str, Any]], set[CodeReference]] = code_references,
) -> None:
    """Refuses a stored config that names untrusted code. Call it before validation, which imports that code.

    `given` are the user's own settings, with dotted keys. The code that they name is trusted.
    """
    refuse_untrusted(folder.path, find_references(merged(given_layers({}, folder.config))) - find_references(given))


def without_spaces(settings: Mapping[str, Any], file: ConfigPath = None) -> Config | None:
    """If neither an environment nor a setting gives the run's spaces: its config, as far as that can be known."""
    draft = validate(given := given_layers(settings, file), skip_algo=True)
    if draft.has_env or draft.spaces:
        return None
    return validate([*with_presets(settings, file), SettingsLayer(settings_without_env(draft, given_keys(given)))])


def _offline_spaces(config: Config, source: str) -> str:
    try:
        return spaces_to_json(*(probe_here(config.for_evaluation).spaces if config.eval.env else spaces_of(source)))
    except ValueError as error:
        raise UserError(f"--demos {source}: its spaces cannot be used: {error}.") from error


def new_experiment(settings: Mapping[str, Any], file: ConfigPath = None, trust_code: bool = False) -> Experiment:
    if (draft := without_spaces(settings, file)) and draft.demos and not draft.listen:
        if regime_for(draft).collects_steps:
            raise UserError(NO_ENV_GIVEN)
        settings = {**settings, "spaces": _offline_spaces(draft, draft.demos)}
    source = validate(given := given_layers(settings, file), skip_algo=True).init_from
    return resolve(settings, file, pretrained=read_pretrained(source, merged(given), trust_code) if source else None)


def repeated_experiment(
    settings: Mapping[str, Any], file: ConfigPath, folder: RunFolder, trust_code: bool = False
) -> Experiment:
    """The experiment of a command that finds a run already in `folder`.

    Raises UserError if that run has other settings or code, as continuing it would not give the command's result.
    """
    manifest = Manifest.read(folder)
    if not trust_code:
        refuse_untrusted_config(folder, merged(given_layers(settings, file)))
    stored = stored_config(folder.config)
    experiment = resolve(settings, file, stored)
    refuse_contradictions(stored, experiment.config)
    has_begun = any(each.env_steps or each.updates for each in manifest.checkpoints) or _has_stored_steps(folder)
    if has_begun and (changed := changed_code(folder, fingerprint(experiment))):
        raise UserError(
            f"the code of {', '.join(changed)} has changed since {folder} was trained, so that run is not this one.\n"
            f"Start a new run in another folder, or continue with the new code: volery resume {folder} --steps N"
        )
    positions = (experiment.regime.position(each.env_steps, each.updates) for each in manifest.checkpoints)
    if max(positions, default=0) > experiment.config.steps:  # a resume has extended it
        experiment = replace(experiment, config=experiment.config.model_copy(update={"steps": stored.steps}))
    return _with_stored_spaces(experiment, folder, manifest)


def stored_experiment(
    folder: RunFolder,
    changes: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    play_settings: Mapping[str, Any] | None = None,
) -> Experiment:
    """The experiment of the run in `folder`, with the `changes` that a resume allows.

    With `play_settings` it is for playing the policy, and those are settings of another environment or translator.
    """
    manifest = Manifest.read(folder)  # first, so that a newer format is reported before its config is misread
    if not trust_code:
        refuse_untrusted_config(folder, flatten(changes or {}, "the command") | dict(play_settings or {}))
    config = stored_config(folder.config, changes)
    if not (trust_code or play_settings is not None or "track" in (changes or {})):
        refuse_unnamed_trackers(folder.path, config.track)
    if config.listen and not (trust_code or play_settings is not None or "listen" in (changes or {})):
        refuse_unnamed_address(folder.path, config.listen)
    if play_settings is not None and not (config := for_playing(config, play_settings)).has_env:
        raise UserError(f"{folder} has no environment to play in. Add --env ID.")
    return _with_stored_spaces(build_experiment(config), folder, manifest)


def script_env(folder: RunFolder) -> str | None:
    """The run's `env`, if only the script that started it knew that: as a function, a class or an id."""
    name = str(read_toml(folder.config).get("env"))
    is_unknown_id = ":" not in name and not EnvId(name, Path.cwd()).registered
    return name if is_unknown_id or name.startswith((UNNAMED, "__main__:")) else None


def job_name(settings: Mapping[str, Any], file: ConfigPath = None, trust_code: bool = False) -> str:
    """A folder name derived from the settings that define the experiment, however they were written.

    Defaults and the contents of presets are left out, so that a new release derives the same name.
    """
    draft = validate(given := given_layers(settings, file), skip_algo=True)
    if draft.env.startswith(UNNAMED):
        raise UserError("an env that has no name cannot name the run's folder. With resume_if_present, give run_dir.")
    source = draft.init_from if draft.init_from and storage_at(draft.init_from).exists() else None
    pretrained = read_pretrained(source, merged(given), trust_code) if source else None
    config = without_spaces(settings, file) or experiment_for(given, pretrained=pretrained).config
    values = flatten(config.model_dump(mode="json"), "")
    named = [*preset.matching(config.env, config.algorithm), *(name.lower() for name in draft.presets)]
    defining = {key: values[key] for key in given_keys(given) if key == "steps" or not is_changeable(key)}
    digest = hashlib.sha256(json.dumps(defining | {"presets": preset.in_order(named)}, sort_keys=True).encode())
    return f"{config.algorithm}-{config.env_label.rpartition(':')[2]}-{digest.hexdigest()[:8]}"


def _has_stored_steps(folder: RunFolder) -> bool:
    try:
        return read_status(folder).position > 0
    except UserError:
        return True


def _with_stored_spaces(experiment: Experiment, folder: RunFolder, manifest: Manifest) -> Experiment:
    if experiment.config.has_env and experiment.config.spaces and manifest.spec.can_play_in(experiment.spec):
        return replace(experiment, spec=manifest.spec)
    if not (spec := experiment.spec.stored_like(manifest.spec)).matches(manifest.spec):
        if experiment.config.env != read_toml(folder.config)["env"]:
            raise UserError(
                f"{experiment.config.env} does not have the spaces that {folder} was trained on.\n"
                f"It has {spec.summary}. The run has {manifest.spec.summary}."
            )
        raise UserError(
            f"{experiment.config.env} no longer has the spaces that {folder} was trained on.\n"
            "Put the environment back as it was, or start a new run."
        )
    return replace(experiment, spec=spec)
