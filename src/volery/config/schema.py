"""The whole config of a run."""

import json
import os
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, JsonValue, SerializeAsAny

from volery.actors.config import ActorsConfig, AtariConfig, EvalConfig, PixelsConfig
from volery.actors.env_factory import EnvFactory
from volery.actors.wrappers import Wrappers
from volery.common.cluster import ResourceConfig, job_address
from volery.common.settings import Count, FromJson, Names, Positive, PositiveCount, Settings
from volery.common.store import REDIS_VARIABLE
from volery.common.user_code import split_import_path
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.trainer import LearnerConfig
from volery.replay_server.config import ReplayConfig


class CheckpointConfig(Settings):
    every_seconds: Positive = 30.0
    """Between checkpoints. A restarted learner repeats the updates since the last one."""
    keep: PositiveCount = 3
    """Checkpoints kept. An older one is used if a newer one is damaged."""


class RecoveryConfig(Settings):
    hang_seconds: Annotated[float, Field(ge=1)] = 60.0
    """A role that is silent this long is replaced. It must exceed the slowest step or reset of one actor's envs."""
    start_seconds: Annotated[float, Field(ge=1)] = 600.0
    """The same, while a role starts, compiles or closes its environments; and how long the store may be away."""
    max_repeats: PositiveCount = 4
    """Faults of one role, with no progress in between, that end the run."""


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Config(Settings):
    format: Literal[1, 2] = 2
    """The version of this format. A run keeps the one that it was started with."""
    algorithm: str
    """The name of one, or module:Class."""
    env: Annotated[str, Field(min_length=1)]
    """A Gymnasium id, module:Id or module:factory. The working directory is importable."""
    env_kwargs: Annotated[dict[str, JsonValue], FromJson] = Field(default_factory=dict)
    """Arguments for the environment: a table, or JSON."""
    wrappers: Wrappers = ()
    """Gymnasium wrappers by import path, innermost first: with commas between them, or as JSON, to give arguments."""
    info_keys: Names = ()
    """Numbers in the environment's info that become metrics, with commas between them."""
    action_mask: Literal["auto", "info", "none"] = "auto"
    """Where the allowed actions are found, unless the observation has an action_mask: auto takes the environment's
    method action_masks(), if it has one, and info the key action_mask."""
    demos: Annotated[str, BeforeValidator(_path), Field(min_length=1)] | None = None
    """Demonstrations: what `volery record` wrote, a .npz or .npy file, a folder of those, or a Minari dataset."""
    presets: Names = ()
    """Named presets, applied after those that match the env id."""
    init_from: Annotated[str, BeforeValidator(_path), Field(min_length=1)] | None = None
    """A run folder or policy file whose weights this run starts from, with its network and observation settings."""
    steps: PositiveCount = 100_000
    """Env steps to store, over all actors. For bc, which takes none, updates."""
    seed: Count = 0
    """From which every random stream is derived."""
    runtime: Literal["ray", "inline"] = "ray"
    """ray gives each role a process. inline steps them in turn in one, and is reproducible from the seed."""
    address: str | None = Field(None, exclude=True)
    """A running Ray cluster of which this machine is a node: HOST:PORT, or auto. By default the run starts a private
    one, unless it is a Ray job. Not stored."""
    autoscaling: bool = Field(False, exclude=True)
    """The cluster adds nodes on demand: reserve whole CPUs, and wait for what does not fit yet. Not stored."""
    redis: str | None = Field(default_factory=lambda: os.environ.get(REDIS_VARIABLE), exclude=True, repr=False)
    """The URL of a Redis server to use as the store. By default $VOLERY_REDIS, or else embedded. Not stored."""
    metrics_host: str = Field("127.0.0.1", exclude=True)
    """The address that serves /metrics, which needs no password. Not stored."""
    metrics_port: Annotated[int, Field(ge=0, le=65_535)] = Field(0, exclude=True)
    """Its port. 0 takes any free one. Not stored."""
    pixels: PixelsConfig = PixelsConfig()
    atari: AtariConfig = AtariConfig()
    actors: ActorsConfig = ActorsConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    algo: SerializeAsAny[AlgorithmConfig]

    @property
    def env_factory(self) -> EnvFactory:
        return EnvFactory(
            self.env, self.env_kwargs, self.pixels, self.atari, self.wrappers, self.info_keys, self.action_mask
        )

    @property
    def modules(self) -> set[str]:
        """Those that its import paths name."""
        paths = [path for path in (self.env, self.algorithm) if ":" in path]
        paths += [*(str(wrapper["name"]) for wrapper in self.wrappers), *filter(None, [self.algo.network])]
        return {split_import_path(path)[0] for path in paths}

    @property
    def has_own_model(self) -> bool:
        """Its algorithm or network is the user's."""
        return ":" in self.algorithm or bool(self.algo.network)

    @property
    def cluster(self) -> str | None:
        """The address of the Ray cluster to join, if any."""
        return self.address or (job_address() if self.runtime == "ray" else None)

    def with_actors(self, count: int) -> Self:
        return self.model_copy(update={"actors": self.actors.model_copy(update={"count": count})})

    def to_toml(self) -> str:
        plain = self.model_dump(mode="json", exclude_none=True)
        plain["env_kwargs"] = json.dumps(self.env_kwargs)  # TOML has no null
        plain["wrappers"] = json.dumps(self.wrappers)
        return tomli_w.dumps(plain)


_CHANGEABLE = (
    *("steps", "runtime", "address", "autoscaling", "redis", "metrics_host", "metrics_port", "info_keys"),
    *("actors.count", "replay.shards", "replay.compress"),
    *(f"{section}.{key}" for section in ("actors", "replay") for key in ResourceConfig.model_fields),
    *("learner.", "eval.", "checkpoint.", "recovery."),
)


def is_changeable(key: str) -> bool:
    """Whether a resumed run may differ from the stored one in this dotted key."""
    return key in _CHANGEABLE or f"{key.partition('.')[0]}." in _CHANGEABLE
