"""`volery check`: what an environment is, what would train it, and what is wrong with it."""

import contextlib
import textwrap
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from volery.actors.env_factory import AnyVectorEnv, Env, EnvFactory, EnvInfo, single_spaces
from volery.actors.envs import make_envs
from volery.common import machine
from volery.common.errors import UserError, summarize_error
from volery.common.roles import seeded_rng
from volery.common.spec import MASK_COLUMN, random_actions
from volery.common.user_code import UserCodeExited
from volery.config.checks import experiment_warnings
from volery.config.experiment import Experiment
from volery.config.keys import FlatSettings
from volery.config.layers import given_layers, merged, validate, with_presets
from volery.config.memory.limits import check_memory
from volery.config.preprocessing import describe_preprocessing
from volery.config.resolve import experiment_for
from volery.config.schema import Config
from volery.config.sizing import actor_count, actors_needed
from volery.learner.algorithms import ALGORITHMS
from volery.replay_server.config import row_bytes
from volery.tools.check.autoreset import autoreset_findings
from volery.tools.check.findings import (
    FAILED,
    Finding,
    RandomRollout,
    gymnasium_findings,
    info_findings,
    random_rollout,
    seed_findings,
)

Line = tuple[str, str] | Finding
_WORKER_STEPS = 10


def check(given: Mapping[str, Any], file: str | None) -> Iterator[Line]:
    """Yields each line as soon as it is known, so that if the environment hangs, the output shows where."""
    settings = merged(given_layers(given, file))
    chosen = settings.get("algorithm")
    config = validate(with_presets(given if chosen else {"algorithm": "dqn", **given}, file), skip_algo=True)
    env_factory = config.env_factory
    env_info = env_factory.probe()
    spec = env_info.spec
    with contextlib.closing(_make_again(env_factory)) as env:
        yield "observations", str(single_spaces(env)[0])
        fitting, refusals = _try_algorithms(settings, env_info, [config.algorithm] if chosen else list(ALGORITHMS))
        first = next(iter(fitting.values()), None)
        spec, env_factory = (first.spec, first.env_factory) if first else (spec, env_factory)
        for line in describe_preprocessing(spec, first.config.algo.normalize_observations if first else True):
            yield "input", line
        yield "actions", spec.action_space
        if env_info.agents:
            yield "agents", f"up to {env_info.agents:,}, which share one policy"
        yield "replay", f"{row_bytes(spec):,} bytes a step"
        yield "algorithms", ", ".join(fitting) or "none"
        rollout = random_rollout(env, spec, env_info.time_limit, env_factory.reward_keys)
        yield from _rollout_lines(rollout, env_info, first)
        findings = [*rollout.findings.values(), *info_findings(rollout, env_factory)]
        if not any(finding.is_problem for finding in findings):
            findings += [
                *seed_findings(env, spec),
                *(autoreset_findings(env, spec) if isinstance(env, VectorEnv) else ()),
            ]
        # Gymnasium's checker would repeat a finding without the fix, and takes actions that a mask forbids.
        if not (findings or env_info.agents) and isinstance(env, gym.Env) and MASK_COLUMN not in spec.observation:
            findings += gymnasium_findings(env)

    if FAILED not in rollout.findings and config.runtime == "ray":
        try:
            yield "worker", _check_on_worker(config, env_info)
        except UserError as error:
            findings.append(Finding.from_message(str(error)))
    yield from findings
    for experiment in list(fitting.values())[:1]:
        yield from (Finding(warning, is_problem=False) for warning in experiment_warnings(experiment))
    algorithm = config.algorithm if chosen else "dqn" if spec.action.discrete else "sac"
    if algorithm in refusals:
        yield Finding.from_message(refusals[algorithm])
    elif chosen and not config.cluster:
        try:
            check_memory(fitting[algorithm])
        except UserError as error:
            yield Finding.from_message(str(error))


def _make_again(env_factory: EnvFactory) -> Env | AnyVectorEnv:
    try:
        return env_factory.make(1)
    except (UserError, UserCodeExited):
        raise
    except Exception as error:
        raise UserError(
            f"{env_factory.id} cannot be made again after one was closed: {summarize_error(error)}\n"
            "A run makes several. In close(), release what the environment holds, such as a port."
        ) from error


def _try_algorithms(
    settings: FlatSettings, env_info: EnvInfo, names: list[str]
) -> tuple[dict[str, Experiment], dict[str, str]]:
    """Returns the experiments of the algorithms that would start, and the error messages of the others."""
    fitting, refusals = {}, {}
    for name in names:
        try:
            fitting[name] = experiment_for(given_layers(settings | {"algorithm": name}), env_info)
        except UserError as error:
            refusals[name] = str(error)
    return fitting, refusals


def _rollout_lines(rollout: RandomRollout, env_info: EnvInfo, experiment: Experiment | None) -> Iterator[Line]:
    if not rollout.steps:
        return
    ended = (
        f"{len(rollout.lengths):,} ended, after a median of {median(rollout.lengths):,.0f} steps"
        if rollout.lengths
        else "none ended"
    )
    yield (
        "episodes",
        f"{ended}; " + (f"the time limit is {env_info.time_limit:,}" if env_info.time_limit else "no time limit"),
    )
    if np.isfinite(rollout.rewards).all():
        yield "rewards", "{:.3g} to {:.3g}, with random actions".format(*rollout.rewards)
    if rollout.info:
        yield (
            "info",
            textwrap.shorten(", ".join(key + " (no number)" * (not ok) for key, ok in rollout.info.items()), 200),
        )
    seconds = rollout.seconds / rollout.steps
    yield "speed", f"{1 / seconds:,.0f} steps/s, over {rollout.steps:,} steps"
    if experiment:
        count, needed = actor_count(experiment, seconds), actors_needed(experiment, seconds)
        more = f"; {needed} would keep the learner busy" if needed > count else ""
        yield (
            "actors",
            f"--actors.count {count} for {experiment.config.algorithm} on these {machine.cores()} cores{more}",
        )


def _check_on_worker(config: Config, env_info: EnvInfo) -> str:
    from volery.runtime.ray.cluster import call_on_worker

    host, failure = call_on_worker(config.cluster, _try_stepping, config.env_factory, env_info)
    if failure:
        raise UserError(
            f"it works here, but not in a Ray worker on {host}: {failure}\n"
            "Every process makes its own, so it may depend on nothing that only this one has."
        )
    return f"stepped by Ray on {host}"


def _try_stepping(env_factory: EnvFactory, env_info: EnvInfo) -> str | None:
    """Steps two environments at once, as every run has several. Returns what went wrong, if anything."""
    try:
        if not env_factory.probe().spec.ordered_like(env_info.spec).matches(env_info.spec):
            return "its spaces are different there."
        with contextlib.closing(make_envs(env_factory, env_info.spec, 2, first_index=1)) as envs:
            result = envs.reset(list(range(envs.count)))
            for step in range(_WORKER_STEPS):
                result = envs.step(random_actions(env_info.spec.action, result.obs, seeded_rng(step, "check")))
    except Exception as error:  # noqa: BLE001 (the user's code may raise anything)
        return str(error) if isinstance(error, UserError) else summarize_error(error)
    return None
