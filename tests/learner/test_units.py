"""What is learned does not depend on the units of observations and rewards."""

import pytest
import torch
from gymnasium import spaces
from inline import train_briefly
from learning import CASES, SPEC, batch_for, make_trainer, spec_of, train
from soft_q import SoftQ

from volery.learner.algorithms.ppo import value_loss
from volery.learner.batch import Batch, Update
from volery.learner.losses.td import CategoricalQValue
from volery.learner.networks.layers import OutputLinear
from volery.learner.networks.scaling import ContrastStretch, RewardScale

CHOICES = spec_of(spaces.Box(-9, 9, (5,)))
MORE = {
    "categorical": ("dqn", {"categorical": True}),
    "spr-scalar": ("spr", {"categorical": False, "predicted_q_weight": 1.0}),
    "example": (SoftQ, {"spec": CHOICES}),
}


def trained(case, reward_unit=1.0, obs_unit=1.0):
    name, settings = MORE.get(case, (case, {}))
    trainer = make_trainer(name, capture=False, **settings)
    for number in range(4):
        columns = batch_for(trainer, number).columns
        for key, column in columns.items():
            is_obs = "obs" in key and column.is_floating_point()
            columns[key] = (
                column * (reward_unit if "reward" in key else obs_unit) if is_obs or "reward" in key else column
            )
        trainer.update(Batch(columns), 0.0)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("case", [*(name for name in CASES if name != "sqil"), *MORE])
def test_the_same_weights_are_learned_in_any_units(case):
    """Powers of two change no rounding."""
    expected = trained(case)
    for reward_unit, obs_unit in (2.0**14, 2.0**-20), (2.0**-20, 2.0**14):
        actual = trained(case, reward_unit, obs_unit)
        torch.testing.assert_close(*(dict(each.algorithm.named_parameters()) for each in (actual, expected)))
        if "q_value" in expected.metrics() and case not in ("gail", "airl", "paint"):  # whose rewards are their own
            assert actual.metrics()["q_value"] == pytest.approx(reward_unit * expected.metrics()["q_value"], rel=1e-3)


def test_rewards_are_divided_by_the_root_mean_square_of_those_that_are_not_zero_and_values_stay():
    critic, x = OutputLinear(2, 1), torch.ones(1, 2)
    scale = RewardScale(critic)
    assert scale(torch.zeros(3)).tolist() == [0, 0, 0]
    assert scale(torch.tensor([0.0, -50, 0])).tolist() == [0, -1, 0]
    before = scale.unscaled(critic(x))
    assert scale(torch.tensor([350.0, 0])).tolist() == pytest.approx([1.4, 0])
    assert (float(scale.scale), float(scale.unscaled(critic(x)))) == pytest.approx((250, float(before)))


def test_a_temperature_that_is_given_is_in_the_reward_s_units():
    trainer = make_trainer("sac", temperature=0.2, learn_temperature=False)
    (batch := batch_for(trainer, 0)).reward.fill_(-40)
    trainer.update(batch, 0.0)
    assert (trainer.metrics()["temperature"], float(trainer.algorithm.alpha())) == pytest.approx((0.2, 0.005))


def test_a_categorical_range_grows_to_the_returns_and_shrinks_back():
    returns = CategoricalQValue(51, None)
    at_the_top = 50 * torch.eye(51)[-1:]
    target = returns.bellman_target(at_the_top, torch.tensor([-5000.0]), torch.zeros(1))
    assert float(target[0] @ returns.support) == pytest.approx(-5000, rel=1e-3)
    for _ in range(3000):
        returns.bellman_target(at_the_top, torch.tensor([1000.0]), torch.tensor([0.9]))
    assert returns.support[[0, -1]].tolist() == pytest.approx([-10_000, 10_000], rel=0.01)
    for _ in range(2000):
        returns.bellman_target(at_the_top, torch.ones(1), torch.zeros(1))
    assert returns.support[-1] < 8500


