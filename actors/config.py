"""The settings of actors, their environments and the evaluator."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from volery.common.chunk import MAX_ENVS
from volery.common.cluster import ResourceConfig
from volery.common.settings import Count, FromJson, Names, PathText, PositiveCount, Settings, UnitInterval

MAX_ACTORS = 4096

EnvKwargs = Annotated[dict[str, JsonValue], FromJson]


class ActorsConfig(ResourceConfig):
    """The `actors.*` settings."""

    count: Annotated[Count, Field(le=MAX_ACTORS)] = 2
    """Number of actor processes, which step the environments. By default, on Ray, a short trial of the environment
    picks enough to keep the learner busy, within the cores and memory; but 2 where the number changes what is learned,
    as in on-policy algorithms. Raise it if the actors are the bottleneck. With --listen it may be 0."""
    envs: Annotated[PositiveCount, Field(le=MAX_ENVS)] = 1
    """Number of environments in each actor (n_envs per process); they share one batched policy call. By default 1, or 8
    for on-policy algorithms; for a colocated tensor env, its own default or else 8. Raise it if an env step costs less
    than a policy call."""
    max_lag: Count | None = None
    """How many updates out of date an actor's policy may be before the actor waits. By default 256, or the updates due
    for two steps of every environment if that is more. For appo it is 2, and bounds the age of a step's weights when
    it is learned from. Raise it if the actors and the learner take turns waiting."""
    free_running: bool = False
    """Actors never wait for the learner, which suits environments that cannot pause. The learner may then do fewer
    updates than algo.updates_per_step asks for."""
    colocate: bool = False
    """Run one actor inside the learner's process and on its device, so that steps and weights stay there. It is the
    default for a tensor env, such as a GPU simulator, unless actors.count is above 1."""


ImageSize = Annotated[PositiveCount, Field(ge=8, le=1024)]


class PerKeyPixelsConfig(Settings):
    """Image settings for one part of the observation: an entry of `pixels.per_key`."""

    size: ImageSize | None = None
    """Resize this image to this many pixels a side. By default as pixels.size says."""
    grey: bool | None = None
    """Convert this image to greyscale. By default as pixels.grey says."""
    range: tuple[float, float] | None = None
    """The values that become black and white, such as a depth image's near and far. By default the space's bounds."""
    image: bool | None = None
    """Whether this part is an image. By default that is inferred from its shape and bounds."""
    translate: bool | None = None
    """Set this to false to keep this image from pixels.translator."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("its range must go from the lower number to the higher")
        return self


class PixelsConfig(Settings):
    """The `pixels.*` settings: image preprocessing, frame stacking and action repeat."""

    render: bool = False
    """Use the environment's rendered frames as the observation, in place of its own."""
    size: ImageSize | None = None
    """Resize images to this many pixels a side. By default, rendered frames, Atari games and images larger than 128
    become 84, and others keep their size. Lower it to save replay memory and compute."""
    smallest_image: ImageSize = 32
    """Minimum side of an image, in pixels: a smaller grid is read as plain numbers, such as tile codes. By default 32,
    but 8 if the algorithm (spr, drqv2) or one of its settings needs an image."""
    grey: bool = False
    """Convert colour images to greyscale, which takes a third of the memory."""
    stack: Annotated[PositiveCount, Field(le=64)] | None = None
    """Frame stack: how many of the latest observations the policy sees at once. By default 3 with colour images and 4
    with grey ones; 1 without images, or if the environment stacks frames itself."""
    action_repeat: Annotated[PositiveCount, Field(le=1000)] = 1
    """Action repeat (frame skip): how many times each action is applied. The repeats count as one step, and their
    rewards are summed."""
    per_key: Annotated[dict[str, PerKeyPixelsConfig], FromJson] = Field(default_factory=dict)
    """Image settings for single parts of the observation, by key, as a table or JSON. Each part may set size, grey,
    range (the values that become black and white, such as a depth image's near and far), image (whether it is one)
    and translate (false keeps it from the translator)."""
    translator: PathText | None = None
    """A run of `volery translate`, or its translator.safetensors. Every colour or grey frame is translated from its
    source's look to its target's, in training and in evaluation. The run keeps its own copy."""
    reverse_translator: bool = False
    """Translate frames from the target's look to the source's instead."""


class AtariConfig(Settings):
    """The `atari.*` settings, which apply to ALE's games."""

    sticky_actions: UnitInterval = 0.25
    """Sticky action probability (repeat_action_probability): the chance, at each frame, that the game repeats the
    previous action. 0 turns it off."""
    max_noops: Annotated[Count, Field(le=1000)] = 30
    """No-op starts (noop_max): each game begins with a random number of no-op frames, up to this many."""
    fire_on_reset: bool = False
    """Press FIRE after each reset, in the games that have that action."""
    life_ends_episode: bool = True
    """Episodic life: in training, losing a life counts as terminated and clears the frame stack. The game goes on, and
    the reported return is that of the whole game."""


class EvalConfig(ResourceConfig):
    """The `eval.*` settings."""

    every: Count = 10_000
    """Evaluation interval, in env steps (in updates, for an offline run). The first policy and the last are
    evaluated too. 0 turns evaluation off."""
    env: Annotated[str, Field(min_length=1)] | None = None
    """Evaluate in this environment, which must have the same spaces. By default, in the one that the run trains in."""
    env_kwargs: EnvKwargs = Field(default_factory=dict)
    """Keyword arguments for the evaluation's environment. Without eval.env, they are added to the run's env_kwargs."""
    video: Literal["none", "final", "all"] = "none"
    """The evaluations of which one episode is filmed, into the run's folder videos. With --track, the default is
    final."""
    episodes: Annotated[PositiveCount, Field(le=100_000)] = 10
    """Number of episodes in each evaluation. Raise it if the score is noisy."""
    max_episode_steps: PositiveCount | None = None
    """Maximum length of an evaluation episode, in steps. By default the environment's time limit; if it has none,
    10,000, and a score with episodes cut off there is marked."""
    epsilon: UnitInterval = 0.0
    """Probability of a random action during evaluation (ε-greedy). Raise it a little if a deterministic policy gets
    stuck in a loop."""
    images: Names = ()
    """Keys of images in the observation, separated by commas (obs if it has no keys). They are shown side by side, as
    they are at the end of the first 16 episodes, in TensorBoard and in evaluation.png."""

    @property
    def task(self) -> tuple[object, ...]:
        """Scores can be compared only while this stays the same."""
        return self.env, self.env_kwargs, self.max_episode_steps, self.epsilon
