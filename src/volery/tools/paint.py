"""`volery paint`: painting a picture with a trained painter, and writing the result."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from volery.actors.video import open_video, video_file
from volery.common.errors import UserError
from volery.common.locations import Location, locate, write_atomically
from volery.common.pictures import PICTURE_SUFFIXES, encode_picture, read_picture
from volery.common.spec import Array
from volery.common.user_code import import_module
from volery.painting.composition import MAX_GRID, Stroke, compose
from volery.painting.drawing import draw_frames, draw_svg
from volery.painting.strokes import STROKE_NUMBERS
from volery.runs.loaded import LoadedPolicy
from volery.runs.outputs import output_path

_VIDEO_SIDE, _MAX_FRAMES, _MIN_SECONDS, _MAX_FPS, _LAST_FRAME_SECONDS = 512, 200, 4, 25, 2


def paint(run: str, which: str, image: str, out: str, grid: int, trust_code: bool = False) -> int:
    """Returns the number of strokes."""
    if not 1 <= grid <= MAX_GRID:
        raise UserError(f"--grid is {grid:,}, but must be from 1 to {MAX_GRID}.")
    picture = read_picture(source := Path(image).expanduser())
    policy = LoadedPolicy(locate(run), which, trust_code)
    leaves = policy.spec.observation
    if leaves.keys() != {"obs/canvas", "obs/target", "obs/step"} or policy.spec.action.shape[1:] != (STROKE_NUMBERS,):
        raise UserError(f"{run} was not trained on volery:Paint-v0, so it cannot paint.")
    path = output_path(out, ".svg", ".mp4", *PICTURE_SUFFIXES, made_from=source)
    if (suffix := path.suffix.lower()) == ".mp4":
        import_module("imageio_ffmpeg", "a video")

    def act(observations: dict[str, Array]) -> Any:
        policy.reset()
        return policy.act(observations)

    strokes = compose(act, picture, leaves["obs/canvas"].raw_shape[0], int(leaves["obs/step"].high[0]), grid)
    size = picture.shape[0], picture.shape[1]
    if suffix in (".gif", ".mp4"):
        _write_animation(path, strokes, size)
    elif suffix == ".svg":
        write_atomically(path, draw_svg(strokes, size).encode())
    else:
        write_atomically(path, encode_picture(next(draw_frames(strokes, size, 1)), suffix))
    return len(strokes)


def _write_animation(path: Location, strokes: Sequence[Stroke], size: tuple[int, int]) -> None:
    height, width = (max(2, round(side * _VIDEO_SIDE / max(size))) for side in size)
    frames = list(draw_frames(strokes, (height, width), _MAX_FRAMES))
    fps = min(max(len(frames) // _MIN_SECONDS, 1), _MAX_FPS)
    frames += frames[-1:] * (_LAST_FRAME_SECONDS * fps)
    if path.suffix.lower() == ".gif":  # Pillow chooses a palette for each frame, which shows colours far better
        first, *rest = map(Image.fromarray, frames)
        first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000 // fps, loop=0)
        write_atomically(path, file.getvalue())
    else:
        with video_file(path) as partial, contextlib.closing(open_video(partial, height, width, fps)) as writer:
            for frame in frames:
                writer.send(frame)
