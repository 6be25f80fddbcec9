"""Tensor envs: the adapter on the device gives what the one on the host does, and both give what happened."""

import numpy as np
import pytest
import torch
from audit import assert_exact
from learning import DEVICES
from torch.utils._python_dispatch import TorchDispatchMode

from volery.actors.autoreset import final_observations
from volery.actors.env_factory import EnvFactory
from volery.actors.envs import make_envs
from volery.actors.info import InfoReader
from volery.colocated.collector import Collector
from volery.colocated.envs import TensorEnvAdapter
from volery.colocated.experience import DenseRollouts
from volery.common.replay import SampleWindow
from volery.config.resolve import resolve
from volery.learner.agent import TensorAgent
from volery.learner.backend.tape import reads_values

KINDS = {
    "isaac": ("Batched", {}),
    "isaac-final": ("Batched", {"final": "final_obs"}),
    "overwritten": ("Batched", {"final": "final_obs", "fault": "overwritten"}),
    "maniskill": ("Vector", {"final": "final_observation"}),
    "next-step": ("Vector", {"mode": "NEXT_STEP"}),
}
FAULTS = {"none": {}, "nan": {"fault": "nan", "at": [3, 4, 5, 20]}, "reward": {"fault": "inf_reward", "at": [2, 17]}}
ENVS = 6


def factory_for(kind, device="cpu", **kwargs):
    name, usual = KINDS[kind]
    return EnvFactory(f"tensor_envs:{name}", kwargs | usual | {"device": device})


def on_device(factory, device):
    spec = factory.probe().spec
    return TensorEnvAdapter(factory.make(ENVS), spec, InfoReader(), torch.device(device)), spec


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "fault"), [(k, f) for k in KINDS for f in FAULTS if k != "overwritten" or f == "none"]
)
def test_the_device_s_adapter_agrees_with_the_host_s(kind, fault, device):
    factory = factory_for(kind, device, **FAULTS[fault])
    (fast, spec), rng = on_device(factory, device), np.random.default_rng(0)
    plain = make_envs(factory, spec, ENVS)
    actions = [spec.action.draw(ENVS, rng) for _ in range(40)]
    expected = [plain.reset([7]), *map(plain.step, actions)]
    observed = [fast.reset(7), *(fast.step(torch.from_numpy(each).to(device)) for each in actions)]
    for want, result, seen in zip(expected, fast.read_results(), observed, strict=True):
        for name in "stepped", "stored", "is_first":
            np.testing.assert_array_equal(getattr(result, name), getattr(want, name), name)
        assert (result.is_partial == want.is_partial).all()
        assert result.problems.keys() == want.problems.keys() <= {1}
        kept = want.stored
        for name in "reward", "terminated", "truncated":
            np.testing.assert_array_equal(getattr(result, name)[kept], getattr(want, name)[kept], name)
        np.testing.assert_array_equal(seen.obs["obs"].cpu(), want.obs["obs"])
        np.testing.assert_array_equal(seen.final_obs["obs"].cpu()[kept], want.final_obs["obs"][kept])
        for key, values in want.info.items():
            np.testing.assert_array_equal(result.info[key][kept], values[kept])
    assert any(each.problems for each in expected) == (fault != "none")
    others = np.array([each.stepped for each in expected[1:]])[:, [0, 2, 3, 4, 5]]
    assert others.all() or kind == "next-step", "a NaN in one env disturbs no other"


def collector_for(factory, device, algorithm="ppo", **algo):
    experiment = resolve({"algorithm": algorithm, "env": factory.id, "env_kwargs": factory.kwargs, "algo": algo})
    envs, spec = on_device(factory, device)
    agent = TensorAgent(experiment.algorithm, experiment.config.algo, spec, torch.device(device))
    return Collector("test", envs, spec.action, agent, np.random.default_rng(0)), experiment


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_dense_rollout_holds_exactly_what_happened(kind, stack, device):
    fault = {} if kind == "overwritten" else FAULTS["nan"]
    collector, experiment = collector_for(factory_for(kind, device, **fault), device, memory_units=4)
    window = SampleWindow(discount=1.0, stack=stack, extras=experiment.needs.window.extras)
    rollouts, seen = DenseRollouts(experiment.spec, window, 50, ENVS), set()
    for number in range(4):
        while rollouts.steps == 50 * number:
            for _ in range(rollouts.vector_steps_wanted(50)):
                collector.step(0, at_random=False)
            rollouts.add(collector.take(), 10**6, number)
        columns = {name: np.asarray(torch.as_tensor(x[0]).cpu()) for name, x in rollouts.poll(1, ()).columns.items()}
        if stack > 1:
            for frames in *columns["obs"], *columns["next_obs"][columns["discount"] > 0]:
                shown = frames[frames[:, 0] > 0]
                assert (shown == frames[-len(shown) :]).all(), "zeros come first"
                assert (np.diff(shown[:, :4], axis=0) == [0, 0, 1, 1]).all()
                assert len(shown) == min(stack, frames[-1, 2] + 1) or fault
            columns |= {name: columns[name][:, -1] for name in ("obs", "next_obs")}
        obs, is_terminal = columns["obs"], columns["discount"] == 0
        assert len(obs) == 50
        assert_exact(columns, discount=1.0, has_terminal_obs=kind not in ("isaac", "overwritten"))
        follows = (np.diff(obs[:, :4], axis=0) == [0, 0, 1, 1]).all(axis=1)
        np.testing.assert_array_equal(columns["continues"], [*follows, False])
        assert not (columns["continues"] & is_terminal).any()
        assert not columns["memory"][obs[:, 2] == 0].any(), "an episode starts with an empty memory"
        assert columns["memory"][np.roll(columns["continues"], 1)].any(axis=1).all()
        steps = {(int(each[0]), int(each[3])) for each in obs}
        assert len(steps - seen) == 50
        seen |= steps


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not reads_values(op, args), op
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
@pytest.mark.parametrize("kind", ["isaac", "maniskill", "next-step"])
def test_a_step_reads_nothing_back_from_the_device(kind, algorithm, device, monkeypatch):
    collector, _ = collector_for(factory_for(kind, device), device, algorithm)
    for _ in range(4):
        collector.step(0, at_random=False)
    for name in "numpy", "cpu", "tolist":
        monkeypatch.setattr(torch.Tensor, name, None)
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoReads():
            for _ in range(20):
                collector.step(0, at_random=False)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert collector.untaken_steps == 24 * ENVS


def test_a_final_observation_counts_as_missing_if_any_part_shares_the_reset_s_tensor():
    reused, final = torch.zeros(3, 2), {"a": torch.ones(3), "b": (torch.ones(3, 2),)}
    observation = {"a": torch.zeros(3), "b": (reused,)}
    assert final_observations({"final_obs": final}, observation) is final
    assert final_observations({"final_obs": final | {"b": (reused[:],)}}, observation) is None
