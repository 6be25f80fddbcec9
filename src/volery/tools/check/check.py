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
from volery.config.experiment import Experiment, actor_count, actors_needed, describe_preprocessing
from volery.config.keys import FlatSettings
from volery.config.layers import given_layers, merged, validate, with_presets
from volery.config.memory.limits import check_memory
from volery.config.resolve import experiment_for
from volery.config.schema import Config
from volery.learner.algorithms import ALGORITHMS
from volery.replay_server.config import row_bytes
from volery.tools.check.autoreset import autoreset
from volery.tools.check.findings import Finding, RandomRollout, by_gymnasium, info_findings, play, seeding

Line = tuple[str, str] | Finding
_WORKER_STEPS = 10


def check(given: Mapping[str, Any], file: str | None) -> Iterator[Line]:
    """Each line as soon as it is known, so that a hang shows where it is."""
    settings = merged(given_layers(given, file))
    chosen = settings.get("algorithm")
    config = validate(with_presets(given if chosen else {"algorithm": "dqn", **given}, file), skip_algo=True)
    source = config.env_factory
    facts = source.probe()
    spec = facts.spec
    with contextlib.closing(_second(source)) as env:
        yield "observations", str(single_spaces(env)[0])
        fitting, refusals = _fitting(settings, facts, [config.algorithm] if chosen else list(ALGORITHMS))
        first = next(iter(fitting.values()), None)
        spec, source = (first.spec, first.env_factory) if first else (spec, source)
        for line in describe_preprocessing(spec, first.config.algo.normalize_observations if first else True):
            yield "input", line
        yield "actions", spec.action_space
        yield "replay", f"{row_bytes(spec):,} bytes a step"
        yield "algorithms", ", ".join(fitting) or "none"
        played = play(env, spec, facts.time_limit, source.reward_keys)
        yield from _measured(played, facts, first)
        findings = [*played.findings.values(), *info_findings(played, source)]
        if not any(finding.is_problem for finding in findings):
            findings += [*seeding(env, spec), *(autoreset(env, spec) if isinstance(env, VectorEnv) else ())]
        # Its checker would repeat a finding without the fix, and takes actions that a mask forbids.
        if not findings and isinstance(env, gym.Env) and MASK_COLUMN not in spec.observation:
            findings += by_gymnasium(env)

    if "failed" not in played.findings and config.runtime == "ray":
        try:
            yield "worker", _on_a_worker(config, facts)
        except UserError as error:
            findings.append(Finding.of(str(error)))
    yield from findings
    for experiment in list(fitting.values())[:1]:
        yield from (Finding(warning, is_problem=False) for warning in experiment_warnings(experiment))
    usual = config.algorithm if chosen else "dqn" if spec.action.discrete else "sac"
    if usual in refusals:
        yield Finding.of(refusals[usual])
    elif chosen and not config.cluster:
        try:
            check_memory(fitting[usual])
        except UserError as error:
            yield Finding.of(str(error))


def _second(source: EnvFactory) -> Env | AnyVectorEnv:
    try:
        return source.make(1)
    except (UserError, UserCodeExited):
        raise
    except Exception as error:
        raise UserError(
            f"{source.id} cannot be made again after one was closed: {summarize_error(error)}\n"
            "A run makes several. Give up in close() what the first one holds, such as a port."
        ) from error


def _fitting(settings: FlatSettings, facts: EnvInfo, names: list[str]) -> tuple[dict[str, Experiment], dict[str, str]]:
    """Those algorithms that would start, and what the others say."""
    fitting, refusals = {}, {}
    for name in names:
        try:
            fitting[name] = experiment_for(given_layers(settings | {"algorithm": name}), facts)
        except UserError as error:
            refusals[name] = str(error)
    return fitting, refusals


def _measured(played: RandomRollout, facts: EnvInfo, experiment: Experiment | None) -> Iterator[Line]:
    if not played.steps:
        return
    ended = (
        f"{len(played.lengths):,} ended, after a median of {median(played.lengths):,.0f} steps"
        if played.lengths
        else "none ended"
    )
    yield (
        "episodes",
        f"{ended}; " + (f"the time limit is {facts.time_limit:,}" if facts.time_limit else "no time limit"),
    )
    if np.isfinite(played.rewards).all():
        yield "rewards", "{:.3g} to {:.3g}, with random actions".format(*played.rewards)
    if played.info:
        yield (
            "info",
            textwrap.shorten(", ".join(key + " (no number)" * (not ok) for key, ok in played.info.items()), 200),
        )
    seconds = played.seconds / played.steps
    yield "speed", f"{1 / seconds:,.0f} steps/s, over {played.steps:,} steps"
    if experiment:
        count, needed = actor_count(experiment, seconds), actors_needed(experiment, seconds)
        more = f"; {needed} would keep the learner busy" if needed > count else ""
        yield (
            "actors",
            f"--actors.count {count} for {experiment.config.algorithm} on these {machine.cores()} cores{more}",
        )


def _on_a_worker(config: Config, facts: EnvInfo) -> str:
    from volery.runtime.ray.cluster import call_on_worker

    host, failure = call_on_worker(config.cluster, _step_a_little, config.env_factory, facts)
    if failure:
        raise UserError(
            f"it works here, but not in a Ray worker on {host}: {failure}\n"
            "Every process makes its own, so it may depend on nothing that only this one has."
        )
    return f"stepped by Ray on {host}"


def _step_a_little(source: EnvFactory, facts: EnvInfo) -> str | None:
    """Two at once, as every run has several. Gives what went wrong."""
    try:
        if not source.probe().spec.ordered_like(facts.spec).matches(facts.spec):
            return "its spaces are different there."
        with contextlib.closing(make_envs(source, facts.spec, 2, first_index=1)) as envs:
            result = envs.reset(list(range(envs.count)))
            for step in range(_WORKER_STEPS):
                result = envs.step(random_actions(facts.spec.action, result.obs, seeded_rng(step, "check")))
    except Exception as error:  # noqa: BLE001 (it is the user's)
        return str(error) if isinstance(error, UserError) else summarize_error(error)
    return None
