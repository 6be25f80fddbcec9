"""Config keys as flags, and their help: `--algo.batch-size 64` sets `algo.batch_size`."""

import argparse
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from volery.common.errors import UserError

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from volery.learner.algorithm_config import AlgorithmConfig

Options = argparse.Namespace
Settings = dict[str, Any]

COMMON_KEYS = (
    *("env", "demos", "steps", "seed", "actors.count", "algo.learner"),
    *("algo.learning_rate", "algo.policy_learning_rate", "algo.critic_learning_rate"),
    *("algo.discriminator_learning_rate", "algo.renderer_learning_rate", "algo.batch_size", "algo.discount"),
    *("algo.updates_per_step", "algo.round_steps", "algo.width", "eval.every", "learner.device"),
    *("algo.epochs", "algo.entropy_weight", "algo.jumps", "algo.epsilon_steps", "algo.depth"),
    *("eval.episodes", "runtime", "algo.warmup_steps", "init_from"),
)
"""The settings that people change most. `--help` shows the first `MAX_COMMON_KEYS` that apply to the algorithm."""
MAX_COMMON_KEYS = 12
_HIDDEN_KEYS = {"format", "algorithm", "presets"}  # Volery sets the first, and the others are ALGO and --preset


def split(arguments: Sequence[str], command_flags: Sequence[str]) -> tuple[list[str], Settings]:
    """Returns the arguments for the command's parser, and the other flags as settings. A flag alone means true."""
    for_parser: list[str] = []
    settings: Settings = {}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, has_value, value = argument.partition("=")
        if not flag.startswith("--"):
            for_parser.append(argument)
        elif flag.replace("_", "-") in command_flags:
            for_parser.append(flag.replace("_", "-") + has_value + value)
        elif flag == "--":
            raise UserError("a flag has no name.")
        else:
            takes_next = not has_value and rest and not rest[0].startswith("--")
            settings[flag[2:].replace("-", "_").lower()] = value if has_value else rest.pop(0) if takes_next else True
    return for_parser, settings


def describe_common(algorithm: str | None, given: Settings) -> str:
    """The help for the most common settings, and for those that the user's own algorithm or network declares."""
    from volery.config.keys import fields

    known = fields(algo_type := _algo_type(algorithm, given))
    unused = _unused_keys(algorithm, algo_type)
    common = [key for key in COMMON_KEYS if key in known and key not in unused][:MAX_COMMON_KEYS]
    user_classes = (cls for cls in algo_type.__mro__ if cls.__module__.partition(".")[0] != "volery")
    declared = {f"algo.{name}" for cls in user_classes for name in inspect.get_annotations(cls)} - set(common)
    return _format_groups(
        {
            "common settings": {key: known[key] for key in common},
            "settings of your algorithm or network": {key: known[key] for key in known if key in declared},
        }
    )


def describe_all(algorithm: str | None, given: Settings, include: Callable[[str], bool] = lambda _: True) -> str:
    """The help for every setting that `include` accepts, grouped by section."""
    from volery.config.keys import fields

    groups: dict[str, dict[str, FieldInfo]] = {}
    for key, field in fields(_algo_type(algorithm, given)).items():
        if include(key) and key not in _HIDDEN_KEYS:
            groups.setdefault(f"{key.rpartition('.')[0] or 'general'} settings", {})[key] = field
    return _format_groups(groups)


def describe_translation() -> str:
    from volery.translation.config import translation_fields

    unpaired, paired = translation_fields("cyclegan"), translation_fields("pix2pix")
    return _format_groups(
        {
            "settings": {key: field for key, field in unpaired.items() if key in paired},
            "settings of CycleGAN": {key: field for key, field in unpaired.items() if key not in paired},
            "settings of pix2pix (--paired)": {key: field for key, field in paired.items() if key not in unpaired},
        }
    )


def _algo_type(algorithm: str | None, given: Settings) -> "type[AlgorithmConfig]":
    from volery.config.keys import section
    from volery.learner.algorithm_config import AlgorithmConfig
    from volery.learner.algorithms import config_type, normalize_algorithm_name

    return config_type(normalize_algorithm_name(algorithm), section(given, "algo")) if algorithm else AlgorithmConfig


def _unused_keys(algorithm: str | None, algo_type: "type[AlgorithmConfig]") -> set[str]:
    """Every run has `demos` and `actors.count`, but only imitation needs the first, and offline runs have no actors."""
    from volery.config.regimes import regime_for
    from volery.config.schema import Config
    from volery.learner.algorithms import find_algorithm, normalize_algorithm_name

    defaults: dict[str, Any] = {"algo": algo_type.model_construct()}
    if not regime_for(Config.model_construct(**defaults)).collects_steps:
        return {"actors.count"}
    return set() if algorithm and find_algorithm(normalize_algorithm_name(algorithm)).learners() else {"demos"}


def _format_groups(groups: Mapping[str, Mapping[str, "FieldInfo"]]) -> str:
    return "\n\n".join(
        "\n".join([f"{title}:", *(_format_setting(key, field) for key, field in group.items())])
        for title, group in groups.items()
        if group
    )


def _format_setting(key: str, field: "FieldInfo") -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    default = f"  (default: {str(field.default).lower()})" if isinstance(field.default, int | float | str) else ""
    description = textwrap.wrap(field.description or "", 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return "\n".join([f"  --{key.replace('_', '-')} {'|'.join(choices) or 'VALUE'}{default}", *description])
