"""The weights that `init_from` names, checked against the run that is to start from them."""

from pathlib import Path

import safetensors.torch
import torch

from volery.common.errors import UserError
from volery.common.spec import Field, Spec
from volery.config.experiment import Experiment
from volery.learner.backend.backend import Backend
from volery.learner.batch import Tree
from volery.learner.networks.mlp import ActorCriticNetworkConfig
from volery.learner.transfer import misfit, transferable
from volery.runs.folder import RunFolder, policy_file
from volery.runs.manifest import LEARNER_FILE, Manifest
from volery.runs.policies import PolicyInfo, read_policy

_SHAPING = {*ActorCriticNetworkConfig.model_fields, "dueling", "noisy", "categorical", "atoms"}
_SHAPING |= {"memory_units", "critic", "learner"}
_SHAPING -= {"augment", "augment_targets", "augment_acting"}
_UNSEEN_IN_SHAPES = "activation", "network", "normalize_observations", "layer_norm", "depth", "noisy", "dueling"


def initial_weights(experiment: Experiment, source: str) -> tuple[bytes, str]:
    """As a safetensors file, and what they are in words.

    From a run of the same algorithm the critics come too: new ones would undo the policy in its first updates.
    """
    config = experiment.config
    info, policy = read_policy(policy_file(source, "latest"))
    if difference := _spaces_differ(info.spec, experiment.spec):
        raise UserError(f"--init-from {source} does not fit {config.env}: {difference}.\nThe spaces must be alike.")
    with torch.random.fork_rng(devices=[]):
        backend = Backend(torch.device("cpu"), torch.float32)
        needed = transferable(algorithm := experiment.algorithm(config.algo, experiment.spec, backend))
    offered = _checkpoint(source) if info.algorithm == config.algorithm else None
    what = "the policy and the other networks"
    if offered is None:
        prefix = next(f"{name}." for name, part in algorithm.named_modules() if part is algorithm.policy)
        needed = {name: tensor for name, tensor in needed.items() if name.startswith(prefix)}
        offered, what = {prefix + name: torch.tensor(array) for name, array in policy.items()}, "the policy alone"

    settings = _settings_differ(info, config.algo.model_dump(mode="json"))
    unseen = [f"its algo.{key} is {settings[key]}" for key in _UNSEEN_IN_SHAPES if key in settings]
    if reason := misfit(needed, offered) or next(iter(unseen), None):
        flags = [f"--algo.{key.replace('_', '-')} {value}" for key, value in settings.items()]
        trained = f"with {info.algorithm}" + f" and {' '.join(flags)}" * bool(flags)
        raise UserError(f"--init-from {source} does not fit this run: {reason}.\nIt was trained {trained}.")
    return safetensors.torch.save({name: offered[name].clone() for name in needed}, {"format": "1"}), what


def _checkpoint(source: str) -> Tree | None:
    if Path(source).expanduser().is_file():
        return None
    folder = RunFolder.existing(source)
    intact = (each for each in reversed(Manifest.read(folder).checkpoints) if not each.damage(folder))
    newest = next(intact, None)
    return safetensors.torch.load_file(folder.checkpoints / newest.name / LEARNER_FILE) if newest else None


def _settings_differ(info: PolicyInfo, here: dict[str, object]) -> dict[str, object]:
    there = {"critic": "separate"} | info.algo  # as good as a policy that was trained with none
    return {key: value for key, value in there.items() if key in _SHAPING and here.get(key, value) != value}


def _spaces_differ(there: Spec, here: Spec) -> str | None:
    if list(there.observation) != list(here.observation):
        return f"it observes {', '.join(there.observation)}, and not {', '.join(here.observation)}"
    if there.stack != here.stack:
        return f"it sees stacks of {there.stack}, and not of {here.stack}"
    theirs, ours = ({**spec.observation, "the action": spec.action} for spec in (there, here))
    for name in ours:
        if _form(theirs[name]) != _form(ours[name]):
            return f"{name} is {_form(theirs[name])} there, and {_form(ours[name])} here"
    return None


def _form(field: Field) -> str:
    if field.discrete:
        return f"a choice among {field.choices}"
    if picture := field.picture:
        bounds = f" from {picture.black:g} to {picture.white:g}" * (field.kind == "depth")
        return f"a {field.kind} image{bounds} of the shape {field.shape}"
    return f"an array of the shape {field.shape}"
