"""Every metric, except those that an algorithm adds."""

from dataclasses import dataclass
from functools import partial

from volery.common.metrics import Metric

_counter = partial(Metric, counter=True)
_unrecorded = partial(Metric, recorded=False)
_by_key = partial(Metric, labels=("key",), per_label=True)

STATE = _unrecorded("state", "", "1 for the state that the run is in, 0 for the others", labels=("state",))

PROBLEMS = "no_improvement", "exploding_values", "collapsed_entropy", "useless_critic", "saturated_actions"
"""The signs that a run is not learning."""

METRICS = (
    _unrecorded("info", "", "Always 1", labels=("algorithm", "env")),
    STATE,
    _counter("env_steps", "steps", "Env steps that replay has acknowledged", "time/total_timesteps"),
    _unrecorded("target_env_steps", "steps", "The env steps at which the run ends"),
    _unrecorded("warmup_steps", "steps", "Env steps before updates begin, plus any that refilled lost replay"),
    _counter("updates", "updates", "Learner updates. It does not fall when the learner restarts", "train/n_updates"),
    _unrecorded("target_updates_per_step", "updates", "The setting `algo.updates_per_step`"),
    _counter("episodes", "episodes", "Training episodes that have ended", "time/episodes"),
    Metric("steps_per_second", "steps/s", "Env steps over the last ten seconds", "time/fps", live=True),
    Metric(
        "updates_per_second", "updates/s", "Updates over the last ten seconds", "time/updates_per_second", live=True
    ),
    _unrecorded(
        "bottleneck", "", "1 for the part that limits the speed, with advice", labels=("part", "advice"), live=True
    ),
    _unrecorded("diagnosis", "", "1 for each sign that the run is not learning, 0 for the others", labels=("problem",)),
    Metric("episode_return", "reward", "Mean return of the last 100 whole training episodes", "rollout/ep_rew_mean"),
    Metric("episode_length", "steps", "Mean length of the last 100 training episodes", "rollout/ep_len_mean"),
    Metric("eval_return", "reward", "Mean return in the latest evaluation", "eval/mean_reward"),
    Metric("eval_env_steps", "steps", "Env steps when the latest evaluation began"),
    Metric("eval_updates", "updates", "Updates of the weights in the latest evaluation"),
    Metric("eval_return_std", "reward", "Standard deviation of the returns in the latest evaluation"),
    Metric("eval_episodes", "episodes", "Episodes in the latest evaluation"),
    Metric(
        "eval_bad_episodes",
        "episodes",
        "Evaluation episodes cut short by a NaN or other invalid value. With any, there is no `eval_return`",
    ),
    Metric(
        "eval_cut_episodes", "episodes", "Evaluation episodes that had no time limit, and were cut off at 10,000 steps"
    ),
    Metric("eval_length", "steps", "Mean episode length in the latest evaluation", "eval/mean_ep_length"),
    Metric(
        "success_rate",
        "",
        "Share of the last 100 training episodes whose last `is_success` was true",
        "rollout/success_rate",
    ),
    Metric("eval_success_rate", "", "Share of the latest evaluation's episodes that succeeded", "eval/success_rate"),
    _by_key(
        "env_info_mean", "", "Each of `info_keys`, averaged over an episode and then over the last 100", "info_mean"
    ),
    _by_key(
        "env_info_last",
        "",
        "The last value of each of `info_keys` in an episode, averaged over the last 100",
        "info_last",
    ),
    _by_key("env_value", "", "Each number that a callback has set in the envs", "curriculum"),
    Metric(
        "gradient_norm",
        "",
        "The norm of each optimiser's latest gradient, before clipping",
        "train/gradient_norm",
        labels=("optimizer",),
        per_label=True,
    ),
    Metric(
        "saturated_actions", "", "Share of the latest batch's continuous actions at a bound", "train/saturated_actions"
    ),
    Metric("max_reward", "reward", "The largest absolute reward in the batches measured since the learner started"),
    Metric("update_backlog", "updates", "Updates that are due and not yet done", "train/update_backlog"),
    Metric(
        "weight_lag_updates",
        "updates",
        "Policy lag: how many updates out of date the most stale actor was when it last delivered steps",
        "train/weight_lag",
        live=True,
    ),
    Metric(
        "policy_lag_updates",
        "updates",
        "In appo, how many updates out of date the oldest weights behind the latest rollout were",
        "train/policy_lag",
    ),
    _unrecorded("max_lag_updates", "updates", "The setting `actors.max_lag`"),
    Metric("sample_age_updates", "updates", "Mean age of the weights that took the sampled steps", "replay/sample_age"),
    Metric("replay_steps", "steps", "Steps in replay", "replay/steps", labels=("shard",)),
    _unrecorded("replay_capacity_steps", "steps", "Steps in replay when it is full", labels=("shard",)),
    Metric("replay_bytes", "bytes", "Memory that replay takes", "replay/bytes", labels=("shard",)),
    _unrecorded(
        "replay_latency_seconds",
        "seconds",
        "Round trip of the supervisor's latest call, which queues with inserts and samples",
        labels=("shard",),
        live=True,
    ),
    Metric(
        "storage_backlog_bytes",
        "bytes",
        "Steps that a shard holds, but that are not yet on disk or in the bucket, before compression",
        "replay/backlog_bytes",
        labels=("shard",),
        live=True,
    ),
    _unrecorded("storage_outage", "", "1 while the supervisor's requests to the bucket are being retried", live=True),
    _counter("bad_steps", "steps", "Steps dropped for a NaN, an infinity, or a value that its space cannot hold"),
    Metric("clients", "clients", "Outside clients that are connected", "clients/connected", live=True),
    _counter(
        "client_steps", "steps", "Steps acknowledged to outside clients. One that is sent again may count twice here"
    ),
    _counter(
        "client_refusals", "refusals", "Connections refused for a wrong token, wrong spaces or an invalid message"
    ),
    _counter("interventions", "steps", "Steps whose action somebody other than the policy chose"),
    Metric("intervention_rate", "", "Share of interventions among the last 1,000 steps", "rollout/intervention_rate"),
    _counter("restarts", "restarts", "Restarts of roles", labels=("role", "cause")),
    _counter(
        "role_seconds",
        "seconds",
        "Time that each role spent working, or waiting for another",
        labels=("role", "activity"),
        recorded=False,
    ),
    _counter(
        "cpu_seconds",
        "seconds",
        "CPU time of each role, without child processes. Inline, the supervisor has all of it",
        labels=("role",),
    ),
    Metric(
        "memory_bytes", "bytes", "Resident memory of each role, without child processes", labels=("role",), live=True
    ),
    Metric("gpu_memory_bytes", "bytes", "GPU memory that torch holds for the learner; 0 on a CPU", live=True),
    Metric(
        "checkpoint_age_seconds",
        "seconds",
        "Time since the last checkpoint, or since the supervisor started",
        live=True,
    ),
    _unrecorded("checkpoint_interval_seconds", "seconds", "The setting `checkpoint.every_seconds`"),
)


@dataclass(frozen=True)
class MetricValue:
    """A metric's current value, for each of its labels."""

    metric: Metric
    values: dict[tuple[str, ...], float]
    """By label values: `()` for a metric without labels. Empty while it has no value."""

    def series(self) -> dict[str, float]:
        """The values that go into metrics.jsonl and TensorBoard, by the suffix that is added to the name."""
        if self.metric.per_label:
            return {"/" + "/".join(labels): value for labels, value in self.values.items()}
        return {"": sum(self.values.values())} if self.values and self.metric.recorded else {}
