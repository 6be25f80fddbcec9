"""Filming evaluation episodes."""

import contextlib
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from volery.actors.env_factory import AnyVectorEnv, Env, EnvFactory, single_spaces
from volery.actors.spaces import spec_from_spaces
from volery.common.errors import RunFailed, UserError, summarize_error
from volery.common.files import write_atomically
from volery.common.image import SMALLEST_IMAGE
from volery.common.spec import Array, Spec
from volery.common.user_code import import_module
from volery.telemetry.terminal import print_message

FILMED_EPISODES = 3
SUFFIXES = ".mp4", ".gif"
_USUAL_FPS, _SMALLEST_SIDE = 30, 256


class _Camera:
    """Takes what the environment renders or, if it renders nothing, the first image that the policy sees."""

    def __init__(self, env: Env | AnyVectorEnv, source: EnvFactory, spec: Spec, path: Path) -> None:
        small_too = source.pixels.model_copy(update={"smallest_image": SMALLEST_IMAGE})
        self._env, self._source, self._path = env, source, path
        self._spec = spec if spec.images else spec_from_spaces(*single_spaces(env), small_too)
        self._ffmpeg = import_module("imageio_ffmpeg", "a video")
        self._writer: Generator[None, Any, None] | None = None
        self._episodes = 0
        self._playing = False

    def reset(self, observation: Any, seed: int | None) -> None:
        """An episode that is scored has a seed. The reset that follows its end has none."""
        self._episodes += seed is not None
        self._playing = seed is not None and self._episodes <= FILMED_EPISODES
        self.shoot(observation)

    def shoot(self, observation: Any) -> None:
        if not self._playing:
            return
        frame = self._rendered()
        if frame is None:
            frame = self._observed(observation)
            if self._writer is None:
                print_message(
                    "the environment renders nothing, so the video shows what the policy sees", is_problem=True
                )
        if self._writer is None:
            self._writer = self._open(*frame.shape[:2])
        self._writer.send(np.ascontiguousarray(frame))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _rendered(self) -> Array | None:
        if self._source.name.is_atari:
            return None
        try:
            frame: Any = self._env.render()
        except NotImplementedError:
            return None
        except Exception as error:
            raise UserError(f"{self._source.id} cannot render: {summarize_error(error)}") from error
        if frame is None:
            return None
        image: Array = np.asarray(frame[0] if isinstance(self._env, VectorEnv) else frame)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (3, 4):
            raise UserError(f"render() must give uint8 [height, width, 3], and gave {image.dtype} {list(image.shape)}.")
        return image[..., :3]

    def _observed(self, observation: Any) -> Array:
        if not self._spec.images:
            raise UserError(
                f"{self._source.id} renders nothing, and its observations hold no image.\n"
                'Give it the argument render_mode, and a render() that returns an array when that is "rgb_array".'
            )
        name, leaf = next(iter(self._spec.images.items()))
        planes = self._spec.leaves(observation)[name].reshape(-1, *leaf.shape)[0]
        planes = planes if planes.dtype == np.uint8 else (255 * planes).astype(np.uint8)
        return np.stack(list(planes[-3:] if leaf.colour else planes[[-1] * 3]), axis=-1)

    def _open(self, height: int, width: int) -> Generator[None, Any, None]:
        zoom = -(-_SMALLEST_SIDE // min(height, width))
        sized = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor,pad=ceil(iw/2)*2:ceil(ih/2)*2"  # H.264 needs even sides
        fps = 60 if self._source.name.is_atari else self._env.metadata.get("render_fps") or _USUAL_FPS
        gif = {"codec": "gif", "pix_fmt_out": "rgb8"} if self._path.suffix == ".gif" else {}
        writer: Generator[None, Any, None] = self._ffmpeg.write_frames(
            str(self._path),
            (width, height),
            fps=fps / self._source.pixels.action_repeat,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", sized],
            **gif,
        )
        writer.send(None)
        return writer


class _Filmed:
    env: Any
    camera: _Camera

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self.camera.reset(result[0], seed)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.camera.shoot(result[0])
        return result


class _FilmedEnv(_Filmed, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _FilmedVectorEnv(_Filmed, VectorWrapper):
    pass


@contextlib.contextmanager
def filmed(source: EnvFactory, spec: Spec, path: Path) -> Iterator[Env | AnyVectorEnv]:
    """An environment whose first episodes are in `path` once the block has ended well."""
    with tempfile.TemporaryDirectory() as scratch:
        partial, env = Path(scratch, f"video{path.suffix.lower()}"), source.make_for_video()
        wrapped = _FilmedVectorEnv(env) if isinstance(env, VectorEnv) else _FilmedEnv(env)
        wrapped.camera = _Camera(env, source, spec, partial)
        with contextlib.closing(wrapped.camera):
            yield wrapped
        if not partial.exists() or not partial.stat().st_size:
            raise RunFailed("ffmpeg wrote no video. Its message is above.")
        write_atomically(path, partial.read_bytes())
