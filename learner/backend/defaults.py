"""Torch's process-wide defaults, which an environment or the calling program may have changed."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
_ANY_TENSOR = torch.empty(0, device="cpu")


def with_torch_defaults(function: Callable[P, T]) -> Callable[P, T]:
    """Calls it with float32, the CPU and gradients as the defaults, and then puts the caller's back."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        dtype = torch.get_default_dtype()
        has_device = torch.overrides.has_torch_function_unary(_ANY_TENSOR)  # a default device is a function mode
        if dtype == torch.float32 and torch.is_grad_enabled() and not has_device:
            return function(*args, **kwargs)
        torch.set_default_dtype(torch.float32)
        try:
            with torch.inference_mode(False), torch.device("cpu") if has_device else contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            torch.set_default_dtype(dtype)

    return call
