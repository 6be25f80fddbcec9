import pytest

from volery.common import machine
from volery.common.errors import UserError
from volery.config import resolve as resolving
from volery.config.checks import experiment_warnings
from volery.config.keys import flatten
from volery.config.resolve import resolve
from volery.config.stored import stored_config

CLEAN = """\
algorithm = "td3"
env = "Pendulum-v1"
steps = 30000
actors.count = 1

[algo]
batch_size = 64
tau = 1.0
activation = "swish"
"""


def test_defaults_then_presets_then_the_file_then_flags(tmp_path):
    (tmp_path / "run.toml").write_text("steps = 30000\n[algo]\nwarmup_steps = 7\nwidth = 32\n")
    flags = {"algorithm": "td3", "env": "Pendulum-v1", "presets": ["mujoco"], "algo.width": "64", "runtime": "inline"}
    config = resolve(flags, tmp_path / "run.toml").config
    assert config.presets == ("pendulum", "mujoco")
    assert (config.algo.batch_size, config.algo.discount, config.algo.critic_learning_rate) == (256, 0.98, 3e-4)
    assert (config.steps, config.algo.warmup_steps, config.algo.width) == (30_000, 7, 64)


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("30000", "3e4").replace("1.0", "1"),
        CLEAN.replace("30000", '"30_000"').replace("td3", "TD3").replace("swish", "Swish"),
        CLEAN.replace("batch_size", "Batch-Size").rstrip(),
    ],
)
def test_a_file_as_people_type_it(typed, tmp_path):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "typed é.toml").write_bytes(typed.encode())
    assert resolve({}, tmp_path / "typed é.toml").config == resolve({}, tmp_path / "clean.toml").config


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("30000", "30,000").encode(), r"bad.toml is not valid TOML: .* line 3"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (
            CLEAN.replace("batch_size", "batchsize").encode(),
            r"algo.batchsize in .*bad.toml. Did you mean algo.batch_size",
        ),
        (CLEAN.replace("64", "6.5").encode(), r"algo.batch_size in .*bad.toml is 6.5, but must be a whole number"),
        (CLEAN.replace("1.0", "true").encode(), r"algo.tau in .*bad.toml is True, but must be a number"),
        ((CLEAN + "batch-size = 32").encode(), "sets algo.batch_size twice"),
        (b"x = " + b"[" * 5000, "nested too deeply|not valid TOML"),
        (b"#" * 2_000_000, "larger than 1 MB"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_named_with_the_cause(content, words, tmp_path):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(UserError, match=words):
        resolve({}, tmp_path / "bad.toml")


def test_the_stored_config_reads_back_the_same_without_secrets(tmp_path):
    flags = {"algorithm": "sac", "env": "Pendulum-v1", "env_kwargs": '{"g": 9.81, "render_mode": null}'}
    config = resolve(flags | {"redis": "redis://:hunter2@localhost"}).config
    (tmp_path / "config.toml").write_text(config.to_toml())
    assert "hunter2" not in config.to_toml()
    assert stored_config(tmp_path / "config.toml") == config.model_copy(update={"redis": None})


def test_thin_budgets_and_runs_without_updates_are_warned_of():
    flags = {"algorithm": "sac", "env": "Pendulum-v1", "runtime": "inline"}
    assert experiment_warnings(resolve(flags)) == []
    assert "too few for episodes to finish" in experiment_warnings(resolve(flags | {"actors.count": 101}))[0]
    assert "nothing will be learned" in experiment_warnings(resolve(flags | {"steps": 1000}))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "named", "expected"),
    [
        ("spr", [], {"steps": 100_000, "atari.sticky_actions": 0, "actors.count": 1, "eval.episodes": 100}),
        ("dqn", ["dqn"], {"steps": 10**7, "atari.sticky_actions": 0.25, "algo.double": False, "algo.augment": ()}),
        ("dqn", ["rainbow"], {"algo.categorical": True, "algo.width": 512, "algo.warmup_steps": 20_000}),
        ("dqn", ["rainbow", "atari100k"], {"algo.warmup_steps": 1_600, "algo.value_max": 10}),
        ("dqn", ["der"], {"steps": 100_000, "atari.sticky_actions": 0, "eval.episodes": 100, "algo.n_step": 20}),
        ("dqn", ["drq"], {"steps": 100_000, "atari.sticky_actions": 0, "algo.normalize_rewards": False}),
        ("dqn", ["atari100k", "der"], {"steps": 100_000, "algo.n_step": 20, "algo.encoder": "der"}),
        ("dqn", ["drq", "atari100k"], {"algo.target_interval": 1, "algo.noisy": False, "algo.updates_per_step": 1}),
    ],
)
def test_atari_presets_stack_and_are_stored_whole(algorithm, named, expected, tmp_path):
    experiment = resolve({"algorithm": algorithm, "env": "ALE/Pong-v5", "presets": named, "runtime": "inline"})
    assert flatten(experiment.config.model_dump(), "").items() >= (expected | {"algo.clip_rewards": True}).items()
    assert (experiment.spec.observation["obs"].shape, experiment.spec.stack) == ((1, 84, 84), 4)
    assert experiment.time_limit == 27_000
    (tmp_path / "config.toml").write_text(experiment.config.to_toml())
    assert stored_config(tmp_path / "config.toml") == experiment.config


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": "CartPole-v1", "presets": ["rainbow"], "algo.value_max": 10}, "returns beyond ±10"),
        ({"env": "pixel_envs:Constant", "env_kwargs": {"shape": [32, 32, 4]}}, "taken as a stack"),
        ({"env": "pixel_envs:Constant", "env_kwargs": {"high": 9}}, "will be flattened"),
    ],
)
def test_doubtful_readings_are_announced(settings, words):
    (warning,) = experiment_warnings(resolve({"algorithm": "dqn", "runtime": "inline"} | settings))
    assert words in warning


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"algorithm": "td3", "env": "Hopper-v5"}, {"normalize_observations": False, "normalize_rewards": False}),
        ({"algorithm": "td3", "env": "Pendulum-v1"}, {"normalize_observations": True, "normalize_rewards": True}),
        ({"algorithm": "spr", "env": "envpool:Assault-v5"}, {"value_min": None, "value_max": None}),
        ({"algorithm": "sqil", "env": "Hopper-v5"}, {"warmup_steps": 5_000, "policy_learning_rate": 3e-4}),
        ({"algorithm": "gail", "env": "Hopper-v5"}, {"warmup_steps": 5_000, "normalize_observations": True}),
        ({"algorithm": "gail", "env": "Hopper-v5", "algo.learner": "ppo"}, {"warmup_steps": 0}),
        ({"algorithm": "gail", "env": "Pendulum-v1", "presets": ["fast"]}, {"width": 128, "n_step": 1}),
        ({"algorithm": "sqil", "env": "CartPole-v1", "presets": ["rainbow"]}, {"learner": "dqn", "noisy": True}),
    ],
)
def test_presets_keep_published_settings_and_reach_an_imitator_s_learner(settings, expected):
    demos = {"demos": "unread"} if settings["algorithm"] in ("sqil", "gail") else {}
    algo = resolve(settings | demos | {"runtime": "inline"}).config.algo
    assert {key: getattr(algo, key) for key in expected} == expected


