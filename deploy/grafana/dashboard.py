"""Writes dashboards/volery.json, which answers: is it learning, and why is it not faster?

python deploy/grafana/dashboard.py
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

FILE = Path(__file__).parent / "dashboards" / "volery.json"
SOURCE = {"type": "prometheus", "uid": "prometheus"}
GRID_WIDTH = 24
LOSSES = '{__name__=~"volery.+_loss", run=~"$run"}'


def panel(kind: str, title: str, description: str, unit: str, queries: dict[str, str], width: int) -> Json:
    """`queries` are by legend. Grafana escapes the run's name for a regular expression, as it allows several."""
    targets = [
        {"refId": chr(ord("A") + index), "datasource": SOURCE, "expr": _of_the_run(query), "legendFormat": legend}
        | ({"instant": True, "range": False} if kind == "stat" else {"range": True})
        for index, (legend, query) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": SOURCE,
        "gridPos": {"w": width, "h": 4 if kind == "stat" else 8},
        "targets": targets,
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
    }


def _of_the_run(query: str) -> str:
    return re.sub(r"(volery_\w+)(?:\{(.*?)\})?", lambda m: f'{m[1]}{{run=~"$run"{f", {m[2]}" if m[2] else ""}}}', query)


def stat(title: str, description: str, unit: str, legend: str, query: str, width: int = 3) -> Json:
    """With a legend it shows that text, and otherwise the number."""
    made = panel("stat", title, description, unit, {legend or "{{run}}": query}, width)
    made["fieldConfig"]["defaults"] |= {"noValue": "-", "color": {"mode": "fixed", "fixedColor": "text"}}
    reduce = {"calcs": ["lastNotNull"], "values": False}
    options = {"reduceOptions": reduce, "textMode": "name" if legend else "auto", "graphMode": "none"}
    return made | {"options": options | {"colorMode": "none"}}


def graph(title: str, description: str, unit: str, queries: dict[str, str], width: int = 8) -> Json:
    return panel("timeseries", title, description, unit, {f"{{{{run}}}} {k}": v for k, v in queries.items()}, width)


def time_split(role: str, description: str) -> Json:
    spent = f'rate(volery_role_seconds_total{{role="{role}"}}[$__rate_interval])'
    query = f"sum by (run, activity) ({spent}) / on (run) group_left sum by (run) ({spent})"
    made = graph(f"Time of the {role}", description, "percentunit", {"{{activity}}": query}, 6)
    made["fieldConfig"]["defaults"] |= {"min": 0, "custom": {"fillOpacity": 60, "stacking": {"mode": "normal"}}}
    return made


TOP = [
    stat("State", "Starting, running, stopped, finished or failed.", "none", "{{state}}: {{run}}", "volery_state == 1"),
    stat(
        "Progress",
        "Env steps stored, of --steps.",
        "percentunit",
        "",
        "volery_env_steps_total / volery_target_env_steps",
    ),
    stat("Return", "Mean of the last 100 training episodes.", "none", "", "volery_episode_return"),
    stat("Env steps/s", "Over the last ten seconds.", "locale", "", "round(volery_steps_per_second, 0.1)"),
    stat("Updates/s", "Over the last ten seconds.", "locale", "", "round(volery_updates_per_second, 0.1)"),
    stat(
        "Bottleneck",
        "What sets the pace, and what would help.",
        "none",
        "{{part}}: {{advice}} ({{run}})",
        "volery_bottleneck",
        9,
    ),
]

