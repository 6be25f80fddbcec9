"""The run or policy that `init_from` names, and its weights, checked against the run that is to start from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from volery.common import tensor_file
from volery.common.errors import RunFailed, UserError
from volery.common.secrets import REDACTED
from volery.common.settings import OBSERVATION_SETTINGS
from volery.common.spec import ArraySpec, Spec
from volery.common.storage import Storage
from volery.config.experiment import Experiment
from volery.config.keys import flatten
from volery.config.resolve import Pretrained
from volery.learner.backend.backend import Backend
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import TensorDict
from volery.learner.migration import WEIGHTS_FORMAT, read_weights
from volery.learner.transfer import copy_policy, misfit, transferable
from volery.runs.folder import RunFolder
from volery.runs.manifest import LEARNER_FILE, Manifest
from volery.runs.policies import algo_config, build_agent, open_policy
from volery.runs.trust import env_code_references, policy_code_references, refuse_untrusted

_UNSEEN_IN_SHAPES = (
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
_UNITS_OF_CRITICS = "normalize_rewards", "normalize_returns"


def read_pretrained(source: str, given: Mapping[str, Any], trust_code: bool) -> Pretrained:
    """`given` are the user's own settings, with dotted keys."""
    info, _ = open_policy(source, "latest", trust_code=True)
    stored = flatten(info.observation, source)
    observation = {key: value for key, value in stored.items() if key.partition(".")[0] in OBSERVATION_SETTINGS}
    wrappers = set() if "wrappers" in given else env_code_references(observation)
    if not trust_code:
        refuse_untrusted(Path(source).expanduser(), (info.code - policy_code_references(given)) | wrappers)
    if secret := next((each for each in wrappers if REDACTED in each.arguments), None):
        raise UserError(
            f"--init-from {source} leaves out a secret of the wrapper {secret.path}.\nGive --wrappers again."
        )
    return Pretrained(info.algorithm, algo_config(info), info.spec, observation, _checkpoint(source) is not None)


@with_torch_defaults
def initial_weights(experiment: Experiment, source: str) -> tuple[bytes, str]:
    """As a safetensors file, and what they are in words.

    From a run of the same algorithm the critics come too: new ones would undo the policy in its first updates.
    """
    config, pretrained = experiment.config, read_pretrained(source, {"wrappers": ()}, trust_code=True)
    if difference := _spaces_differ(pretrained.spec, experiment.spec):
        raise UserError(f"--init-from {source} does not fit {config.env}: {difference}.\nThe spaces must be alike.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        algorithm = experiment.algorithm(config.algo, experiment.spec, Backend(torch.device("cpu"), torch.float32))
    there, here = pretrained.algo.model_dump(mode="json"), config.algo.model_dump(mode="json")
    shared = pretrained.algo.network_settings(True) & here.keys() & there.keys()
    differing = {key: there[key] for key in sorted(shared) if here[key] != there[key]}
    weights, must_agree = transferable(algorithm), list(_UNSEEN_IN_SHAPES)
    if pretrained.brings_critics(config.algorithm, getattr(config.algo, "learner", None)):
        what, offered = "the policy and the other networks", read_weights(_checkpoint(source) or Path(), algorithm)
        # A temperature that is given anew is meant, and not the one that was learned.
        weights = {
            name: tensor for name, tensor in weights.items() if "temperature" not in differing.keys() & name.split(".")
        }
        reason = misfit(weights, offered)
        must_agree += _UNITS_OF_CRITICS
        weights = {name: offered.get(name, tensor) for name, tensor in weights.items()}
    else:
        what, policy = "the policy alone", build_agent(*open_policy(source, "latest", trust_code=True)).policy
        reason = copy_policy(policy, algorithm.policy, pretrained.algorithm == config.algorithm)
        prefix = next(f"{name}." for name, part in algorithm.named_modules() if part is algorithm.policy)
        weights = {name: tensor for name, tensor in weights.items() if name.startswith(prefix)}
    unseen = [f"its algo.{key} is {differing[key]}" for key in must_agree if key in differing]
    if reason := reason or next(iter(unseen), None):
        flags = [f"--algo.{key.replace('_', '-')} {value}" for key, value in differing.items()]
        trained = f"with {pretrained.algorithm}" + f" and {' '.join(flags)}" * bool(flags)
        way_out = "Leave those settings out, and they are carried over." if flags else "Go on with that algorithm."
        raise UserError(f"--init-from {source} does not fit this run: {reason}.\nIt was trained {trained}. {way_out}")
    arrays = {name: tensor.detach().numpy() for name, tensor in weights.items()}
    return tensor_file.encode(arrays, {"format": str(WEIGHTS_FORMAT)}), what


def read_initial(folder: RunFolder) -> tuple[TensorDict, int]:
    """What `initial_weights` gave, and its format."""
    try:
        arrays, metadata = tensor_file.read(folder.initial)
        tensor_file.require_checksum(metadata, version := int(metadata["format"]))
    except (OSError, KeyError, ValueError) as error:
        raise RunFailed(f"{folder.initial} is missing or damaged: {error}\nRestore it from a copy.") from error
    return {name: torch.tensor(array) for name, array in arrays.items()}, version


def _checkpoint(source: str) -> Storage | None:
    if Path(source).expanduser().is_file():
        return None
    folder = RunFolder.existing(source)
    intact = (each for each in reversed(Manifest.read(folder).checkpoints) if not each.damage(folder))
    return next((folder.checkpoints / each.name / LEARNER_FILE for each in intact), None)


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


def _form(field: ArraySpec) -> str:
    if field.discrete:
        return f"a choice among {field.choices}"
    if picture := field.picture:
        bounds = f" from {picture.black:g} to {picture.white:g}" * (field.kind == "depth")
        return f"a {field.kind} image{bounds} of the shape {field.shape}"
    return f"an array of the shape {field.shape}"
