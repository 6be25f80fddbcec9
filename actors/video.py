"""Recording evaluation episodes as a video."""

import contextlib
import logging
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
from volery.common.image import SMALLEST_IMAGE
from volery.common.locations import Location, write_atomically
from volery.common.spec import Array, Spec
from volery.common.user_code import import_module

VIDEO_EPISODES = 3
SUFFIXES = ".mp4", ".gif"
_DEFAULT_FPS, _MIN_SIDE = 30, 256

logger = logging.getLogger(__name__)


class _VideoRecorder:
    """Records what the environment renders or, if it renders nothing, the first image that the policy sees."""

    def __init__(self, env: Env | AnyVectorEnv, env_factory: EnvFactory, spec: Spec, path: Path) -> None:
        with_small_images = env_factory.pixels.model_copy(update={"smallest_image": SMALLEST_IMAGE})
        self._env, self._env_factory, self._path = env, env_factory, path
        self._spec = spec if spec.images else spec_from_spaces(*single_spaces(env), with_small_images)
        import_module("imageio_ffmpeg", "a video")
        self._writer: Generator[None, Any, None] | None = None
        self._episodes = 0
        self._is_recording = False

    def reset(self, observation: Any, seed: int | None) -> None:
        """Only a reset with a seed starts a scored episode. The automatic reset after an episode has none."""
        self._episodes += seed is not None
        self._is_recording = seed is not None and self._episodes <= VIDEO_EPISODES
        self.add_frame(observation)

    def add_frame(self, observation: Any) -> None:
        if not self._is_recording:
            return
        frame = self._rendered()
        if frame is None:
            frame = self._observed(observation)
            if self._writer is None:
                logger.warning("the environment renders nothing, so the video shows what the policy sees")
        if self._writer is None:
            fps = 60 if self._env_factory.name.is_atari else self._env.metadata.get("render_fps") or _DEFAULT_FPS
            height, width = frame.shape[:2]
            zoom = -(-_MIN_SIDE // min(height, width))
            self._writer = open_video(self._path, height, width, fps / self._env_factory.pixels.action_repeat, zoom)
        self._writer.send(np.ascontiguousarray(frame))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _rendered(self) -> Array | None:
        if self._env_factory.name.is_atari:
            return None
        try:
            frame: Any = self._env.render()
        except NotImplementedError:
            return None
        except Exception as error:
            raise UserError(f"{self._env_factory.id} cannot render: {summarize_error(error)}") from error
        if frame is None:
            return None
        image: Array = np.asarray(frame[0] if isinstance(self._env, VectorEnv) else frame)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (3, 4):
            raise UserError(
                f"render() must return uint8 [height, width, 3], but returned {image.dtype} {list(image.shape)}."
            )
        return image[..., :3]

    def _observed(self, observation: Any) -> Array:
        if not self._spec.images:
            raise UserError(
                f"{self._env_factory.id} renders nothing, and its observations hold no image.\n"
                'Give it the argument render_mode, and a render() that returns an array when that is "rgb_array".'
            )
        name, leaf = next(iter(self._spec.images.items()))
        planes = self._spec.leaves(observation)[name].reshape(-1, *leaf.shape)[0]
        planes = planes if planes.dtype == np.uint8 else (255 * planes).astype(np.uint8)
        return np.stack(list(planes[-3:] if leaf.colour else planes[[-1] * 3]), axis=-1)


def open_video(path: Path, height: int, width: int, fps: float, zoom: int = 1) -> Generator[None, Any, None]:
    """Returns a writer to `send` frames to, each uint8 [height, width, 3]."""
    filters = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor,pad=ceil(iw/2)*2:ceil(ih/2)*2"  # H.264 needs even sides
    gif = {"codec": "gif", "pix_fmt_out": "rgb8"} if path.suffix == ".gif" else {}
    writer: Generator[None, Any, None] = import_module("imageio_ffmpeg", "a video").write_frames(
        str(path),
        (width, height),
        fps=fps,
        macro_block_size=1,
        ffmpeg_log_level="error",
        output_params=["-vf", filters],
        **gif,
    )
    writer.send(None)
    return writer


@contextlib.contextmanager
def video_file(path: Location) -> Iterator[Path]:
    """Yields a temporary file for ffmpeg, which replaces `path` if the block ends without an error."""
    with tempfile.TemporaryDirectory() as scratch:
        yield (partial := Path(scratch, f"video{path.suffix.lower()}"))
        if not partial.exists() or not partial.stat().st_size:
            raise RunFailed("ffmpeg wrote no video. Its message is above.")
        write_atomically(path, partial.read_bytes())


class _Recording:
    env: Any
    recorder: _VideoRecorder

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self.recorder.reset(result[0], seed)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.recorder.add_frame(result[0])
        return result


class _RecordingEnv(_Recording, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _RecordingVectorEnv(_Recording, VectorWrapper):
    pass


@contextlib.contextmanager
def recording_video(env_factory: EnvFactory, spec: Spec, path: Location) -> Iterator[Env | AnyVectorEnv]:
    """Yields an environment whose first episodes are written to `path` if the block ends without an error."""
    with video_file(path) as partial:
        env = env_factory.make_for_video()
        wrapped = _RecordingVectorEnv(env) if isinstance(env, VectorEnv) else _RecordingEnv(env)
        wrapped.recorder = _VideoRecorder(env, env_factory, spec, partial)
        with contextlib.closing(wrapped.recorder):
            yield wrapped