def test_a_dim_image_is_stretched_and_one_of_full_range_is_not():
    contrast, dim = ContrastStretch(), torch.tensor([[100, 101, 104]], dtype=torch.uint8)
    contrast.observe(dim)
    torch.testing.assert_close(contrast(dim), torch.tensor([[0, 0.25, 1]]))
    contrast.observe(torch.tensor([[0, 255]], dtype=torch.uint8))
    torch.testing.assert_close(contrast(dim), dim / 255)


def test_the_zeros_that_pad_a_stack_are_in_no_statistic():
    trainer = make_trainer("dqn", spec=spec_of(spaces.Box(-9, 9, (1,)), stack=2))
    encoder = trainer.algorithm.policy.encoder
    encoder.observe({"obs": torch.tensor([[[0.0], [999]], [[999], [1001]]])})
    assert encoder({"obs": torch.tensor([[[999.0], [1001]]])}).tolist() == [[-1, 1]]


def test_but_they_show_beside_a_constant_observation():
    encoder = make_trainer("dqn", spec=spec_of(spaces.Box(-9, 9, (1,)), stack=2)).algorithm.policy.encoder
    encoder.observe(obs := {"obs": torch.tensor([[[0.0], [7]], [[7], [7]]])})
    torch.testing.assert_close(encoder(obs), torch.tensor([[-(0.5**0.5), 0], [0, 0]]))


def test_an_algorithm_that_never_calls_observe_gets_statistics_all_the_same():
    class Forgetful(SoftQ):
        def update(self, batch):
            return Update()

    state = train(make_trainer(Forgetful, spec=CHOICES), range(5))
    assert state["policy.encoder.normalizer.count"] == (1 + 5) * 32


@pytest.mark.parametrize("standardized", [True, False])
def test_bf16_does_not_blur_observations_far_from_zero(standardized, monkeypatch):
    monkeypatch.setattr("volery.learner.backend.hardware.has_bf16", lambda _: True)
    trainer = make_trainer("td3", "auto", normalize_observations=standardized)
    (batch := batch_for(trainer, 0)).obs["obs"].add_(1000)
    trainer.update(batch, 0.0)
    assert trainer.backend.dtype == (torch.bfloat16 if standardized else torch.float32)
    obs = {"obs": (1000 + torch.linspace(-1, 1, 201))[:, None].expand(-1, 5)}
    values = trainer.algorithm.critics(trainer.algorithm.policy.encoder(obs), torch.zeros(201, SPEC.action.size), obs)
    assert len(values[0].unique()) > 100


def test_the_value_clip_is_measured_from_the_critic_s_own_output(monkeypatch):
    moves = []

    def spy(value, old_value, *rest):
        moves.append(float((value.detach() - old_value).abs().max()))
        return value_loss(value, old_value, *rest)

    monkeypatch.setattr("volery.learner.algorithms.ppo.value_loss", spy)
    trainer = make_trainer("ppo", capture=False, value_clip=0.2, epochs=1, batch_size=32)
    for number in range(3):
        (batch := batch_for(trainer, number)).reward.add_(100 * number)
        trainer.update(batch, 0.0)
    assert moves == pytest.approx([0, 0, 0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "algo"), [("ppo", {}), ("reinforce", {}), ("dqn", {}), ("dqn", {"categorical": True})]
)
@pytest.mark.parametrize(
    "units", [{"offset": 5_400_000, "unit": 0.01, "prize": 5e5, "fee": 2e5}, {"unit": 1e-7, "prize": 1e-6}]
)
def test_a_task_in_awkward_units_is_learned_and_reported_in_them(algorithm, algo, units, tmp_path):
    steps = 3200 if algorithm == "reinforce" else None
    status = train_briefly(tmp_path, algorithm, "simulators:Match", steps, algo, env_kwargs=units)
    assert status.eval_return == pytest.approx(units["prize"])


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "side"), [("ppo", 8), ("dqn", 20)])
def test_a_grid_of_tile_codes_is_learned_and_the_run_says_how_it_reads_it(algorithm, side, tmp_path, capsys):
    assert train_briefly(tmp_path, algorithm, "simulators:Board", env_kwargs={"side": side}).eval_return == 1
    assert f"obs: {side}x{side} uint8 numbers, flattened, standardised" in capsys.readouterr().out
