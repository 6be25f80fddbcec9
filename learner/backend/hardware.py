"""Choosing the device and the precision, whatever defaults other code has set in torch."""

import contextlib
import functools
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from volery.common.errors import UserError

NVIDIA_DEVICE = Path("/dev/nvidiactl")
_MIN_DRIVER_VERSION = {"12": 525, "13": 580}
"""The oldest NVIDIA driver that works, for each major version of CUDA."""

logger = logging.getLogger(__name__)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cpu" if _cuda_problem(0) else "cuda")
    device = torch.device(name)
    if device.type == "cuda" and (problem := _cuda_problem(device.index or 0)):
        raise UserError(f"learner.device is {name}, but {problem}\nTo train without a GPU, use --learner.device cpu.")
    return device


def prepare_device(name: str) -> torch.device:
    """Resolves the device, and sets this process up to train on it."""
    device = resolve_device(name)
    if name == "auto" and device.type == "cpu" and _has_nvidia_gpu():
        logger.warning("training on the CPU, although there is an NVIDIA GPU: %s", _cuda_problem(0))
    if device.index is not None:
        torch.cuda.set_device(device)
    # On CUDA, torch 2.13 hands [B, M, 1] @ [B, 1, N] to Triton, which fails without a C compiler. The critics' backward
    # pass has that product. TORCH_DISABLE_NATIVE_JIT would do the same as this, but only before torch is imported.
    if native := getattr(torch.backends, "python_native", None):
        native.triton.disable()
    return device


def _has_nvidia_gpu() -> bool:
    """Whether there is an NVIDIA GPU that has not been hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and (NVIDIA_DEVICE.exists() or torch.cuda.device_count() > 0)


def _cuda_problem(index: int) -> str | None:
    """Returns why that GPU cannot be used and how to fix it, or None. Counting GPUs would miss a driver that is too
    old."""
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{build} was built without CUDA, and sees no GPUs. Install a CUDA build of torch to use one."
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same problems
        if not torch.cuda.is_available():
            return f"{build} can use no GPUs: {_cuda_init_error()}"
        if index >= (count := torch.cuda.device_count()):
            return f"{build} sees {count} GPUs. They are numbered from 0."
        major, minor = torch.cuda.get_device_capability(index)
    min_capability = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < min_capability:
        return (
            f"{build} needs compute capability {min_capability / 10} or later, and the GPU has {major}.{minor}. "
            "Install a build of torch for an older CUDA."
        )
    return None


def _cuda_init_error() -> str:
    try:
        torch.cuda.init()
        cause = "it finds no GPU"
    except RuntimeError as error:
        cause = re.split(r"\.\s", str(error).strip())[0].rstrip(".")
    cuda = torch.version.cuda or ""
    if driver := _MIN_DRIVER_VERSION.get(cuda.partition(".")[0]):
        return (
            f"{cause}. It needs a GPU with NVIDIA's driver {driver} or later, for CUDA {cuda}. "
            "With an older driver, install a build of torch for an older CUDA."
        )
    return f"{cause}."


def resolve_precision(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "bf16" if has_bf16(device) else "fp32"
    return torch.bfloat16 if name == "bf16" else torch.float32


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware supports bf16. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


def gpu_memory_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


@functools.cache
def cpu_has(feature: str) -> bool:
    """Whether the CPU has a feature, by its LLVM name, and numba is allowed to use it."""
    from numba.core import codegen

    return f"+{feature}" in (os.environ.get("NUMBA_CPU_FEATURES") or codegen.get_host_cpu_features()).split(",")


def suits_cpu_kernels(dtype: torch.dtype) -> bool:
    """Whether to use `volery.learner.backend.cpu`. With matrix units (AMX), torch's own bf16 is used instead."""
    return cpu_has("avx2") and cpu_has("fma") and not (dtype == torch.bfloat16 and cpu_has("amx-bf16"))


@contextlib.contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Sets torch's number of threads for a while. None leaves it as it is."""
    if count in (None, before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


P = ParamSpec("P")
T = TypeVar("T")
_ANY_TENSOR = torch.empty(0, device="cpu")


def with_torch_defaults(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator that runs a function with torch's defaults: float32, the CPU, gradients on and no autocast.

    The caller's settings are restored afterwards.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        dtype = torch.get_default_dtype()
        has_device = torch.overrides.has_torch_function_unary(_ANY_TENSOR)  # a default device is a function mode
        autocast_devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        has_gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if dtype == torch.float32 and has_gradients and not (has_device or autocast_devices):
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            torch.set_default_dtype(torch.float32)
            stack.callback(torch.set_default_dtype, dtype)
            stack.enter_context(torch.inference_mode(False))
            for device in autocast_devices:
                stack.enter_context(torch.autocast(device, enabled=False))
            if has_device:
                stack.enter_context(torch.device("cpu"))
            return function(*args, **kwargs)

    return call
