"""Starting a run from the weights of another run or policy (`init_from`), after checking that they fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from volery.common import tensor_file
from volery.common.errors import RunFailed, UserError
from volery.common.locations import locate, storage_at
from volery.common.secrets import REDACTED
from volery.common.settings import OBSERVATION_SETTINGS
from volery.common.spec import ArraySpec, Spec
from volery.common.storage import Storage
from volery.config.experiment import Experiment
from volery.config.keys import FlatSettings, flatten
from volery.config.resolve import PretrainedSettings
from volery.learner.backend.backend import Backend
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import TensorDict
from volery.learner.migration import WEIGHTS_FORMAT, read_weights
from volery.learner.transfer import copy_policy, find_mismatch, transferable_weights
from volery.runs.folder import RunFolder
from volery.runs.manifest import LEARNER_FILE, Manifest
from volery.runs.policies import PolicyInfo, algo_config, build_agent, open_policy
from volery.runs.trust import env_code_references, policy_code_references, refuse_untrusted

_BOUNDS_TOLERANCE = 0.01  # as a fraction of the range
_MUST_MATCH = (
    "activation",
    "network",
    "normalize_observations",
    "squash",
    "rescale",
    "depth",
    "layer_norm",
    "noisy",
    "dueling",
)
"""Settings that change what the weights mean, though the weights' shapes may not show it."""
_MUST_MATCH_FOR_CRITICS = "normalize_rewards", "normalize_returns"
"""Settings that change the units of the critics' values."""


def read_pretrained(source: str, given: Mapping[str, Any], trust_code: bool) -> PretrainedSettings:
    """Reads the settings of the source, if its code is trusted. `given` are the user's settings, by dotted key."""
    info, _ = open_policy(source, "latest", trust_code=True)
    observation = _observation_settings(info, source)
    wrappers = set() if "wrappers" in given else env_code_references(observation)
    if not trust_code:
        refuse_untrusted(locate(source), (info.code - policy_code_references(given)) | wrappers)
    if secret := next((each for each in wrappers if REDACTED in each.arguments), None):
        raise UserError(
            f"--init-from {source} leaves out a secret of the wrapper {secret.path}.\nGive --wrappers again."
        )
    return PretrainedSettings(
        info.algorithm, algo_config(info), info.spec, observation, _learner_checkpoint(source) is not None
    )


