"""A stored policy, a run's or an export, together with the environment to play it in."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from volery.actors.env_factory import EnvFactory
from volery.actors.evaluator import Evaluation, EvaluationSettings
from volery.actors.step_result import BatchedEnvs
from volery.common.agent import Controller
from volery.common.errors import UserError
from volery.common.locations import AnyPath, Location, locate, storage_at
from volery.common.metrics import DEFAULT_MAX_EPISODE_STEPS
from volery.common.spec import Spec
from volery.common.storage import Readable
from volery.config.keys import flatten, read_toml
from volery.config.layers import SettingsLayer, validate
from volery.config.schema import NO_ENV
from volery.runs.experiments import stored_experiment
from volery.runs.export_format import ExportDescription
from volery.runs.fingerprint import fingerprint
from volery.runs.folder import RunFolder
from volery.runs.loaded import OnnxAgent
from volery.runs.policies import build_agent, open_policy
from volery.runs.starts import changed_code
from volery.runs.translators import describe_translation, translator_file, with_translator
from volery.runs.trust import env_code_references, refuse_untrusted
from volery.telemetry.terminal import print_message

_EXPORT_EPISODES, _AFTER_ANY_SCHEDULE = 10, 10**15
_CHANGEABLE = {
    "env",
    "env_kwargs",
    "wrappers",
    "eval.max_episode_steps",
    "pixels.translator",
    "pixels.reverse_translator",
}


@dataclass(frozen=True)
class Player:
    """All that is needed to play a policy's episodes."""

    agent: Controller
    updates: int
    env_factory: EnvFactory
    spec: Spec
    settings: EvaluationSettings
    episodes: int = _EXPORT_EPISODES
    """How many to play unless told otherwise."""
    max_envs: int = 1
    has_fixed_envs: bool = False
    trained_steps: int = _AFTER_ANY_SCHEDULE
    translator: Readable | None = None

    def envs_for(self, episodes: int) -> int:
        return self.max_envs if self.has_fixed_envs else min(self.max_envs, episodes)

    def translated(self, envs: BatchedEnvs) -> BatchedEnvs:
        return with_translator(envs, self.spec, self.env_factory.pixels, self.translator) if self.translator else envs

    def stochastic(self) -> "Player":
        if isinstance(self.agent, OnnxAgent):
            raise UserError(
                "an ONNX export has only deterministic actions. For --stochastic, use the run or its policy."
            )
        return replace(self, settings=replace(self.settings, exploring_at=self.trained_steps))

    def play(self, envs: BatchedEnvs, episodes: int, seed: int) -> Evaluation:
        evaluation = Evaluation(self.settings, envs, self.agent, episodes, seed)
        while not evaluation.finished:
            evaluation.step()
        return evaluation


def open_player(
    path: AnyPath, which: str = "latest", trust_code: bool = False, changes: Mapping[str, Any] | None = None
) -> Player:
    """`changes` replace the stored `env`, `env_kwargs`, translator or `eval.max_episode_steps`."""
    if unknown := (changes or {}).keys() - _CHANGEABLE:
        raise UserError(f"an evaluation has no setting {min(unknown)}. It takes {', '.join(sorted(_CHANGEABLE))}.")
    if storage_at(file := locate(path)).is_file():
        if which != "latest":
            raise UserError(f"{path} is one policy, so --policy cannot choose another.")
        return _of_export(file, trust_code, changes or {})
    return _of_run(RunFolder.existing(path), which, trust_code, changes or {})


def _of_run(folder: RunFolder, which: str, trust_code: bool, changes: Mapping[str, Any]) -> Player:
    info, tensors = open_policy(folder.path, which, trust_code)
    experiment = stored_experiment(folder, None, trust_code, changes)
    config = experiment.config
    other = config.pixels.translator if "pixels.translator" in changes else None
    is_own_env = "env" not in changes and config.env == read_toml(folder.config)["env"]
    if is_own_env and (changed := changed_code(folder, fingerprint(experiment))):
        warning = f"warning: the code of {', '.join(changed)} has changed since {folder} was trained"
        print_message(warning, is_problem=True)
    if config.pixels.translator and not other:
        note = f"{describe_translation(config.pixels)} (to leave it out: --pixels.translator none)"
        print_message(note, is_problem=True)
    return Player(
        build_agent(info, tensors),
        info.updates,
        experiment.env_factory,
        experiment.spec,
        experiment.evaluation_settings,
        config.eval.episodes,
        experiment.evaluation_envs(config.actors.envs),
        experiment.evaluates_in_training_envs,
        config.steps,
        translator_file(other) if other else folder.translator,
    )


def _of_export(file: Location, trust_code: bool, changes: Mapping[str, Any]) -> Player:
    agent: Controller
    description: ExportDescription | None = None
    if file.suffix.lower() == ".onnx":
        agent = onnx = OnnxAgent(file)
        description = onnx.description
        updates, spec, observation = description.updates, description.spec, {}
    else:
        info, tensors = open_policy(file, "latest", trust_code)
        agent, updates, spec, observation = build_agent(info, tensors), info.updates, info.spec, info.observation
        with contextlib.suppress(OSError, ValidationError):
            description = ExportDescription.model_validate_json(storage_at(file.with_suffix(".json")).read_bytes())
    stored = _env_settings(file, description, changes) | flatten(observation, str(file))
    if not trust_code:
        refuse_untrusted(file, env_code_references(stored | dict(changes)) - env_code_references(changes))
    config = validate([SettingsLayer({"algorithm": "sac"} | stored), SettingsLayer(dict(changes))], skip_algo=True)
    env_info = (factory := config.env_factory).probe()
    found = env_info.spec.without(env_info.spec.observation.keys() - spec.observation.keys())  # the privileged parts
    if not (spec.can_play_in(found) if stored.get("env") == NO_ENV else found.stored_like(spec).matches(spec)):
        raise UserError(f"{config.env} does not have the spaces that {file} was trained on.")
    limit = config.eval.max_episode_steps or env_info.time_limit
    settings = EvaluationSettings(
        config.env, spec.action, limit or DEFAULT_MAX_EPISODE_STEPS, 0.0, not limit, (), env_info.agents or 1
    )
    other = config.pixels.translator if "pixels.translator" in changes else None  # the file must not name a bucket
    translator = translator_file(other) if other else None
    if isinstance(agent, OnnxAgent):  # which prepares the observations itself
        if translator:
            raise UserError("a translator takes prepared frames, so it cannot be used with an ONNX export.")
        spec = spec.raw
    return Player(agent, updates, factory, spec, settings, translator=translator)


def _env_settings(file: Location, description: ExportDescription | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    if "env" not in changes and (description is None or description.outside.get("env") == NO_ENV):
        raise UserError(f"{file} does not name an environment. Add --env ID.")
    if description is None:
        return {}
    outside = description.outside
    if "env" not in changes and "env_kwargs" not in changes and (names := outside.get("env_kwargs")):
        raise UserError(
            f"{file} was trained with env_kwargs, whose values an export does not hold: {json.dumps(names)}\n"
            "Give them with --env-kwargs."
        )
    before = {"wrappers": outside.get("wrappers", ()), "pixels.action_repeat": outside.get("action_repeat", 1)}
    return {"env": outside.get("env")} | (flatten(description.observation, str(file)) or before)
