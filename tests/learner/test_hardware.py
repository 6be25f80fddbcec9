"""Choosing a device, where the GPU cannot be used. What torch says of a driver or a card is played by stand-ins."""

import pytest
import torch
from learning import make_trainer, train

from volery.common.errors import UserError
from volery.learner.backend import hardware

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


def cpu_build(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)


def old_driver(monkeypatch):
    def init():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)


def old_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """One that works, under a build for CUDA 13."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])


def test_a_gpu_that_works_is_taken(gpu, caplog):
    assert (hardware.prepare_device("auto").type, caplog.text) == ("cuda", "")
    with pytest.raises(UserError, match="sees 1 GPUs"):
        hardware.resolve_device("cuda:1")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (cpu_build, "was built without CUDA"),
        (old_driver, "too old (found version 12040). It needs a GPU with NVIDIA's driver 580 or later"),
        (old_card, "needs compute capability 7.5 or later, and the GPU has 7.0"),
    ],
)
def test_an_unusable_gpu_is_explained_and_is_refused_if_it_was_asked_for(gpu, fault, cause, monkeypatch, caplog):
    fault(monkeypatch)
    assert hardware.prepare_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(UserError) as refusal:
        hardware.resolve_device("cuda")
    assert cause in str(refusal.value)


@pytest.mark.parametrize("case", ["not wanted", "hidden", "absent"])
def test_nothing_is_said_of_a_gpu_that_is(gpu, case, monkeypatch, caplog, tmp_path):
    old_driver(monkeypatch)
    if case == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if case == "absent":
        monkeypatch.setattr(hardware, "NVIDIA_DEVICE", tmp_path / "none")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert (hardware.prepare_device("cpu" if case == "not wanted" else "auto").type, caplog.text) == ("cpu", "")


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_no_product_of_an_update_is_handed_to_triton():
    """Torch's registry is given for the CPU what a CUDA build has for the GPU."""
    registry = pytest.importorskip("torch._native.registry")
    triton = torch.backends.python_native.triton

    def compile_kernel(left, right):
        raise RuntimeError("no C compiler")

    def is_outer_product(left, right):
        return left.shape[2] == 1

    registry.register_op_override("triton", "aten", "bmm", "CPU", is_outer_product, compile_kernel)
    try:
        triton.enable()
        with pytest.raises(RuntimeError, match="no C compiler"):
            torch.bmm(torch.ones(2, 3, 1), torch.ones(2, 1, 4))
        train(make_trainer("sac", capture=False, activation="tanh"), range(1))  # tanh, for torch's own kernels
    finally:
        triton.disable()
