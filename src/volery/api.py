"""The Python interface: training, resuming and loading what was trained. The command line calls it too."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from volery.common.locations import AnyPath, locate, storage_at
from volery.common.metrics import require_episodes
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.runs.status import Status

if TYPE_CHECKING:
    from gymnasium import Space

    from volery.client.client import Client
    from volery.learner.translation.translator import Translator
    from volery.runs.loaded import LoadedPolicy
    from volery.tools.evaluate import Scores


def train(
    algorithm: str | type | None = None,
    env: str | Callable[..., Any] | None = None,
    *,
    run_dir: AnyPath | None = None,
    preset: str | Sequence[str] = (),
    config: str | os.PathLike[str] | None = None,
    resume_if_present: bool = False,
    trust_code: bool = False,
    **settings: Any,
) -> Status:
    """Train until the run finishes or is stopped, and return its last status.

    `settings` are the config keys, with a dict for each section: `steps=20_000, actors={"count": 4}`.
    They override the TOML file `config`, which overrides the presets.
    A class or function may be passed in place of its import path. `env` and `callback` may be any function, such as a
    lambda.
    `trust_code` lets the stored run, or the one that `init_from` names, run any code that it names.

    Raises UserError for wrong input, before anything starts, and RunFailed if the run cannot go on.
    """
    from volery.runs.experiments import job_name, new_experiment, repeated_experiment, without_spaces
    from volery.runtime.simulator import building_once
    from volery.supervisor.start import start_run

    named = {"algorithm": algorithm, "env": env, "presets": [preset] if isinstance(preset, str) else list(preset)}
    settings |= {key: value for key, value in named.items() if value}
    folder = RunFolder.at(run_dir) if run_dir else None
    with _naming_objects(settings) as settings, building_once():
        if resume_if_present and not folder:
            folder = RunFolder.named(job_name(settings, config, trust_code))
        if resume_if_present and folder and folder.holds_run:
            return start_run(repeated_experiment(settings, config, folder, trust_code), folder, may_resume=True)
        if (draft := without_spaces(settings, config)) and draft.listen:
            from volery.supervisor.first_client import wait_for_first_client

            experiment, folder = wait_for_first_client(
                draft, folder, lambda spaces: new_experiment(settings | {"spaces": spaces}, config, trust_code)
            )
        else:
            experiment = new_experiment(settings, config, trust_code)
        return start_run(experiment, folder, may_resume=resume_if_present)


def resume(run_dir: AnyPath, *, trust_code: bool = False, **settings: Any) -> Status:
    """Continue a run, however it ended, and return its last status.

    `settings` are as for `train`, but only those that may change on a resume: see `volery resume --help`.
    An `env` or a `callback` that has no import path must be given again.
    """
    from volery.runs.experiments import script_env, stored_experiment
    from volery.runtime.simulator import building_once
    from volery.supervisor.start import start_run

    if Manifest.read(folder := RunFolder.existing(run_dir), kind=None).kind == "translator":
        from volery.translation.start import resume_translation

        return resume_translation(folder, settings)
    with _naming_objects(settings, script_env(folder)) as settings, building_once():
        return start_run(stored_experiment(folder, settings, trust_code), folder, may_resume=True)


def evaluate(
    path: AnyPath,
    env: str | Callable[..., Any] | None = None,
    episodes: int | None = None,
    seed: int = 0,
    *,
    policy: Literal["latest", "best"] | int = "latest",
    stochastic: bool = False,
    max_episode_steps: int | None = None,
    video: AnyPath | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> "Scores":
    """Score the policy of a run folder or an export, and return the fields of `volery eval --json`.

    By default it plays the run's own evaluation. `settings` may be `env_kwargs` and `pixels={"translator": ...}`.
    """
    require_episodes(episodes)
    if not storage_at(path).is_file():
        RunFolder.existing(path)  # before the slow imports
    from volery.actors.video import SUFFIXES
    from volery.runs.outputs import output_path
    from volery.runtime.simulator import building_once
    from volery.tools.evaluate import evaluate
    from volery.tools.players import open_player

    named = {"env": env, "eval.max_episode_steps": max_episode_steps}
    file = None if video is None else output_path(video, *SUFFIXES)
    with (
        _naming_objects(settings | {key: value for key, value in named.items() if value is not None}) as changes,
        contextlib.nullcontext() if video else building_once(for_training=False),
    ):
        player = open_player(path, str(policy), trust_code, changes)
        return evaluate(player.stochastic() if stochastic else player, episodes, seed, file)


def _naming_objects(
    settings: dict[str, Any], stored_env: str | None = None
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    from volery.common.python_objects import naming_objects
    from volery.config.keys import flatten

    return naming_objects(flatten(settings, "the command"), stored_env)


def load_policy(
    path: AnyPath, which: Literal["latest", "best"] | int = "latest", *, trust_code: bool = False
) -> "LoadedPolicy":
    """Load the policy of a run folder, or an exported one. Neither Ray nor the environment is imported."""
    from volery.runs.loaded import LoadedPolicy

    return LoadedPolicy(locate(path), str(which), trust_code)


def connect(
    address: str,
    token: str,
    observation_space: "Space[Any]",
    action_space: "Space[Any]",
    *,
    buffer_bytes: int = 256_000_000,
    timeout_seconds: float = 300.0,
    trust_code: bool = False,
) -> "Client":
    """Join the run that listens at `address`, and return once its policy has arrived. Use it in a `with` block.

    `token` is the text of the file token in the run's folder. `buffer_bytes` bounds the steps that are held until the
    run acknowledges them. `timeout_seconds` is how long connecting and closing wait for a run that does not answer.
    `trust_code` lets the run's policy use any algorithm or network that it names.
    """
    from volery.client.client import Client

    return Client(address, token, observation_space, action_space, buffer_bytes, timeout_seconds, trust_code)


def translate(source: AnyPath, target: AnyPath, *, run_dir: AnyPath | None = None, **settings: Any) -> Status:
    """Train a translator from the look of one set of pictures to that of another, and return its last status.

    `settings` are those of `volery translate --help`: `paired=True, steps=2_000`. It raises like `train`.
    """
    from volery.translation.start import start_translation

    return start_translation(
        {"source": source, "target": target} | settings, RunFolder.at(run_dir) if run_dir else None
    )


def load_translator(path: AnyPath, *, reverse: bool = False, device: str = "auto") -> "Translator":
    """Load the translator of a run folder or file, as a function of uint8 [height, width, 3] or of a batch of those."""
    from volery.learner.backend.hardware import resolve_device
    from volery.learner.translation.translator import Translator
    from volery.runs.translators import translator_file

    return Translator(translator_file(path), reverse, resolve_device(device))
