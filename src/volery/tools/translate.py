"""Applying a translator to a picture, or to a folder of them."""

from pathlib import Path

from volery.common.errors import UserError
from volery.common.locations import locate, storage_at, write_atomically
from volery.common.pictures import PICTURE_SUFFIXES, encode_picture, find_pictures, read_picture
from volery.learner.backend.hardware import resolve_device
from volery.learner.translation.translator import Translator
from volery.runs.outputs import output_path, refuse_if_irreplaceable
from volery.runs.translators import translator_file


def apply_translator(run: str, image: str, out: str, reverse: bool) -> tuple[int, list[str]]:
    """Returns how many pictures it wrote and, for a folder, why the others could not be read."""
    translator = Translator(translator_file(run), reverse, resolve_device("auto"))
    given, destination = Path(image).expanduser(), locate(out)
    if not given.is_dir():
        picture, path = read_picture(given), output_path(out, *PICTURE_SUFFIXES, made_from=given)
        write_atomically(path, encode_picture(translator(picture), path.suffix))
        return 1, []
    if not (paths := find_pictures(given)):
        raise UserError(f"{image} holds no picture, such as a JPEG or PNG file.")
    if (found := storage_at(destination)).is_file() or found.iterdir():
        raise UserError(f"{out} exists. For a folder of pictures, --out must be a new or empty folder.")
    refuse_if_irreplaceable(destination)
    problems = []
    for each in paths:
        try:
            picture = read_picture(each)
        except UserError as error:
            problems.append(str(error))
        else:
            path = output_path(destination / each.relative_to(given).as_posix())
            write_atomically(path, encode_picture(translator(picture), each.suffix))
    return len(paths) - len(problems), problems
