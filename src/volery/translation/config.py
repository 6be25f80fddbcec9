"""The settings of a translator's run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import Field, SerializeAsAny, ValidationError
from pydantic.fields import FieldInfo

from volery.common.cluster import ResourceConfig
from volery.common.errors import UserError, did_you_mean
from volery.common.settings import Count, PathText, PositiveCount, Settings
from volery.config.keys import FlatSettings, fields, flatten, nest, read_toml, section
from volery.config.layers import requirement
from volery.config.schema import CheckpointConfig
from volery.learner.trainer import LearnerConfig
from volery.learner.translation.algorithms import TRANSLATORS, GanConfig
from volery.learner.translation.networks import MIN_SIDE
from volery.learner.translation.translator import MAX_SIDE
from volery.runs.folder import RunFolder

MIN_PICTURES = 10
_CHANGEABLE = "steps", "metrics_host", "metrics_port", "learner.", "checkpoint."
_NOT_FOR_USERS = {"format", *(f"learner.{name}" for name in ResourceConfig.model_fields)}
_LOCAL_DEFAULTS: FlatSettings = {
    "steps": 1_000,
    "algo.generator": "local",
    "algo.batch_size": 4,
    "algo.channels": 16,
    "algo.discriminator_halvings": 1,
    "algo.learning_rate": 2e-3,
    "algo.cycle_weight": 0.2,
    "algo.identity_weight": 0.0,
}


class TranslationConfig(Settings):
    """All the settings of a translator's run."""

    format: Literal[2] = 2
    source: PathText
    """Pictures with the look to translate from: a folder of pictures, a video, a file of `volery record`, or a .npy
    file of uint8 frames."""
    target: PathText
    """Pictures with the look to translate to, in any of the same forms."""
    paired: bool = False
    """Train pix2pix on pairs, and not CycleGAN. In folders, a pair has the same name but for its extension. Videos and
    files are paired frame by frame."""
    key: str | None = None
    """Which image to take from recorded episodes whose observations hold several."""
    size: Annotated[Count, Field(ge=MIN_SIDE, le=MAX_SIDE)] | None = None
    """Stretch all pictures to this many pixels a side. By default they get the source's most common size, scaled down
    to at most 256."""
    max_pictures: Annotated[Count, Field(ge=MIN_PICTURES)] = 5_000
    """The most pictures to take from each side, spread over all of it. They are all held in memory."""
    steps: PositiveCount = 200_000
    """Updates to train for. The default is 1,000 for the local generator. Otherwise it is 40,000 for pictures of up
    to 128 pixels, and 4,000 up to 64."""
    seed: Count = 0
    """Random seed, from which all of the run's random numbers are derived."""
    metrics_host: str = Field("127.0.0.1", exclude=True)
    """Address on which Prometheus metrics are served at /metrics, without a password. Not stored with the run."""
    metrics_port: Annotated[int, Field(ge=0, le=65_535)] = Field(0, exclude=True)
    """Port on which Prometheus metrics are served; 0 picks a free one. Not stored with the run."""
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    algo: SerializeAsAny[GanConfig]

    @property
    def algorithm(self) -> Literal["cyclegan", "pix2pix"]:
        return "pix2pix" if self.paired else "cyclegan"

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def translation_fields(algorithm: str) -> dict[str, FieldInfo]:
    found = fields(TRANSLATORS[algorithm].Config, TranslationConfig)
    return {key: field for key, field in found.items() if key not in _NOT_FOR_USERS}


def new_config(
    settings: Mapping[str, Any], side: int | None = None, has_fixed_background: bool = False
) -> TranslationConfig:
    """Checks the user's settings. Once the pictures are known, the defaults that depend on them are added."""
    given = {key: value for key, value in flatten(settings, "the command").items() if value is not None}
    if not {"source", "target"} <= given.keys():
        raise UserError("name both sets of pictures, as in: volery translate --source sim --target real")
    algorithm = _validated(given, None).algorithm
    _refuse_unknown(given, algorithm)
    if side:
        is_local = given.get("algo.generator", "local" if has_fixed_background else "resnet") == "local"
        defaults = _LOCAL_DEFAULTS if is_local and algorithm == "cyclegan" else _defaults_for(side)
        given = {key: x for key, x in defaults.items() if key in translation_fields(algorithm)} | given
    return _validated(given, algorithm)


def _defaults_for(side: int) -> FlatSettings:
    """The papers' settings are for 256 pixels a side."""
    if side <= 64:
        return _defaults_for(65) | {"steps": 4_000, "algo.batch_size": 4, "algo.channels": 16, "algo.blocks": 3}
    if side <= 128:
        return {"steps": 40_000, "algo.blocks": 6, "algo.discriminator_halvings": 2 if side < 128 else 3}
    return {}


def stored_translation(folder: RunFolder, changes: Mapping[str, Any]) -> TranslationConfig:
    """A run's settings, with the changes that a resume allows. The file does not choose where metrics are served."""
    stored = {key: x for key, x in flatten(read_toml(folder.config), "").items() if not key.startswith("metrics_")}
    algorithm, given = _validated(stored, None).algorithm, flatten(changes, "the command")
    _refuse_unknown(given, algorithm)
    if fixed := [key for key in given if not key.startswith(_CHANGEABLE)]:
        raise UserError(f"{fixed[0]} cannot change when a run is resumed.\nStart a new run in another folder.")
    return _validated(stored | given, algorithm)


def _refuse_unknown(given: FlatSettings, algorithm: str) -> None:
    known = translation_fields(algorithm)
    for key in given:
        if key not in known:
            raise UserError(
                f"{algorithm} has no setting {key}.{did_you_mean(key, known)}\nSee: volery translate --help"
            )


def _validated(values: FlatSettings, algorithm: str | None) -> TranslationConfig:
    """Without `algorithm`, it reads only what decides that."""
    prefix = "algo."
    if algorithm is None:
        values = {key: values[key] for key in ("source", "target", "paired") if key in values}
    try:
        algo = (TRANSLATORS[algorithm].Config if algorithm else GanConfig).model_validate(section(values, "algo"))
        prefix = ""
        return TranslationConfig.model_validate(nest(values) | {"algo": algo})
    except ValidationError as error:
        first = error.errors()[0]
        key = prefix + ".".join(map(str, first["loc"]))
        raise UserError(f"{key} is {values.get(key)!r:.100}, but {requirement(first)}.") from None
