"""The names that users' programs, dashboards and plug-ins depend on.

They are listed in public_names.txt. Add a line there for each new one. Removing a line breaks users' programs, and
needs an upgrade step in CHANGELOG.md.
"""

import inspect
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import volery
from volery.actors.config import PixelsConfig
from volery.actors.spaces import spec_from_spaces
from volery.cli import main as cli
from volery.config import preset
from volery.config.keys import fields
from volery.learner.algorithms import ALGORITHMS, find_algorithm
from volery.learner.translation.algorithms import TRANSLATORS
from volery.telemetry.metrics import METRICS
from volery.translation.config import translation_fields

LISTED = Path(__file__).with_name("public_names.txt").read_text().splitlines()


def assert_listed(kind, found):
    listed = {line.removeprefix(f"{kind} ") for line in LISTED if line.startswith(f"{kind} ")}
    assert set(found) == listed


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_commands_and_flags():
    _, commands = cli._parser()
    flags = {
        name: [flag for each in parser._actions for flag in each.option_strings] for name, parser in commands.items()
    }
    assert_listed("command", (" ".join([name, *sorted(own)]) for name, own in flags.items()))


def test_config_keys_and_presets():
    assert_listed("setting", {key for name in ALGORITHMS for key in fields(find_algorithm(name).Config)})
    assert_listed("translate", {key for name in TRANSLATORS for key in translation_fields(name)})
    assert_listed("algorithm", ALGORITHMS)
    assert_listed("preset", preset.summaries())


def test_metrics():
    algorithms = [*map(find_algorithm, ALGORITHMS), *TRANSLATORS.values()]
    every = [*METRICS, *(metric for algorithm in algorithms for metric in algorithm.metrics)]
    assert_listed("metric", (" ".join([each.name, *each.labels, *filter(None, [each.tag])]) for each in every))


@pytest.mark.slow
def test_the_keys_that_a_run_writes(tmp_path, capsys):
    def printed(*arguments):
        capsys.readouterr()
        assert cli.main([*arguments, str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    volery.train(
        "dqn",
        "CartPole-v1",
        run_dir=tmp_path,
        runtime="inline",
        steps=120,
        algo={"warmup_steps": 100, "width": 8, "batch_size": 4},
        eval={"episodes": 1},
    )
    status = printed("status")
    assert_listed("status", status)
    assert_listed("status.roles", status["roles"][0])
    assert_listed("eval", printed("eval"))
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert_listed("metrics.jsonl", {key for row in rows for key in row})


def test_the_python_names_and_their_signatures():
    def shown(name):
        thing = getattr(volery, name)
        is_plain_class = isinstance(thing, type) and not issubclass(thing, Exception | volery.Settings)
        has_signature = is_plain_class or inspect.isfunction(thing)
        return name + (signature(thing) if has_signature else "")

    assert_listed("python", map(shown, volery.__all__))


def test_the_attributes_that_plug_ins_use():
    box, zeros = gym.spaces.Box(-1, 1, (2,)), torch.zeros(1)
    spec, discrete = (spec_from_spaces(box, action, PixelsConfig()) for action in (box, gym.spaces.Discrete(2)))
    backend, seen = volery.Backend(torch.device("cpu"), torch.float32), []
    backend.scalar(lambda progress: seen.append(progress) or 0.0)
    objects = {
        "ActionIndex": volery.ActionIndex(discrete),
        "ActionScale": volery.ActionScale(spec),
        "Algorithm": volery.Algorithm,
        "AlgorithmConfig": volery.AlgorithmConfig(),
        "Backend": backend,
        "Backend.optimizer()": backend.optimizer(torch.nn.Linear(1, 1), 0.1),
        "Backend.target()": backend.target(torch.nn.Linear(1, 1)),
        "Batch": volery.Batch(dict.fromkeys(["obs", "next_obs", "action", "reward", "discount", "weight"], zeros)),
        "Encoder": volery.Encoder(spec, volery.AlgorithmConfig()),
        "Explore": volery.Explore(np.random.default_rng(0), 0, 0),
        "Policy": volery.Policy,
        "RewardScale": volery.RewardScale(),
        "Update": volery.Update(),
        "progress": seen[0],
    }

    def shown(line):
        owner, name = line.split()[1], line.split()[2].partition("(")[0]
        value = getattr(objects[owner], name)
        return f"{owner} {name}{signature(value) if inspect.isroutine(value) else ''}"

    assert_listed("attribute", (shown(line) for line in LISTED if line.startswith("attribute ")))
