"""What --help and --help-all show."""

import re

import pytest

from volery.cli import main as cli
from volery.cli.settings import COMMON_KEYS
from volery.config.keys import fields
from volery.learner.algorithms import ALGORITHMS, find_algorithm


@pytest.fixture
def help_for(capsys):
    def printed(command):
        assert cli.main(command.split()) == 0
        return capsys.readouterr().out

    return printed


def keys_under(title, text):
    group = text.split(f"\n{title}:\n")[1].split("\n\n")[0]
    return [flag.replace("-", "_") for flag in re.findall(r"(?m)^  --(\S+)", group)]


def test_sac_opens_with_its_common_settings_and_ends_with_how_to_see_the_rest(help_for):
    text = help_for("train sac --help")
    assert len(text.partition("common settings:")[0].splitlines()) <= 5
    assert keys_under("common settings", text) == [
        *("env", "steps", "seed", "actors.count", "algo.policy_learning_rate", "algo.critic_learning_rate"),
        *("algo.batch_size", "algo.discount", "algo.updates_per_step", "algo.width", "eval.every", "learner.device"),
    ]
    assert text.index("--learner.device") < text.index("--run-dir")
    assert "  --algo.tau" not in text
    assert "your algorithm" not in text
    assert text.endswith("volery train sac --help-all\n")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_has_a_dozen_common_settings_and_all_in_the_long_help(name, help_for):
    known = fields(find_algorithm(name).Config).keys()
    common = keys_under("common settings", help_for(f"train {name} --help"))
    assert len(common) == 12
    assert {key for key in known if key.endswith("learning_rate")} <= set(common) <= known
    assert ("demos" in common) == (name in ("bc", "gail", "airl", "sqil", "iql", "td3bc"))
    assert ("actors.count" in common) == (name not in ("bc", "iql", "td3bc"))

    text = help_for(f"train {name} --help-all")
    assert keys_under("algo settings", text) == [key for key in known if key.startswith("algo.")]
    shown = {key for title in re.findall(r"(?m)^(\w+ settings):$", text) for key in keys_under(title, text)}
    assert known - shown == {"format", "algorithm", "presets"}


def test_every_common_key_is_a_setting():
    assert set(COMMON_KEYS) <= {key for name in ALGORITHMS for key in fields(find_algorithm(name).Config)}


def test_an_imitation_algorithm_shows_the_settings_of_the_chosen_learner(help_for):
    assert "algo.round_steps" in keys_under("common settings", help_for("train gail --algo.learner ppo --help"))


def test_the_settings_of_an_own_algorithm_and_network_are_shown(help_for):
    text = help_for("train soft_q:SoftQ --algo.network keypoints:Keypoints --help")
    assert "algo.learning_rate" in keys_under("common settings", text)
    own = keys_under("settings of your algorithm or network", text)
    assert set(own) == {"algo.temperature", "algo.tau", "algo.points"}


@pytest.mark.parametrize(
    ("command", "shown", "left_out"),
    [
        ("train --help", "reinforce", "--algo.tau"),
        ("config ppo --help", "--algo.round-steps", "--run-dir"),
        ("config ppo --help-all", "--algo.gae-lambda", "--run-dir"),
        ("resume --help", "--checkpoint.keep", "--seed"),
        ("check --help", "--pixels.size", "--steps"),
    ],
)
def test_other_commands_show_the_settings_that_they_take(command, shown, left_out, help_for):
    text = help_for(command)
    assert f"  {shown}" in text or f" {shown}," in text
    assert f"\n  {left_out} " not in text


def test_every_argument_has_a_help_text():
    _, commands = cli._parser()
    assert not [(name, each.dest) for name, parser in commands.items() for each in parser._actions if not each.help]
