"""Weights of format 1 that call SAC's state-independent log standard deviation `spread`."""

import pytest
import safetensors.torch
import torch
from learning import make_trainer, train
from torch import nn

from volery.learner.migration import migrate_weights
from volery.runs.policies import PolicyInfo, build_agent, read_policy, write_policy

# Format 1 also normalised differently, which these settings keep out of the comparison.
SETTINGS = {"state_independent_std": True, "normalize_observations": False, "normalize_rewards": False}


def with_old_names(tensors):
    return {name.replace("raw_log_std", "spread"): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(("algorithm", "prefix"), [("sac", ""), ("gail", "learner.")])
def test_a_checkpoint_of_format_1_trains_on_as_if_it_had_never_stopped(algorithm, prefix, tmp_path):
    train(original := make_trainer(algorithm, capture=False, **SETTINGS), range(3))
    current = safetensors.torch.load(original.checkpoint())
    old = with_old_names(current)
    names = "policy.head.spread", "policy_optimizer.mean/spread", "policy_optimizer.square/spread"
    assert old.keys() - current.keys() == {prefix + name for name in names}
    safetensors.torch.save_file(old, path := tmp_path / "learner.safetensors", {"format": "1"})
    expected = train(original, range(3, 5))

    resumed = make_trainer(algorithm, seed=1, capture=False, **SETTINGS)
    resumed.load(path)
    torch.testing.assert_close(train(resumed, range(3, 5)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_policy_with_the_old_name_keeps_its_standard_deviation(version, tmp_path):
    train(trainer := make_trainer("sac", capture=False, **SETTINGS), range(3))
    old = with_old_names(trainer.policy_weights())
    assert old["head.spread"].all()
    info = PolicyInfo(format=version, algorithm="sac", algo=trainer.config.model_dump(mode="json"), spec=trainer.spec)
    write_policy(path := tmp_path / "policy.safetensors", info, old)

    policy = build_agent(*read_policy(path)).policy
    torch.testing.assert_close(policy.state_dict(), trainer.algorithm.policy.state_dict(), rtol=0, atol=0)


def test_a_user_s_own_parameter_called_spread_keeps_its_name():
    module = nn.ModuleDict({"head": nn.ParameterDict({"spread": torch.ones(2), "raw_log_std": torch.zeros(2)})})
    assert migrate_weights(module.state_dict(), 1, module).keys() == {"head.spread", "head.raw_log_std"}
