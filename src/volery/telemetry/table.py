"""Every metric, except those that an algorithm adds."""

from dataclasses import dataclass

from volery.common.metric import Metric

METRICS = (
    Metric("env_steps", "steps", "Env steps that replay has acknowledged", "time/total_timesteps", counter=True),
    Metric("updates", "updates", "The most updates that the weights have held", "train/n_updates", counter=True),
    Metric("episodes", "episodes", "Training episodes that have ended", "time/episodes", counter=True),
    Metric("steps_per_second", "steps/s", "Env steps over the last ten seconds", "time/fps"),
    Metric("updates_per_second", "updates/s", "Updates over the last ten seconds", "time/updates_per_second"),
    Metric("episode_return", "reward", "Mean return of the last 100 training episodes", "rollout/ep_rew_mean"),
    Metric("episode_length", "steps", "Mean length of the last 100 training episodes", "rollout/ep_len_mean"),
    Metric("eval_return", "reward", "Mean return in the latest evaluation", "eval/mean_reward"),
    Metric("eval_length", "steps", "Mean episode length in the latest evaluation", "eval/mean_ep_length"),
    Metric("update_backlog", "updates", "Updates that are due and not yet done", "train/update_backlog"),
    Metric("replay_steps", "steps", "Steps held", "replay/steps", labels=("shard",)),
    Metric("replay_bytes", "bytes", "Memory that they take", "replay/bytes", labels=("shard",)),
    Metric("bad_steps", "steps", "Steps dropped for a NaN, an infinity or a wrong shape", counter=True),
    Metric("restarts", "restarts", "Roles replaced", counter=True, labels=("role", "cause")),
    Metric(
        "role_seconds", "seconds", "Time working, or waiting and for whom", counter=True, labels=("role", "activity")
    ),
    Metric("checkpoint_age_seconds", "seconds", "Time since the last checkpoint, or since the supervisor started"),
)


@dataclass(frozen=True)
class Reading:
    metric: Metric
    values: dict[tuple[str, ...], float]
    """By label values: `()` for a metric without labels. Empty while there is nothing to tell."""

    @property
    def total(self) -> float:
        return sum(self.values.values())
