"""The config of a run: its top-level settings, and a section for each component."""

import json
import os
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny

from volery.actors.config import ActorsConfig, AtariConfig, EnvKwargs, EvalConfig, PixelsConfig
from volery.actors.env_factory import EnvFactory
from volery.actors.space_descriptions import spaces_from_json, spaces_to_json
from volery.actors.wrappers import Wrappers
from volery.common.address import Address
from volery.common.cluster import ResourceConfig
from volery.common.ray_job import job_address
from volery.common.roles import DEFAULT_START_SECONDS
from volery.common.settings import Count, Names, PathText, Positive, PositiveCount, Settings, as_list
from volery.common.store import REDIS_VARIABLE
from volery.common.user_code import split_import_path
from volery.config.stop import OrNone, StopConfig
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.trainer import LearnerConfig
from volery.replay_server.config import ReplayConfig

NO_ENV = "none"
"""The `env` of a run whose steps all come from outside clients or from --demos."""
NO_ENV_LABELS = "data", "clients"
NO_ENV_GIVEN = "no environment was given. Add --env ID, such as --env Pendulum-v1."
TrackerName = Literal["wandb", "mlflow"]


def _checked_spaces(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=repr)
    try:
        return spaces_to_json(*spaces_from_json(text))
    except ValueError as error:
        raise ValueError(f"cannot be used, as {error}") from None


class CheckpointConfig(Settings):
    """How often checkpoints are saved, and how many are kept."""

    every_seconds: Positive = 30.0
    """Seconds between checkpoints. A restarted learner repeats the updates since the last one, so lower it to lose less
    work in a crash.
    """
    keep: PositiveCount = 3
    """Number of checkpoints to keep. If the newest is damaged, an older one is used."""


class RunCheckpointConfig(CheckpointConfig):
    """The same for a run that trains a policy."""

    policy_every: Count = 0
    """Keep the policy at every so many steps, as policy/STEPS.safetensors in the run folder. 0 keeps none."""


class RecoveryConfig(Settings):
    """When a worker counts as hung, and when repeated failures end the run."""

    hang_seconds: Annotated[float, Field(ge=1)] = 60.0
    """Seconds without a heartbeat after which a worker is restarted. Raise it if one step or reset of an actor's
    environments can take longer.
    """
    start_seconds: Annotated[float, Field(ge=1)] = DEFAULT_START_SECONDS
    """Seconds that a worker may take to start, to compile or to close its environments. It is also how long the store
    (Redis, or the embedded one) or the run's bucket may be unreachable before the run fails.
    """
    max_repeats: PositiveCount = 4
    """Number of failures of one worker, with no progress in between, that end the run."""


