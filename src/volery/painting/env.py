"""`volery:Paint-v0`: copy a picture onto a black canvas with a fixed number of brush strokes."""

import bisect
import functools
import hashlib
import logging
import os
import weakref
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from volery import UserError, find_pictures, picture_size, read_picture
from volery.painting.strokes import STROKE_NUMBERS, lay_strokes, to_bytes, to_floats

MIN_FIRST_ERROR = 0.01
"""Rewards are divided by the blank canvas's error, or by this if the picture is nearly black."""
_CACHE_BYTES = 128 << 20
_NAMED_FILES = 5

Picture = NDArray[np.uint8]
Observation = dict[str, Any]

logger = logging.getLogger(__name__)


class _Pictures:
    """The readable pictures of a folder, at one size. The environments of a process share them."""

    def __init__(self, folder: Path, size: int) -> None:
        self.read = functools.lru_cache(_CACHE_BYTES // (3 * size**2))(lambda path: read_picture(path, (size, size)))
        self.paths, problems = [], []
        for path in find_pictures(folder):
            try:
                picture_size(path)
                self.paths.append(path)
            except UserError as error:
                problems.append(str(error))
        named = "".join(f"\n{problem}" for problem in problems[:_NAMED_FILES])
        if not self.paths:
            raise UserError(f"{folder} holds no picture that can be read, such as a JPEG or PNG file.{named}")
        if problems:
            _warn_once(f"{len(problems)} of the pictures in {folder} are left out:{named}")
        pairs = sorted((_draw(path.relative_to(folder)), path) for path in self.paths)
        self.draws, self.paths = [draw for draw, _ in pairs], [path for _, path in pairs]


def _draw(name: Path) -> float:
    """A random number from 0 to 1 that depends on the name alone. So adding pictures moves no other one."""
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()) / 2**256


@functools.lru_cache(1000)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


_IN_USE: weakref.WeakValueDictionary[tuple[Path, int], _Pictures] = weakref.WeakValueDictionary()


class PaintEnv(gym.Env[Observation, NDArray[np.float32]]):
    """An action is a bundle of strokes. The reward is the fall in squared error, as a fraction of the first error.

    `images` is a folder of pictures, which are stretched to `size` pixels a side. An episode has `steps` actions of
    `strokes` strokes each. The fraction `held_out` of the pictures is used for evaluation, and never for training.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (as Gymnasium declares it)

    def __init__(
        self,
        images: str | os.PathLike[str] | None = None,
        size: int = 128,
        steps: int = 40,
        strokes: int = 5,
        held_out: float = 0.1,
        for_evaluation: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if not images or not isinstance(images, str | os.PathLike):
            raise UserError("""Paint-v0 needs a folder of pictures: --env-kwargs '{"images": "FOLDER"}'""")
        _require("size", size, range(8, 129, 8), "a multiple of 8, up to 128")
        _require("steps", steps, range(1, 1001), "a whole number from 1 to 1,000")
        _require("strokes", strokes, range(1, 101), "a whole number from 1 to 100")
        if not (isinstance(held_out, int | float) and 0 <= held_out < 1):
            raise UserError(f"Paint-v0's held_out is {held_out!r}, but must be a fraction, at least 0 and below 1.")
        key = Path(images).expanduser().absolute(), size
        self._pictures = _IN_USE.get(key) or _IN_USE.setdefault(key, _Pictures(*key))
        self.paths = _split(self._pictures, held_out, images)[for_evaluation]
        """The pictures that its episodes choose from."""
        self._steps, self._for_evaluation, self.render_mode = steps, for_evaluation, render_mode
        image = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.observation_space = spaces.Dict(canvas=image, target=image, step=spaces.Discrete(steps + 1))
        self.action_space = spaces.Box(0, 1, (strokes, STROKE_NUMBERS), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """In evaluation, consecutive seeds go through the held-out pictures in turn."""
        super().reset(seed=seed)
        in_turn = self._for_evaluation and seed is not None
        self._target = self._read(seed or 0 if in_turn else int(self.np_random.integers(len(self.paths))))
        self._canvas, self._step = np.zeros_like(self._target), 0
        self._first_error = self._error = squared_error(self._canvas, self._target)
        return self._observation(), {"error": self._error}

    def step(self, action: NDArray[np.float32]) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        lay_strokes(canvas := to_floats(self._canvas), action)
        self._canvas, self._step = to_bytes(canvas), self._step + 1
        before, self._error = self._error, squared_error(self._canvas, self._target)
        reward = (before - self._error) / max(self._first_error, MIN_FIRST_ERROR)
        return self._observation(), reward, self._step >= self._steps, False, {"error": self._error}

    def render(self) -> Any:
        return np.hstack([self._target, self._canvas])

    def _observation(self) -> Observation:
        return {"canvas": self._canvas.copy(), "target": self._target.copy(), "step": self._step}

    def _read(self, index: int) -> Picture:
        """A file that was cut short has a sound header, so it is found only now."""
        while self.paths:
            try:
                picture: Picture = self._pictures.read(self.paths[index % len(self.paths)])
                return picture
            except UserError as error:
                _warn_once(f"{error} It is left out.")
                del self.paths[index % len(self.paths)]
        raise UserError(f"none of the pictures for {'evaluation' if self._for_evaluation else 'training'} can be read.")


def squared_error(canvas: Picture, target: Picture) -> float:
    """The mean over pixels and colours, which go from 0 to 1."""
    difference = canvas.astype(np.int32) - target
    return float(np.mean(difference * difference)) / 255**2


def _split(pictures: _Pictures, held_out: float, folder: object) -> tuple[list[Path], list[Path]]:
    """Returns the pictures for training, and those for evaluation."""
    paths = pictures.paths
    if not held_out:
        return list(paths), list(paths)
    if len(paths) == 1:
        raise UserError(
            f"{folder} holds one picture, so none can be held out for evaluation.\n"
            'Add pictures, or train and evaluate on this one with "held_out": 0 in --env-kwargs.'
        )
    count = min(max(bisect.bisect(pictures.draws, held_out), 1), len(paths) - 1)
    return paths[count:], paths[:count]


def _require(name: str, value: object, allowed: range, wording: str) -> None:
    if type(value) is not int or value not in allowed:
        raise UserError(f"Paint-v0's {name} is {value!r}, but must be {wording}.")
