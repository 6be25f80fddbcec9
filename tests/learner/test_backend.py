"""Each fast path against plain fp32, gradients included."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from volery.learner.backend import hardware
from volery.learner.backend.backend import Backend
from volery.learner.backend.capture import differing_tensors
from volery.learner.backend.parameters import FlatParameters, gradients
from volery.learner.networks.mlp import MLP, NetworkConfig

needs_kernels = pytest.mark.skipif(
    not hardware.suits_cpu_kernels(torch.float32), reason="this CPU does not use the fused kernels"
)


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def outputs_and_gradients(network, flat, x):
    x = x.clone().requires_grad_()
    weights = torch.linspace(0.5, 1.5, network(x).numel()).view(network(x).shape)
    of_parameters = dict(zip(flat.names, gradients((network(x) * weights).sum(), [flat])[0], strict=True))
    return {"output": network(x), "input": torch.autograd.grad((network(x) * weights).sum(), x)[0], **of_parameters}


@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=needs_kernels)])
@pytest.mark.parametrize(
    ("inputs", "width", "depth", "outputs", "members", "rows"),
    [(23, 256, 2, 1, 2, 256), (17, 64, 2, 12, None, 30), (1, 64, 1, 1, None, 1), (130, 128, 3, 3, 3, 7)],
)
def test_bf16_is_close_to_fp32(fuse, inputs, width, depth, outputs, members, rows):
    torch.manual_seed(0)
    exact = MLP(inputs, outputs, NetworkConfig(width=width, depth=depth), members)
    fast, x = copy.deepcopy(exact), torch.randn(rows, inputs)
    expected = outputs_and_gradients(exact, FlatParameters(exact, torch.float32, fuse=False), x)
    actual = outputs_and_gradients(fast, FlatParameters(fast, torch.bfloat16, fuse), x)
    assert (fast.fused is not None) == fuse
    assert actual["output"].dtype == torch.float32
    assert 0 < (actual["output"] - expected["output"]).abs().max() < 0.005
    for name in expected:  # rounding switches a few ReLUs, which moves gradients more than it does outputs
        assert actual[name].shape == expected[name].shape
        assert relative_error(actual[name], expected[name]) < 0.08, name


@needs_kernels
@pytest.mark.parametrize("activation", ["relu", "elu", "tanh"])
@pytest.mark.parametrize(("members", "rows", "threads"), [(None, 1100, 1), (None, 260, 2), (2, 600, 3)])
def test_blocks_of_rows_on_several_threads_agree_with_torch(members, rows, threads, activation):
    torch.manual_seed(0)
    exact = MLP(48, 12, NetworkConfig(width=192, activation=activation), members)
    fast, x = copy.deepcopy(exact), torch.randn(rows, 48) * torch.logspace(-4, 2, rows)[:, None]
    expected = outputs_and_gradients(exact, FlatParameters(exact, torch.float32, fuse=False), x)
    with hardware.torch_threads(threads):
        flat = FlatParameters(fast, torch.float32, fuse=True)
    actual, again = (outputs_and_gradients(fast, flat, x) for _ in range(2))
    assert len(fast.fused.forward(x[: rows - rows % 8].numpy())[1]) > (members or 1)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-5, name
        assert torch.equal(actual[name], again[name]), "which thread takes which part changes nothing"
    x[5, 1] = torch.nan
    assert fast(x).isnan().any(dim=-1).nonzero()[:, -1].unique().tolist() == [5]


@needs_kernels
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "width", "members", "rows"), [(23, 256, 2, 256), (130, 64, None, 7)])
def test_the_fused_kernels_agree_with_torch(inputs, width, members, rows, dtype, layer_norm):
    torch.manual_seed(0)
    exact = MLP(inputs, 3, NetworkConfig(width=width, layer_norm=layer_norm), members)
    for parameter in exact.gains_and_shifts():
        parameter.data += 0.3 * torch.randn_like(parameter)
    fast, x = copy.deepcopy(exact), torch.randn(rows, inputs)
    expected = outputs_and_gradients(exact, FlatParameters(exact, torch.float32, fuse=False), x)
    actual = outputs_and_gradients(fast, FlatParameters(fast, dtype, fuse=True), x)
    assert fast.fused
    with torch.no_grad():
        assert torch.equal(fast(x), actual["output"])
    for name in expected:
        assert actual[name].shape == expected[name].shape
        assert relative_error(actual[name], expected[name]) < (1e-5 if dtype == torch.float32 else 0.08), name


@needs_kernels
@pytest.mark.parametrize(("inputs", "members", "rows"), [(5, 2, 12), (66, None, 9), (64, 1, 4)])
def test_the_fused_kernels_are_exact_on_numbers_that_bf16_holds(inputs, members, rows):
    torch.manual_seed(0)
    exact = MLP(inputs, 2, NetworkConfig(width=64, depth=2), members)
    for parameter in exact.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape) * (torch.rand(parameter.shape) < 0.2).float()
    fast, x = copy.deepcopy(exact), torch.randint(-2, 3, (rows, inputs)).float().requires_grad_()
    results = []
    for network, dtype in (exact, torch.float32), (fast, torch.bfloat16):
        flat = FlatParameters(network, dtype, fuse=network is fast)
        results.append([network(x), *gradients(network(x).sum(), [flat])[0], *torch.autograd.grad(network(x).sum(), x)])
    assert all(tensor.any() for tensor in results[0])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


@needs_kernels
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_kernels_do_not_hide_a_nan_or_mix_rows(dtype, layer_norm):
    network = MLP(3, 1, NetworkConfig(width=64, layer_norm=layer_norm))
    FlatParameters(network, dtype, fuse=True)
    x = torch.ones(8, 3)
    x[5, 1] = torch.nan
    assert network(x).isnan()[:, 0].tolist() == [row == 5 for row in range(8)]


@pytest.mark.parametrize("width", [48, 64])
def test_steps_too_small_for_bf16_add_up_in_the_masters_and_reach_the_output(width):
    backend, network = Backend(torch.device("cpu"), torch.bfloat16), MLP(3, 1, NetworkConfig(width=width))
    target, x = backend.target(network), torch.ones(4, 3)
    optimizer = backend.optimizer(network, lambda _: 1e-5)
    start = network(x).mean().item()
    for _ in range(300):
        optimizer.minimize(network(x).mean())
        target.follow(0.005)
    reference = MLP(3, 1, NetworkConfig(width=width))
    for moved in network, target.network:
        reference.load_state_dict(moved.state_dict())
        assert moved(x).mean().item() == pytest.approx(reference(x).mean().item(), abs=0.005)
    assert network(x).mean().item() + 0.01 < target(x).mean().item() < start - 0.01


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=needs_kernels)])
def test_adam_steps_as_torch_s_does(fuse, max_norm):
    backend, ours = Backend(torch.device("cpu"), torch.float32), torch.nn.Linear(7, 5)
    backend.fuse, theirs = fuse, copy.deepcopy(ours)
    optimizer, reference = (
        backend.optimizer(ours, 0.01, 1e-3, max_norm),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-3),
    )
    for x in torch.randn(30, 4, 7):
        optimizer.minimize(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or torch.inf)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_graph_may_differ_from_eager_execution_only_as_much_as_that_differs_from_itself():
    def states(**values):
        return [{name: torch.tensor([each[i]]) for name, each in values.items()} for i in range(4)]

    # before, eager, eager again, replayed
    cases = states(
        same=(0.0, 1.0, 1.0, 1.04),
        wrong=(0.0, 1.0, 1.0, 1.1),
        noisy=(0.0, 1.0, 1.1, 0.8),
        frozen=(0.0, 1.0, 1.1, 0.0),
        broken=(0.0, 1.0, 1.1, float("nan")),
    )
    assert differing_tensors(*cases, tolerance=0.05) == ["wrong", "frozen", "broken"]


@needs_kernels
@pytest.mark.slow
def test_the_products_are_right_on_a_cpu_with_only_avx2(tmp_path):
    script = """
import numba, numpy as np
from volery.learner.backend.cpu import product as p

@numba.njit
def multiply(a, b, start, out, kind):
    p.product(p.as_left(a, kind), p.as_right(b, kind), start, 0.0, out)

a, b, start = (np.random.default_rng(0).integers(-3, 4, shape).astype("f") for shape in ((8, 6), (6, 128), 128))
for dtype in np.float32, np.uint32:
    multiply(a, b, start, out := np.empty((8, 128), "f"), np.empty(0, dtype))
    print(p._LANES, np.array_equal(out, np.maximum(a @ b + start, 0)))
"""
    cpu = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | cpu, text=True) == "8 True\n" * 2
