"""Choosing the device and the precision."""

import functools
import os

import torch

from volery.common.errors import UserError


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"learner.device is {name}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs.\n"
            "Use --learner.device cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return device


def resolve_precision(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "bf16" if has_bf16(device) else "fp32"
    return torch.bfloat16 if name == "bf16" else torch.float32


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


def gpu_memory_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


@functools.cache
def cpu_has(feature: str) -> bool:
    """By LLVM's name for it, and as far as numba may use it."""
    from numba.core import codegen

    return f"+{feature}" in (os.environ.get("NUMBA_CPU_FEATURES") or codegen.get_host_cpu_features()).split(",")


def suits_cpu_kernels(dtype: torch.dtype) -> bool:
    """Whether to use `volery.learner.backend.cpu`. Where there are matrix units (AMX), torch's bf16 uses those."""
    return cpu_has("avx2") and cpu_has("fma") and not (dtype == torch.bfloat16 and cpu_has("amx-bf16"))