@with_torch_defaults
def initial_weights(experiment: Experiment, source: str) -> tuple[bytes, str]:
    """Returns the weights as the bytes of a safetensors file, and a description of them for the log.

    From a run of the same algorithm the critics are taken too: new ones would ruin the policy in its first updates.
    """
    info, tensors = open_policy(source, "latest", trust_code=True)
    config, checkpoint = experiment.config, _learner_checkpoint(source)
    observation = _observation_settings(info, source)
    pretrained = PretrainedSettings(info.algorithm, algo_config(info), info.spec, observation, checkpoint is not None)
    if difference := _space_difference(pretrained.spec, config.algo.policy_spec(experiment.spec)):
        raise UserError(
            f"--init-from {source} does not fit {config.task_name}: {difference}.\nThe spaces must be the same."
        )
    if info.has_bounds_of_data and not _has_similar_bounds(info.spec.action, experiment.spec.action):
        raise UserError(
            f"--init-from {source} took its actions, {info.spec.action_space}, from its data. They would be stretched "
            f"to {experiment.spec.action_space}.\nPretrain in this run with --algo.pretrain-updates, or train that one "
            "again with --env or --spaces."
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        algorithm = experiment.algorithm(config.algo, experiment.spec, Backend(torch.device("cpu"), torch.float32))
    source_settings, run_settings = pretrained.algo.model_dump(mode="json"), config.algo.model_dump(mode="json")
    shared = pretrained.algo.network_settings(True) & run_settings.keys() & source_settings.keys()
    differing = {key: source_settings[key] for key in sorted(shared) if run_settings[key] != source_settings[key]}
    weights, must_match = transferable_weights(algorithm), list(_MUST_MATCH)
    if checkpoint and pretrained.brings_critics(config.algorithm, getattr(config.algo, "learner", None)):
        description, stored = "the policy and the other networks", read_weights(checkpoint, algorithm)
        if "temperature" in differing:  # a temperature that the user sets anew replaces the learned one
            weights = {name: tensor for name, tensor in weights.items() if "temperature" not in name.split(".")}
        reason = find_mismatch(weights, stored)
        must_match += _MUST_MATCH_FOR_CRITICS
        weights = {name: stored.get(name, tensor) for name, tensor in weights.items()}
    else:
        description, policy = "the policy alone", build_agent(info, tensors).policy
        reason = copy_policy(policy, algorithm.policy, pretrained.algorithm == config.algorithm)
        prefix = next(f"{name}." for name, part in algorithm.named_modules() if part is algorithm.policy)
        weights = {name: tensor for name, tensor in weights.items() if name.startswith(prefix)}
    mismatches = [f"its algo.{key} is {differing[key]}" for key in must_match if key in differing]
    if reason := reason or next(iter(mismatches), None):
        flags = [f"--algo.{key.replace('_', '-')} {value}" for key, value in differing.items()]
        trained = f"with {pretrained.algorithm}" + f" and {' '.join(flags)}" * bool(flags)
        fix = "Leave those settings out, and they are carried over." if flags else "Use that algorithm."
        raise UserError(f"--init-from {source} does not fit this run: {reason}.\nIt was trained {trained}. {fix}")
    arrays = {name: tensor.detach().numpy() for name, tensor in weights.items()}
    return tensor_file.encode(arrays, {"format": str(WEIGHTS_FORMAT)}), description


def read_initial(folder: RunFolder) -> tuple[TensorDict, int]:
    """Returns the weights that `initial_weights` made for this run, and their format."""
    try:
        arrays, metadata = tensor_file.read(folder.initial)
        tensor_file.require_checksum(metadata, version := int(metadata["format"]))
    except (OSError, KeyError, ValueError) as error:
        raise RunFailed(f"{folder.initial} is missing or damaged: {error}\nRestore it from a copy.") from error
    return {name: torch.tensor(array) for name, array in arrays.items()}, version


def _observation_settings(info: PolicyInfo, source: str) -> FlatSettings:
    stored = flatten(info.observation, source)
    return {key: value for key, value in stored.items() if key.partition(".")[0] in OBSERVATION_SETTINGS}


def _learner_checkpoint(source: str) -> Storage | None:
    """The learner's file in the newest intact checkpoint, if `source` is a run folder that has one."""
    if storage_at(source).is_file():
        return None
    folder = RunFolder.existing(source)
    intact = (each for each in reversed(Manifest.read(folder).checkpoints) if not each.damage(folder))
    return next((folder.checkpoints / each.name / LEARNER_FILE for each in intact), None)


def _space_difference(source_spec: Spec, run_spec: Spec) -> str | None:
    if list(source_spec.observation) != list(run_spec.observation):
        return f"it observes {', '.join(source_spec.observation)}, and not {', '.join(run_spec.observation)}"
    if source_spec.stack != run_spec.stack:
        return f"it sees stacks of {source_spec.stack}, and not of {run_spec.stack}"
    theirs, ours = ({**spec.observation, "the action": spec.action} for spec in (source_spec, run_spec))
    for name in ours:
        if _describe_array(theirs[name]) != _describe_array(ours[name]):
            return f"{name} is {_describe_array(theirs[name])} there, and {_describe_array(ours[name])} here"
    return None


def _has_similar_bounds(source: ArraySpec, run: ArraySpec) -> bool:
    differences = np.abs(np.array([source.low, source.high]) - [run.low, run.high])
    return bool((differences <= _BOUNDS_TOLERANCE * np.subtract(source.high, source.low)).all())


def _describe_array(field: ArraySpec) -> str:
    if field.discrete:
        return f"a choice among {field.choices}"
    if picture := field.picture:
        bounds = f" from {picture.black:g} to {picture.white:g}" * (field.kind == "depth")
        return f"a {field.kind} image{bounds} of the shape {field.shape}"
    return f"an array of the shape {field.shape}"
