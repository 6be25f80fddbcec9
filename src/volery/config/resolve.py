"""Turning the user's settings into a checked experiment.

The sources, from lowest to highest priority: defaults, presets, the run that `init_from` names, the stored run, the
config file, and flags.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from volery.actors.env_factory import EnvInfo
from volery.actors.measure import step_seconds
from volery.actors.spaces import spec_from_spaces
from volery.common.image import SMALLEST_IMAGE
from volery.common.ray_job import job_working_dir
from volery.common.registration import PATH_ARGUMENTS
from volery.common.spec import Spec
from volery.common.user_code import import_path_of
from volery.config.checks import build_experiment
from volery.config.experiment import Experiment
from volery.config.keys import FlatSettings, fields, flatten, section
from volery.config.layers import (
    SettingLayers,
    SettingsLayer,
    given_keys,
    given_layers,
    merged,
    preset_layers,
    preset_names,
    validate,
)
from volery.config.probing import PROBE, colocated_settings, settings_without_env
from volery.config.regimes import regime_for
from volery.config.schema import Config
from volery.config.sizing import actor_count
from volery.config.stored import kept_settings
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import config_type, find_algorithm
from volery.replay_server.config import default_capacity


@dataclass(frozen=True)
class PretrainedSettings:
    """What is known about the run or policy that `init_from` names."""

    algorithm: str
    algo: AlgorithmConfig
    spec: Spec
    observation: FlatSettings
    """Its `OBSERVATION_SETTINGS`, as far as they are known."""
    has_checkpoint: bool

    def brings_critics(self, algorithm: str, learner: str | None) -> bool:
        """Whether its critics can be loaded too, which needs a checkpoint of the same algorithm."""
        return self.has_checkpoint and (algorithm, learner) == (self.algorithm, getattr(self.algo, "learner", None))

    def algo_settings(self, algo_type: type[AlgorithmConfig], with_critics: bool) -> FlatSettings:
        """Its network settings that `algo_type` has too, plus the defaults that suit an already trained policy."""
        stored = self.algo.model_dump(mode="json")
        names = self.algo.network_settings(with_critics) & algo_type.network_settings(with_critics) & stored.keys()
        values = {name: stored[name] for name in sorted(names) if not algo_type.model_fields[name].exclude}
        if values.get("encoder") == "auto" and self.algo.usual_encoder != algo_type.usual_encoder and self.spec.images:
            name, shape = next(iter(self.algo.augmentation(self.spec).shapes.items()))
            values["encoder"] = self.algo.encoder_name(self.spec, name, shape)
        values |= algo_type.defaults_when_pretrained(with_critics)
        return {f"algo.{name}": value for name, value in values.items()}


def resolve(
    settings: Mapping[str, Any],
    file: str | os.PathLike[str] | None = None,
    stored: Config | None = None,
    pretrained: PretrainedSettings | None = None,
) -> Experiment:
    """Returns the checked experiment, with its number of actors. `stored` is the config of the run to continue."""
    experiment = experiment_for(given_layers(settings, file), stored=stored, pretrained=pretrained)
    config = experiment.config
    # An inline run keeps the fixed default, as its results must depend on the seed alone.
    is_fixed = config.runtime == "inline" or not experiment.regime.collects_steps or config.algo.depends_on_actor_count
    if is_fixed or "count" in config.actors.model_fields_set or (seconds := step_seconds(config.env_factory)) is None:
        return experiment
    return replace(experiment, config=config.with_actors(actor_count(experiment, seconds)))


def experiment_for(
    given: SettingLayers,
    env_info: EnvInfo | None = None,
    stored: Config | None = None,
    pretrained: PretrainedSettings | None = None,
) -> Experiment:
    """Builds the experiment in stages, as some defaults and the algo section depend on the environment's spaces."""
    draft = _Draft(given, stored, preset_layers(given), dict(pretrained.observation) if pretrained else {})
    config = validate(draft.layers, skip_algo=True)
    env_info = env_info or PROBE.get()(config)
    layout_defaults, draft.fixed = colocated_settings(config, env_info, given_keys(given))
    draft.fixed |= _absolute_paths(config, env_info.registered) | settings_without_env(config, given_keys(given))
    learner = _inner_learner(config.algorithm, draft, env_info.spec)
    draft.presets = preset_layers(given, learner)
    actors = validate(draft.layers, skip_algo=True).actors
    draft.presets = preset_layers(given, learner, actors.count * actors.envs)
    if pretrained:
        if not type(pretrained.algo).model_fields["network"].exclude:
            draft.carried |= {"algo.network": pretrained.algo.network}  # which has settings of its own
        algo_type = _algo_defaults(config.algorithm, draft.layers, env_info.spec)[0]
        draft.carried |= pretrained.algo_settings(algo_type, pretrained.brings_critics(config.algorithm, learner))

    draft.defaults = layout_defaults | _image_defaults(config.algorithm, draft.layers, env_info.spec)
    draft.defaults |= {"eval.video": "final"} if config.track and not env_info.is_tensor_env else {}
    spec = spec_from_spaces(*env_info.spaces, validate(draft.layers, skip_algo=True).pixels)
    spec = spec.ordered_like(pretrained.spec) if pretrained else spec
    draft.presets = preset_layers(given, learner, actors.count * actors.envs, bool(spec.images))
    algo_type, algo_defaults = _algo_defaults(config.algorithm, draft.layers, spec)
    draft.defaults |= algo_defaults
    draft.defaults |= _dependent_defaults(validate(draft.layers), spec)
    return replace(
        build_experiment(validate(draft.layers), replace(env_info, spec=spec)),
        carried=draft.changed_by_init_from(algo_type),
    )


