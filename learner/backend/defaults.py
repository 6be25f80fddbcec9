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
    """Calls it with float32, the CPU, gradients and no autocast as the defaults, and then puts the caller's back."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        dtype = torch.get_default_dtype()
        has_device = torch.overrides.has_torch_function_unary(_ANY_TENSOR)  # a default device is a function mode
        casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        has_gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if dtype == torch.float32 and has_gradients and not (has_device or casting):
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            torch.set_default_dtype(torch.float32)
            stack.callback(torch.set_default_dtype, dtype)
            stack.enter_context(torch.inference_mode(False))
            for device in casting:
                stack.enter_context(torch.autocast(device, enabled=False))
            if has_device:
                stack.enter_context(torch.device("cpu"))
            return function(*args, **kwargs)

    return call
