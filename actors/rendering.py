"""Rendered frames as the observation, also on a machine without a screen."""

import contextlib
import ctypes
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from volery.common import machine
from volery.common.errors import UserError

_GL_PACKAGES = "On Debian or Ubuntu: apt install libosmesa6, or libegl1 on a machine with a GPU."


def choose_mujoco_gl() -> None:
    """Sets MUJOCO_GL unless the user has. Call it before importing the environment, which is when MuJoCo reads it."""
    if not machine.has_screen() and "MUJOCO_GL" not in os.environ and (backend := machine.headless_gl()):
        os.environ["MUJOCO_GL"] = backend
    _keep_triton_apart_from_osmesa()


def _keep_triton_apart_from_osmesa() -> None:
    """Triton and OSMesa each have their own LLVM. PyOpenGL makes OSMesa's global, and Triton would crash in it.

    CUDA builds of torch import Triton at any time, as for an optimiser or an export. So its library is loaded now,
    bound to its own symbols, which works whether or not OSMesa is there already.
    """
    wanted = {os.environ.get(name, "").strip().lower() for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    if "osmesa" in wanted and (triton := importlib.util.find_spec("triton")) and triton.origin:
        for library in Path(triton.origin).parent.glob("_C/libtriton*.so"):
            with contextlib.suppress(OSError):  # then torch cannot load it either
                ctypes.CDLL(str(library), getattr(os, "RTLD_DEEPBIND", 0))


_keep_triton_apart_from_osmesa()  # if the user chose OSMesa, importing any MuJoCo environment loads it


def require_gl() -> None:
    if not os.environ.get("MUJOCO_GL") and not machine.has_screen():
        raise UserError(f"MuJoCo needs a GL library to render without a screen, and none is installed.\n{_GL_PACKAGES}")


def make_rendered(make: Callable[..., gym.Env[Any, Any]], is_mujoco: bool, size: int) -> gym.Env[Any, Any]:
    """Makes an env whose observation is its rendered frame. `make` is given the arguments that turn rendering on."""
    backend = os.environ.get("MUJOCO_GL")
    if is_mujoco:
        require_gl()
    try:
        frame = {"width": size, "height": size} if is_mujoco else {}
        return gym.wrappers.AddRenderObservation(make(render_mode="rgb_array", **frame))
    except UserError:
        raise
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"the environment cannot render: {error}") from error
    except Exception as error:  # each GL binding fails in its own way
        raise UserError(
            f"the environment cannot render: {type(error).__name__}: {error}\n"
            'With render_mode="rgb_array", its render() must return an array.\n'
            f"If it uses MuJoCo (MUJOCO_GL is {backend or 'not set'}), that needs a GL library. {_GL_PACKAGES}"
        ) from error
