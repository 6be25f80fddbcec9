"""From a command's settings, or a run's config.toml, to its experiment."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from volery.common.errors import UserError
from volery.common.secrets import redacted
from volery.config import preset
from volery.config.checks import build_experiment
from volery.config.experiment import Experiment
from volery.config.keys import flatten
from volery.config.layers import given_keys, given_layers, merged, validate
from volery.config.resolve import experiment_for, resolve
from volery.config.schema import Config, is_changeable
from volery.config.stored import refuse_contradictions, stored_config
from volery.runs.fingerprint import fingerprint
from volery.runs.folder import RunFolder
from volery.runs.init_from import read_pretrained
from volery.runs.manifest import Manifest
from volery.runs.starts import changed_code
from volery.runs.status import read_status
from volery.runs.trust import CodeReference, code_references, refuse_untrusted


def write_config(folder: RunFolder, config: Config) -> None:
    settings = config.model_dump(mode="json")
    folder.config.write(config.to_toml().encode(), private=redacted(settings) != settings)


def refuse_untrusted_config(
    folder: RunFolder,
    given: Mapping[str, Any],
    used: Callable[[Mapping[str, Any]], set[CodeReference]] = code_references,
) -> None:
    """Call it before the config is validated. `given` are the user's own settings, with dotted keys."""
    refuse_untrusted(folder.path, used(merged(given_layers({}, folder.config))) - used(given))


File = str | os.PathLike[str] | None


def new_experiment(settings: Mapping[str, Any], file: File = None, trust_code: bool = False) -> Experiment:
    source = validate(given := given_layers(settings, file), skip_algo=True).init_from
    return resolve(settings, file, pretrained=read_pretrained(source, merged(given), trust_code) if source else None)


def repeated_experiment(
    settings: Mapping[str, Any], file: File, folder: RunFolder, trust_code: bool = False
) -> Experiment:
    """Of a command that finds its run in `folder`. Refuses one whose result would not be that command's."""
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
            f"Start a new run in another folder, or train on with the new code: volery resume {folder} --steps N"
        )
    reached = (experiment.regime.position(each.env_steps, each.updates) for each in manifest.checkpoints)
    if max(reached, default=0) > experiment.config.steps:  # a resume has extended it
        experiment = replace(experiment, config=experiment.config.model_copy(update={"steps": stored.steps}))
    return _with_stored_spaces(experiment, folder, manifest)


def stored_experiment(
    folder: RunFolder, changes: Mapping[str, Any] | None = None, trust_code: bool = False
) -> Experiment:
    manifest = Manifest.read(folder)  # a newer format is the cause to name, before its config is misread
    if not trust_code:
        refuse_untrusted_config(folder, flatten(changes or {}, "the command"))
    return _with_stored_spaces(build_experiment(stored_config(folder.config, changes)), folder, manifest)


def job_name(settings: Mapping[str, Any], file: File = None, trust_code: bool = False) -> str:
    """A name that follows from the settings that make it this experiment, however they were written.

    Defaults and what presets hold are left out, so that a new release finds the same name.
    """
    draft = validate(given := given_layers(settings, file), skip_algo=True)
    source = draft.init_from if draft.init_from and Path(draft.init_from).expanduser().exists() else None
    pretrained = read_pretrained(source, merged(given), trust_code) if source else None
    config = experiment_for(given, pretrained=pretrained).config
    values = flatten(config.model_dump(mode="json"), "")
    named = [*preset.matching(config.env, config.algorithm), *(name.lower() for name in draft.presets)]
    defining = {key: values[key] for key in given_keys(given) if key == "steps" or not is_changeable(key)}
    digest = hashlib.sha256(json.dumps(defining | {"presets": preset.in_order(named)}, sort_keys=True).encode())
    return f"{config.algorithm}-{config.env.rpartition(':')[2]}-{digest.hexdigest()[:8]}"


def _has_stored_steps(folder: RunFolder) -> bool:
    try:
        return read_status(folder).position > 0
    except UserError:
        return True


def _with_stored_spaces(experiment: Experiment, folder: RunFolder, manifest: Manifest) -> Experiment:
    if not (spec := experiment.spec.stored_like(manifest.spec)).matches(manifest.spec):
        raise UserError(
            f"{experiment.config.env} no longer has the spaces that {folder} was trained on.\n"
            "Put the environment back as it was, or start a new run."
        )
    return replace(experiment, spec=spec)
