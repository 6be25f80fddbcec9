"""Finding the translator that a path names, and putting it between a run's environments and its policy."""

import torch

from volery.actors.config import PixelsConfig
from volery.actors.step_result import BatchedEnvs
from volery.actors.translated import TranslatedEnvs, translated_columns
from volery.common.errors import UserError
from volery.common.locations import AnyPath, storage_at
from volery.common.spec import Spec
from volery.common.storage import Readable
from volery.learner.translation.translator import Translator
from volery.runs.folder import RunFolder


def translator_file(path: AnyPath) -> Readable:
    """`path` is the file itself, a run of `volery translate`, or a run that was trained with a translator."""
    if (file := storage_at(path)).is_file():
        return file
    if not (folder := RunFolder.existing(path)).translator.exists():
        raise UserError(f"{folder} holds no translator. `volery translate` writes one with each checkpoint.")
    return folder.translator


def describe_translation(pixels: PixelsConfig) -> str:
    direction = "target to its source" if pixels.reverse_translator else "source to its target"
    return f"frames go through the translator {pixels.translator}, from its {direction}"


def with_translator(
    envs: BatchedEnvs, spec: Spec, pixels: PixelsConfig, file: Readable, device: torch.device | None = None
) -> BatchedEnvs:
    """Returns `envs` as they are if the settings name no translator."""
    if not pixels.translator:
        return envs
    try:
        translator = Translator(file, pixels.reverse_translator, device)
    except BaseException:
        envs.close()
        raise
    return TranslatedEnvs(envs, spec, translated_columns(pixels, spec), translator.frames)
