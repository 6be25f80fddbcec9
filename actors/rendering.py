"""Rendered frames as the observation, also on a machine without a screen."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from volery.common import machine
from volery.common.errors import UserError

_GL_PACKAGES = "On Debian or Ubuntu: apt install libosmesa6, or libegl1 on a machine with a GPU."


def make_rendered(make: Callable[..., gym.Env[Any, Any]], is_mujoco: bool, size: int) -> gym.Env[Any, Any]:
    """`make` takes the arguments that turn rendering on."""
    try:
        frame = {"width": size, "height": size} if is_mujoco else {}
        return gym.wrappers.AddRenderObservation(make(render_mode="rgb_array", **frame))
    except UserError:
        raise
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"the environment cannot render: {error}") from error
    except Exception as error:  # each GL binding fails in its own way
        gl = f"MUJOCO_GL is {os.environ.get('MUJOCO_GL', 'not set')}. {_GL_PACKAGES}"
        way_out = gl if is_mujoco else 'With render_mode="rgb_array", its render() must return an array.'
        raise UserError(f"the environment cannot render: {type(error).__name__}: {error}\n{way_out}") from error


def choose_mujoco_gl() -> None:
    """MuJoCo reads its backend when it is imported. The user's own choice stands."""
    if "MUJOCO_GL" in os.environ or machine.has_screen():
        return
    if (backend := machine.headless_gl()) is None:
        raise UserError(f"MuJoCo needs a GL library to render without a screen, and none is installed.\n{_GL_PACKAGES}")
    os.environ["MUJOCO_GL"] = backend
