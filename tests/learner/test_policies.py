import numpy as np
import pytest
import torch
from learning import CASES, SPEC, batch_for, make_trainer, train

from volery.actors.env_factory import EnvFactory
from volery.common.agent import Explore
from volery.common.spec import ArraySpec
from volery.learner.agent import TorchAgent
from volery.learner.algorithms import find_algorithm
from volery.learner.networks.actions import ActionScale
from volery.learner.networks.encoders import Encoder, EncoderConfig
from volery.learner.networks.mlp import MLP, NetworkConfig
from volery.learner.networks.scaling import RunningNormalizer


def agent_of(name, **settings):
    algorithm = find_algorithm(name)
    return TorchAgent(algorithm, algorithm.Config(width=64, **settings), SPEC)


def test_actions_map_onto_any_bounds_and_back():
    scale = ActionScale(
        SPEC.model_copy(
            update={"action": ArraySpec(shape=(3, 1), dtype="float64", low=(300, -0.1, 7), high=(500, 0.3, 7))}
        )
    )
    unit = torch.tensor([[-1.0, -1, -1], [0.5, 0, -1], [1, 1, -1]])
    actions = scale.to_env(unit)
    assert (actions.dtype, actions.shape) == (torch.float64, (3, 3, 1))
    assert actions[[0, 2], :, 0].tolist() == [[300, -0.1, 7], [500, 0.3, 7]]
    assert actions[1, :, 0].tolist() == pytest.approx([450, 0.1, 7])
    torch.testing.assert_close(scale.to_unit(actions), unit)
    assert scale.to_env(9 * torch.ones(1, 3)).flatten().tolist() == [500, 0.3, 7]


def test_the_normaliser_matches_the_statistics_of_all_that_it_saw():
    data, normalizer = 1e4 + torch.randn(300, 3) * torch.tensor([0.1, 1, 10]), RunningNormalizer(3)
    for part in data.split([1, 200, 99]):
        normalizer.observe(part)
    exact = data.double()
    torch.testing.assert_close(normalizer(data), ((exact - exact.mean(0)) / exact.std(0, correction=0)).float())


def test_nested_observations_are_flattened_with_one_hot_categories():
    spec = EnvFactory("toy_envs:Nested").probe().spec
    raw = {"arm": ([[[0.5, 0], [0, -0.5]]], [-1]), "flags": [[0, 1]], "gears": [[1, 2]]}
    features = Encoder(spec, EncoderConfig(normalize_observations=False))(
        {k: torch.from_numpy(v) for k, v in spec.leaves(raw).items()}
    )
    assert features.tolist() == [[0.5, 0, 0, -0.5, 1, 0, 0, 0, 1, 0, 1, 0, 0, 1]]


@pytest.mark.parametrize("activation", ["relu", "swish", "tanh", "elu", "gelu"])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_rows_and_members_do_not_leak_into_one_another(activation, layer_norm):
    network = MLP(4, 2, NetworkConfig(width=32, activation=activation, layer_norm=layer_norm), members=3)
    x = torch.randn(5, 4, requires_grad=True)
    of_x, *of_parameters = torch.autograd.grad(network(x)[1, 3].sum(), [x, *network.parameters()])
    assert of_x.any(1).tolist() == [False, False, False, True, False]
    assert all(gradient.flatten(1).any(1).tolist() == [False, True, False] for gradient in of_parameters)


@pytest.mark.parametrize("name", CASES)
def test_published_weights_carry_the_whole_policy(name):
    trainer = make_trainer(name, normalize_observations=True)
    algorithm, spec, obs = trainer.algorithm, trainer.spec, batch_for(trainer, 9).obs
    train(trainer, range(5))
    agent = TorchAgent(type(algorithm), trainer.config, spec)
    agent.load(trainer.policy_weights())
    for place in range(spec.stack):
        frame = {key: (value[:, place] if spec.stack > 1 else value).numpy() for key, value in obs.items()}
        actions = agent.act(frame, np.zeros(len(batch_for(trainer, 9).reward), bool), None)
    for module in algorithm.policy.modules():
        module.fused = None  # the learner's kernels add in another order than an actor's
    state = algorithm.policy.initial_state(len(actions))
    np.testing.assert_array_equal(actions, algorithm.policy.eval().act(obs, state, None)[0].detach())


def exploration_noise(agent, steps, first_every):
    obs, explore = {"obs": np.zeros((500, 5), np.float32)}, Explore(np.random.default_rng(0), 0, 0)
    centre = agent.act(obs, np.ones(500, bool), None)
    drawn = [agent.act(obs, np.full(500, step % first_every == 0), explore) for step in range(steps)]
    return (np.array(drawn) - centre)[..., 0] / 100  # back to where the range is [-1, 1]


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0.0), ("ou", 0.85)])
def test_exploration_noise_has_its_size_and_memory_and_restarts_with_the_episode(noise, correlation):
    drawn = exploration_noise(agent_of("ddpg", noise=noise), steps=41, first_every=40)
    assert np.corrcoef(drawn[20:39].ravel(), drawn[21:40].ravel())[0, 1] == pytest.approx(correlation, abs=0.04)
    assert drawn[20:40].std() == pytest.approx(0.3 / np.sqrt(1 - correlation**2), rel=0.08)
    assert drawn[40].std() == pytest.approx(0.3, rel=0.1)
