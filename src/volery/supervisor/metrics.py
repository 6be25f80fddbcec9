"""Computing each metric's value from the supervisor's state."""

import time
from collections import Counter
from collections.abc import Mapping
from statistics import fmean, pstdev
from typing import Any, get_args

from volery.common import machine
from volery.common.metrics import Metric
from volery.common.roles import RoleName
from volery.runs.status import Status
from volery.runtime.base import RestartCause
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.collector import state_metric
from volery.telemetry.metrics import METRICS, PROBLEMS, MetricValue
from volery.telemetry.prometheus import PREFIX, read_families

Values = dict[str, float | Mapping[Any, float] | None]

_CHECKPOINTED = ("env_steps", "updates", "episodes")
_NORM = "gradient_norm/"


class MetricCalculator:
    """Computes every metric. Counters continue from where the run's previous supervisor left them."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        algorithm_metrics = supervisor.experiment.algorithm.metrics_for(supervisor.experiment.config.algo)
        self._table = {metric.name: metric for metric in (*algorithm_metrics, *METRICS)}
        self._max_env_steps = 0
        self._cpu_before = time.process_time()
        counters = {PREFIX + metric.name: metric for metric in METRICS if metric.counter}
        self._earlier = {
            metric.name: {
                tuple(sample.labels.get(label, "") for label in metric.labels): sample.value
                for sample in family.samples
            }
            for family in read_families(supervisor.manifest.folder.latest_metrics)
            if (metric := counters.get(family.name))
        }

    def compute(self, status: Status, *, monotonic: bool) -> list[MetricValue]:
        """With `monotonic`, no counter falls, as Prometheus needs. Without it, steps, updates and episodes go back
        to a restored checkpoint's, as a curve's axis should."""
        reported = self._supervisor.counters.learner_metrics
        norms = {(name.removeprefix(_NORM),): x for name, x in reported.items() if name.startswith(_NORM)}
        learner_metrics: Values = {name: x for name, x in reported.items() if not name.startswith(_NORM)}
        learner_metrics |= {"gradient_norm": norms} if norms else {}
        self._max_env_steps = max(self._max_env_steps, status.env_steps)
        values = learner_metrics | self._progress(status) | self._evaluation() | self._replay() | self._processes()
        values |= self._outside(status)
        values |= {"env_steps": self._max_env_steps} if monotonic else {}
        for name in learner_metrics.keys() - self._table.keys():  # a user's algorithm need not declare its own
            self._table[name] = Metric(name, "", "From the algorithm's latest update", f"train/{name}")
        metric_values = []
        for metric in self._table.values():
            value = values.get(metric.name)
            labelled: dict[Any, float] = (
                dict(value) if isinstance(value, Mapping) else {} if value is None else {(): value}
            )
            for labels, earlier in self._earlier.get(metric.name, {}).items():
                if metric.name not in _CHECKPOINTED:
                    labelled[labels] = labelled.get(labels, 0) + earlier
                elif monotonic:
                    labelled[labels] = max(labelled.get(labels, 0), earlier)
            metric_values.append(MetricValue(metric, labelled))
        return metric_values

    def _progress(self, status: Status) -> Values:
        supervisor, counters, regime = self._supervisor, self._supervisor.counters, self._supervisor.regime
        info = {key: pairs for key in supervisor.experiment.env_factory.info_keys if (pairs := counters.info(key))}
        return {
            "info": {(status.algorithm, status.env): 1},
            "state": state_metric(status.state).values,
            "env_steps": status.env_steps,
            "target_env_steps": status.steps,
            "warmup_steps": status.warmup_steps,
            "updates": counters.max_updates,
            "target_updates_per_step": float(regime.updates_per_step),
            "episodes": counters.episodes,
            "steps_per_second": status.steps_per_second,
            "updates_per_second": status.updates_per_second,
            "bottleneck": {(status.bottleneck, status.advice): 1},
            "diagnosis": {(name,): any(each.problem == name for each in status.diagnosis) for name in PROBLEMS},
            "env_value": {(name,): x for name, x in status.env_values.items() if isinstance(x, int | float)},
            "episode_return": status.episode_return,
            "episode_length": fmean(each.length for each in counters.recent_episodes)
            if counters.recent_episodes
            else None,
            "eval_return": status.eval_return,
            "success_rate": status.success_rate,
            "eval_success_rate": status.eval_success_rate,
            "env_info_mean": {(key,): fmean(mean for mean, _ in pairs) for key, pairs in info.items()},
            "env_info_last": {(key,): fmean(last for _, last in pairs) for key, pairs in info.items()},
            "update_backlog": max(0, regime.updates_due(status.env_steps) - counters.updates),
            "weight_lag_updates": max(
                (counters.weight_lags.get(w.index, 0) for w in supervisor.pool.with_role("actor")), default=0
            ),
            "max_lag_updates": regime.max_measured_lag,
            "bad_steps": counters.bad_steps,
            "checkpoint_age_seconds": time.monotonic() - supervisor.checkpointer.committed_at,
            "checkpoint_interval_seconds": supervisor.experiment.config.checkpoint.every_seconds,
        }

    def _outside(self, status: Status) -> Values:
        config, counters = self._supervisor.experiment.config, self._supervisor.counters
        values: Values = {}
        if config.may_have_interventions:
            values |= {"interventions": counters.interventions, "intervention_rate": status.intervention_rate}
        if config.listen:
            values |= {"clients": len(status.clients), "client_steps": counters.client_steps}
            values |= {"client_refusals": counters.refusals}
        return values

    def _evaluation(self) -> Values:
        if (evaluation := self._supervisor.counters.evaluation) is None:
            return {}
        return {
            "eval_env_steps": evaluation.env_steps,
            "eval_updates": evaluation.updates,
            "eval_return_std": None if evaluation.faults else pstdev(evaluation.returns),
            "eval_episodes": len(evaluation.returns),
            "eval_bad_episodes": evaluation.faults,
            "eval_cut_episodes": evaluation.cut_off,
            "eval_length": None if evaluation.faults else fmean(evaluation.lengths),
        }

    def _replay(self) -> Values:
        shards, layouts = self._supervisor.shards, self._supervisor.experiment.layouts()
        known = {(str(index),): stats for index, stats in enumerate(shards.stats) if stats}
        return {
            "replay_steps": {label: stats.held for label, stats in known.items()},
            "replay_capacity_steps": {(str(index),): layout.capacity for index, layout in enumerate(layouts)},
            "replay_bytes": {label: stats.bytes for label, stats in known.items()},
            "storage_backlog_bytes": {label: stats.backlog_bytes for label, stats in known.items()},
            "storage_outage": self._supervisor.manifest.folder.storage.outage is not None,
            "replay_latency_seconds": {(str(index),): seconds for index, seconds in shards.latency_seconds.items()},
        }

    def _processes(self) -> Values:
        pool, counters = self._supervisor.pool, self._supervisor.counters
        memory = Counter({("supervisor",): machine.resident_bytes()})
        for worker in pool.workers:
            if worker.process and worker.heartbeat and worker.heartbeat.usage:
                memory[worker.role,] += worker.heartbeat.usage.memory_bytes
        # Each starts at 0, or Prometheus would not see its first rise.
        zeros = {(role, cause): 0 for role in get_args(RoleName) for cause in get_args(RestartCause)}
        cpu = {(role,): seconds for role, seconds in counters.cpu_seconds.items()}
        return {
            "restarts": zeros | dict(pool.restarts),
            "role_seconds": counters.seconds,
            "cpu_seconds": cpu | {("supervisor",): time.process_time() - self._cpu_before},
            "memory_bytes": memory,
        }