@dataclass
class _Draft:
    """The sources of settings, some of which are known only once others have been read."""

    given: SettingLayers
    stored: Config | None
    presets: SettingLayers
    carried: FlatSettings
    """The settings carried over from the run that `init_from` names."""
    defaults: FlatSettings = field(default_factory=dict)
    fixed: FlatSettings = field(default_factory=dict)
    """The settings that the environment and the layout decide, whatever a preset says."""

    @property
    def layers(self) -> SettingLayers:
        kept = kept_settings(self.stored, self.presets) if self.stored else {}
        preset_list = {"presets": kept.get("presets", preset_names(self.presets))}
        below = [
            SettingsLayer(self.defaults),
            *self.presets,
            SettingsLayer(self.carried, "the run that --init-from names"),
        ]
        return [*below, SettingsLayer(kept, "the stored run"), *self.given, SettingsLayer(self.fixed | preset_list)]

    def changed_by_init_from(self, algo_type: type[AlgorithmConfig]) -> FlatSettings:
        """The carried settings that would have had another value."""
        without_init_from = {
            key: each.get_default(call_default_factory=True) for key, each in fields(algo_type).items()
        }
        without_init_from |= self.defaults | merged(self.presets)
        in_effect = {key: value for key, value in self.carried.items() if key not in given_keys(self.given)}
        return {key: value for key, value in in_effect.items() if (value or None) != (without_init_from[key] or None)}


def _absolute_paths(config: Config, registered: str | None) -> FlatSettings:
    """So that a resume in another directory reads the same files. A Ray job's own directory does not last."""
    names = () if job_working_dir() else PATH_ARGUMENTS.get(registered or "", ())
    paths = {name: str(Path(str(x)).expanduser().absolute()) for name, x in config.env_kwargs.items() if name in names}
    return {"env_kwargs": config.env_kwargs | paths} if paths else {}


def _inner_learner(algorithm: str, draft: _Draft, spec: Spec) -> str | None:
    """The algorithm that an imitation method trains its policy with."""
    if not find_algorithm(algorithm).learners():
        return None
    return str((_algo_defaults(algorithm, draft.layers, spec)[1] | merged(draft.layers))["algo.learner"]).lower()


def _dependent_defaults(config: Config, spec: Spec) -> FlatSettings:
    """The defaults that follow from other settings."""
    regime, algo = regime_for(config), config.algo
    defaults = {"replay.capacity": regime.default_capacity(default_capacity(spec)), **regime.default_settings}
    if (config.may_have_interventions or algo.pretrain_updates) and "algo.demo_share" in fields(type(algo)):
        defaults["algo.demo_share"] = 0.5
    return defaults | ({"algo.n_step": 1} if algo.her else {})


def _algo_defaults(algorithm: str, layers: SettingLayers, spec: Spec) -> tuple[type[AlgorithmConfig], FlatSettings]:
    """Returns the algorithm's config type, which the settings may select, and its defaults for these spaces."""
    given = section(merged(layers), "algo")
    given |= {"network": import_path_of(given.get("network"))}
    algo_type = config_type(algorithm, config_type(algorithm, given).defaults_for(spec) | given)
    return algo_type, flatten({"algo": algo_type.defaults_for(spec)}, "")


def _image_defaults(algorithm: str, layers: SettingLayers, spec: Spec) -> FlatSettings:
    """Treats small grids as images too, if the algorithm or its settings need an image and there is no other."""
    algo = section(merged(layers), "algo")
    needs_image = (
        find_algorithm(algorithm).Config.made_for_images
        or str(algo.get("encoder", "auto")).lower() != "auto"
        or str(algo.get("augment") or "none").lower() != "none"
    )
    is_wanted = algo.get("network") or algo.get("per_key") or (needs_image and not spec.images)
    return {"pixels.smallest_image": SMALLEST_IMAGE} if is_wanted else {}