class Config(Settings):
    """All the settings of a run."""

    format: Literal[1, 2] = 2
    """Version of the config format. A run keeps the version that it was started with."""
    algorithm: str
    """The algorithm: a built-in name such as sac, or your own as module:Class."""
    env: Annotated[str, Field(min_length=1)]
    """The environment: a Gymnasium id, module:Id or module:factory. Modules in the working directory can be imported.
    A run with --listen, and an offline one, need none."""
    env_kwargs: EnvKwargs = Field(default_factory=dict)
    """Keyword arguments for the environment, as JSON or a TOML table."""
    wrappers: Wrappers = ()
    """Gymnasium wrappers to apply, innermost first: import paths separated by commas. To pass arguments to them, use
    JSON.
    """
    info_keys: Names = ()
    """Keys of the environment's info dict to log as metrics, separated by commas. Their values must be numbers."""
    action_mask: Literal["auto", "info", "none"] = "auto"
    """Where to find the mask of allowed actions: auto calls the environment's action_masks() if it has that method,
    info reads info["action_mask"], and none does neither. An action_mask in the observation is always used.
    """
    intervention_key: Annotated[str, Field(min_length=1)] | None = None
    """The key of the environment's info that holds the executed action, in steps where somebody took over. That action
    is stored, and such steps are sampled with the demonstrations."""
    listen: Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))] | None = None
    """HOST:PORT at which to take steps from outside clients, which use volery.connect and the token in the run
    folder."""
    spaces: Annotated[str, BeforeValidator(_checked_spaces)] | None = None
    """For a run without an environment: its observation_space and action_space, as JSON or a TOML table. By default
    those of the first client, or of --demos in an offline run."""
    demos: PathText | None = None
    """Demonstrations to learn from: a file written by `volery record`, a .npz or .npy file, a folder of such files, or
    a Minari dataset.
    """
    presets: Names = ()
    """Presets to apply by name, after those that the environment's id selects."""
    init_from: PathText | None = None
    """A run folder or policy file to take the initial weights from. Its network and observation settings are carried
    over. By default the weights are random.
    """
    callback: Annotated[Annotated[str, Field(min_length=1)] | None, OrNone] = None
    """A function to call as the run goes on, as module:name. It can stop the run, save the policy and change the
    environments."""
    track: Annotated[
        tuple[TrackerName, ...],
        BeforeValidator(lambda names: sorted({str(x).lower() for x in as_list(names)} - {"none"})),
    ] = ()
    """Send the config, the metrics and videos to wandb, mlflow or both. Each takes its server from its usual
    environment variables."""
    steps: PositiveCount = 100_000
    """Total environment steps to train for, summed over all actors. For an offline run, which collects none, it is the
    number of updates.
    """
    seed: Count = 0
    """Random seed, from which all of the run's random numbers are derived."""
    forget_env_values: bool = Field(False, exclude=True)
    """On a resume, drop the values that a callback has set in the environments. Not stored with the run."""
    runtime: Literal["ray", "inline"] = "ray"
    """How to run: ray gives each actor, replay shard and the learner its own process. inline runs them in turn in one
    process, which makes the run reproducible from its seed.
    """
    address: str | None = Field(None, exclude=True)
    """Address of a running Ray cluster to join: HOST:PORT, or auto. This machine must be one of its nodes. By default
    the run starts a private cluster, unless it is a Ray job. Not stored with the run.
    """
    autoscaling: bool = Field(False, exclude=True)
    """Set this if the cluster adds nodes on demand. The run then reserves whole CPUs, and waits for resources that are
    not there yet. Not stored with the run.
    """
    redis: str | None = Field(default_factory=lambda: os.environ.get(REDIS_VARIABLE), exclude=True, repr=False)
    """URL of a Redis server to carry weights and heartbeats between processes (the store). The default is
    $VOLERY_REDIS, or an embedded store if that is unset. Not stored with the run.
    """
    metrics_host: str = Field("127.0.0.1", exclude=True)
    """Address on which Prometheus metrics are served at /metrics, without a password. Not stored with the run."""
    metrics_port: Annotated[int, Field(ge=0, le=65_535)] = Field(0, exclude=True)
    """Port on which Prometheus metrics are served; 0 picks a free one. Not stored with the run."""
    pixels: PixelsConfig = PixelsConfig()
    atari: AtariConfig = AtariConfig()
    actors: ActorsConfig = ActorsConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    stop: StopConfig = StopConfig()
    checkpoint: RunCheckpointConfig = RunCheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    algo: SerializeAsAny[AlgorithmConfig]

    @property
    def env_factory(self) -> EnvFactory:
        return EnvFactory(
            self.env,
            self.env_kwargs,
            self.pixels,
            self.atari,
            self.wrappers,
            self.info_keys,
            self.action_mask,
            intervention_key=self.intervention_key,
        ).with_objects()

    @property
    def has_env(self) -> bool:
        return self.env != NO_ENV

    @property
    def task_name(self) -> str:
        """The environment, or what takes its place, for messages."""
        return self.env if self.has_env else "the client" if self.listen else "the data"

    @property
    def env_label(self) -> str:
        """The same, for the status and for the names of folders."""
        return self.env if self.has_env else NO_ENV_LABELS[bool(self.listen)]

    @property
    def is_deterministic(self) -> bool:
        """Whether no result may depend on how long anything takes, as in an inline run."""
        return self.runtime == "inline"

    @property
    def may_exceed_steps(self) -> bool:
        """Outside clients never wait, so they may deliver more than `steps`."""
        return bool(self.listen)

    @property
    def may_have_interventions(self) -> bool:
        return bool(self.listen or self.intervention_key)

    @property
    def for_evaluation(self) -> Self:
        """The config with the evaluation's environment as its `env`."""
        own = self.eval.env or self.env
        kwargs = (self.env_kwargs if own == self.env else {}) | self.eval.env_kwargs
        plain = self.eval.model_copy(update={"env": None, "env_kwargs": {}})
        return self.model_copy(update={"env": own, "env_kwargs": kwargs, "eval": plain})

    @property
    def modules(self) -> set[str]:
        """The modules that the config's import paths name."""
        paths = [path for path in (self.env, self.algorithm) if ":" in path]
        paths += [*(str(wrapper["name"]) for wrapper in self.wrappers), *filter(None, [self.algo.network])]
        return {split_import_path(path)[0] for path in paths}

    @property
    def steps_per_callback(self) -> int:
        return max(1, min(1_000, self.steps // 100))

    @property
    def has_own_model(self) -> bool:
        """Whether the algorithm or the network is the user's own code."""
        return ":" in self.algorithm or bool(self.algo.network)

    @property
    def cluster(self) -> str | None:
        """The address of the Ray cluster to join, if any."""
        return self.address or (job_address() if self.runtime == "ray" else None)

    def with_actors(self, count: int) -> Self:
        return self.model_copy(update={"actors": self.actors.model_copy(update={"count": count})})

    def to_toml(self) -> str:
        values = self.model_dump(mode="json", exclude_none=True)
        values["env_kwargs"] = json.dumps(self.env_kwargs)  # TOML has no null
        values["eval"]["env_kwargs"] = json.dumps(self.eval.env_kwargs)
        values["wrappers"] = json.dumps(self.wrappers)
        return tomli_w.dumps(values)


_CHANGEABLE_KEYS = (
    *("steps", "runtime", "address", "autoscaling", "redis", "metrics_host", "metrics_port", "info_keys"),
    *("callback", "track", "listen", "forget_env_values"),
    *("actors.count", "replay.shards", "replay.compress", "replay.deduplicate", "replay.mirror"),
    *(f"{section}.{key}" for section in ("actors", "replay") for key in ResourceConfig.model_fields),
    *("learner.", "eval.", "stop.", "checkpoint.", "recovery."),
)


def is_changeable(key: str) -> bool:
    """Whether a resumed run may differ from the stored one in this dotted key."""
    return key in _CHANGEABLE_KEYS or f"{key.partition('.')[0]}." in _CHANGEABLE_KEYS