def test_a_preset_for_another_learner_is_refused():
    with pytest.raises(UserError, match="the preset fast is for sac, not for gail over ppo"):
        resolve({"algorithm": "gail", "env": "CartPole-v1", "presets": ["fast"], "demos": "unread"})


@pytest.mark.parametrize(
    "settings", [{"algorithm": "ppo"}, {"algorithm": "reinforce"}, {"algorithm": "dqn", "algo.exploration": "ladder"}]
)
def test_the_machine_does_not_choose_what_is_learned(settings, monkeypatch):
    configs = []
    for cores, memory, seconds in (2, 2e9, 1e-5), (64, 500e9, 1e-2):
        monkeypatch.setattr(machine, "cores", lambda cores=cores: cores)
        monkeypatch.setattr(machine, "memory_bytes", lambda memory=memory: int(memory))
        monkeypatch.setattr(resolving, "step_seconds", lambda _, seconds=seconds: seconds)
        configs.append(resolve(settings | {"env": "CartPole-v1"}).config)
    assert configs[0] == configs[1]


@pytest.mark.parametrize(
    ("settings", "is_image"),
    [
        ({}, False),
        ({"presets": ["rainbow"]}, False),
        ({"env_kwargs": {"shape": [32, 32]}}, True),
        ({"algorithm": "spr"}, True),
        ({"algo.encoder": "simple"}, True),
        ({"algo.augment": "shift"}, True),
        ({"pixels.size": 20}, True),
        ({"pixels.per_key": {"obs": {"image": True}}}, True),
    ],
)
def test_a_small_grid_is_numbers_unless_the_settings_are_about_images(settings, is_image, tmp_path):
    experiment = resolve({"algorithm": "dqn", "env": "pixel_envs:Constant", "runtime": "inline"} | settings)
    assert (bool(experiment.spec.images), experiment.spec.stack) == (is_image, 4)
    (tmp_path / "config.toml").write_text(experiment.config.to_toml())
    assert stored_config(tmp_path / "config.toml").env_factory.probe().spec == experiment.spec


@pytest.mark.parametrize(("choices", "other"), [(10_000, None), ([100, 100], "ppo")])
def test_advice_names_only_an_algorithm_that_fits(choices, other):
    settings = {"env": "simulators:many_actions", "env_kwargs": {"choices": choices}, "runtime": "inline"}
    for algorithm in "dqn", "sac":
        with pytest.raises(UserError) as caught:
            resolve(settings | {"algorithm": algorithm})
        way_out = str(caught.value).partition("\n")[2]
        assert ("dqn" in way_out, way_out.startswith(("Use ppo", "Offer fewer, or use ppo"))) == (False, bool(other))


def test_spaces_may_be_a_table_or_json(tmp_path):
    (tmp_path / "run.toml").write_text(
        '[spaces]\nobservation_space = {type = "Box", shape = [3], low = -inf}\n'
        'action_space = {type = "Discrete", n = 4}\n'
    )
    text = '{"observation_space": {"type": "Box", "shape": [3]}, "action_space": {"type": "Discrete", "n": 4}}'
    flags = {"algorithm": "dqn", "listen": "localhost:1"}
    assert resolve(flags, tmp_path / "run.toml").config.spaces == resolve(flags | {"spaces": text}).config.spaces
    with pytest.raises(UserError, match="with an observation_space and an action_space"):
        resolve(flags | {"spaces": {"observation_space": {"type": "Box", "shape": [3]}}})