ROWS = {
    "Is it learning?": [
        graph(
            "Return",
            "Training episodes explore; evaluation uses deterministic actions.",
            "none",
            {"training": "volery_episode_return", "evaluation": "volery_eval_return"},
            6,
        ),
        graph(
            "Losses",
            "Each loss of the algorithm, on its latest batch.",
            "none",
            {"{{loss}}": f'label_replace({LOSSES}, "loss", "$1", "__name__", "volery.(.+)")'},
            6,
        ),
        graph(
            "Q values",
            "The mean predicted value. Far above any discounted return, the critics are diverging.",
            "none",
            {"mean": "volery_q_value"},
            6,
        ),
        graph(
            "Temperature",
            "SAC's weight of entropy against reward, and the entropy that it tunes. Other algorithms have none.",
            "none",
            {"temperature": "volery_temperature", "entropy": "volery_entropy"},
            6,
        ),
        graph(
            "Success rate",
            "The share of episodes whose last is_success was true.",
            "percentunit",
            {"training": "volery_success_rate", "evaluation": "volery_eval_success_rate"},
            6,
        ),
        graph(
            "Info keys",
            "Each of --info-keys: its mean over an episode, and its last value.",
            "none",
            {"{{key}} mean": "volery_env_info_mean", "{{key}} last": "volery_env_info_last"},
            6,
        ),
        graph("KL divergence", "How far PPO's update moved the policy.", "none", {"KL": "volery_approximate_kl"}, 6),
        graph(
            "Explained variance",
            "The share of the returns' variance that PPO's critic predicts. Near 0, it is of no use.",
            "none",
            {"critic": "volery_explained_variance"},
            6,
        ),
        graph(
            "Diagnosis",
            "1 for each sign that the run is not learning. `volery status` says what to try.",
            "none",
            {"{{problem}}": "volery_diagnosis"},
            6,
        ),
        graph(
            "Gradient norms",
            "Of each optimiser, before clipping.",
            "none",
            {"{{optimizer}}": "volery_gradient_norm"},
            6,
        ),
        graph(
            "Saturated actions",
            "The share of continuous actions that are at a bound.",
            "percentunit",
            {"share": "volery_saturated_actions"},
            6,
        ),
        graph(
            "Curriculum", "Each number that a callback has set in the envs.", "none", {"{{key}}": "volery_env_value"}, 6
        ),
    ],
    "Why is it not faster?": [
        time_split("learner", "Working, or waiting and for whom. If it mostly works, it is the bottleneck."),
        time_split(
            "actor", "Over all actors: working, or waiting and for whom. If they mostly wait, more do not help."
        ),
        time_split("shard", "Over all shards: serving calls, or idle."),
        time_split("evaluator", "Playing episodes, or waiting for the next weights. It never holds training up."),
        graph(
            "Speed",
            "Over the last ten seconds.",
            "ops",
            {"env steps": "volery_steps_per_second", "updates": "volery_updates_per_second"},
            6,
        ),
        graph(
            "Updates per step",
            "The real ratio since the warm-up. It meets the target, unless actors run free.",
            "none",
            {
                "target": "volery_target_updates_per_step",
                "real": "volery_updates_total / (volery_env_steps_total - volery_warmup_steps > 0)",
            },
            6,
        ),
        graph(
            "Weight staleness when acting",
            "Updates by which the oldest acting weights trail the learner, and the bound actors.max_lag.",
            "suffix: updates",
            {
                "lag": "volery_weight_lag_updates",
                "in APPO's rollout": "volery_policy_lag_updates",
                "bound": "volery_max_lag_updates",
            },
            6,
        ),
        graph(
            "Sample age when training",
            "Mean updates since the weights that took the sampled steps. It grows until replay is full.",
            "suffix: updates",
            {"age": "volery_sample_age_updates"},
            6,
        ),
    ],
    "Replay": [
        graph(
            "Fill",
            "Steps held, of each shard's capacity.",
            "percentunit",
            {"shard {{shard}}": "volery_replay_steps / volery_replay_capacity_steps"},
        ),
        graph("Size", "Memory that each shard's steps take.", "bytes", {"shard {{shard}}": "volery_replay_bytes"}),
        graph(
            "Latency",
            "Round trip of a call to each shard, which queues with inserts and samples.",
            "s",
            {"shard {{shard}}": "volery_replay_latency_seconds"},
        ),
        graph(
            "Storage backlog",
            "Steps that each shard holds, but that are not yet on disk or in the bucket.",
            "bytes",
            {"shard {{shard}}": "volery_storage_backlog_bytes"},
            12,
        ),
        graph("Bucket outage", "1 while requests to the run's bucket fail.", "none", {"": "volery_storage_outage"}, 12),
    ],
    "Clients and interventions": [
        graph(
            "Clients",
            "Outside clients that are connected, and the connections refused so far.",
            "none",
            {"connected": "volery_clients", "refused": "volery_client_refusals_total"},
        ),
        graph(
            "Client steps",
            "Steps that outside clients deliver.",
            "ops",
            {"steps": "rate(volery_client_steps_total[$__rate_interval])"},
        ),
        graph(
            "Intervention rate",
            "The share of recent steps in which somebody took over. It falls as the policy learns.",
            "percentunit",
            {"share": "volery_intervention_rate"},
        ),
    ],
    "Health": [
        graph(
            "Restarts",
            "Roles replaced so far, by cause. `volery status` has each role's last fault.",
            "none",
            {"{{cause}}": "sum by (run, cause) (volery_restarts_total)"},
        ),
        graph(
            "Bad steps",
            "Steps dropped so far, for a NaN or a value outside its space. Their episodes count in no return.",
            "none",
            {"steps": "volery_bad_steps_total", "episodes of the latest evaluation": "volery_eval_bad_episodes"},
        ),
        graph(
            "Checkpoint age",
            "A restarted learner repeats the updates of this long.",
            "s",
            {"age": "volery_checkpoint_age_seconds", "interval": "volery_checkpoint_interval_seconds"},
        ),
        graph(
            "CPU",
            "Cores in use by each role's processes, without their children.",
            "suffix: cores",
            {"{{role}}": "rate(volery_cpu_seconds_total[$__rate_interval])"},
        ),
        graph("Memory", "Resident memory of each role's processes.", "bytes", {"{{role}}": "volery_memory_bytes"}),
        graph(
            "GPU memory", "Held by torch for the learner; 0 on a CPU.", "bytes", {"learner": "volery_gpu_memory_bytes"}
        ),
    ],
}


def laid_out() -> Iterator[Json]:
    """From left to right, then down."""
    x = y = 0
    rows = (
        [
            {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": {"w": GRID_WIDTH, "h": 1}},
            *panels,
        ]
        for title, panels in ROWS.items()
    )
    for number, each in enumerate([*TOP, *(each for row in rows for each in row)], 1):
        yield each | {"id": number, "gridPos": each["gridPos"] | {"x": x, "y": y}}
        x = (x + each["gridPos"]["w"]) % GRID_WIDTH
        y += each["gridPos"]["h"] * (x == 0)


def text() -> str:
    run = {
        "type": "query",
        "name": "run",
        "label": "Run",
        "datasource": SOURCE,
        "query": "label_values(volery_state, run)",
        "refresh": 2,  # with the time range
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".+",  # so that a run that starts later appears without a reload
        "current": {"text": "All", "value": "$__all"},
    }
    dashboard = {
        "uid": "volery",
        "title": "Volery",
        "schemaVersion": 41,
        "graphTooltip": 1,
        "refresh": "5s",
        "time": {"from": "now-30m", "to": "now"},
        "annotations": {"list": []},
        "templating": {"list": [run]},
        "panels": list(laid_out()),
    }
    return json.dumps(dashboard, indent=2) + "\n"


if __name__ == "__main__":
    FILE.write_text(text())
