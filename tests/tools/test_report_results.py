"""What a report gives for a paper: new scores, baselines, differences, tables and figures."""

import csv

import pytest
from inline import train_counting

import volery
from volery.cli.main import main
from volery.tools.report.statistics import difference_interval


def test_welch_s_interval():
    # The variances of the means are 1 and 1, which gives 2 degrees of freedom, and t is 4.303 for those.
    assert difference_interval([9, 11], [3, 5]) == pytest.approx((6 - 4.303 * 2**0.5, 6 + 4.303 * 2**0.5), abs=1e-3)
    assert difference_interval([9, 11], 4.0) == pytest.approx((6 - 12.706, 6 + 12.706), abs=1e-3)
    assert (difference_interval([9, 9], [4, 4]), difference_interval([9], [3, 5])) == ((5, 5), None)


@pytest.mark.slow
def test_runs_are_scored_again_beside_baselines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_controller.py").write_text("def lean(obs):\n    return int(obs[2] + obs[3] > 0)\n")
    for seed in 0, 1:
        evaluation = {"every": 20, "episodes": 1 + seed}
        train_counting(f"runs/{seed}", 30, "dqn", "CartPole-v1", seed=seed, eval=evaluation, learner={"capture": False})
    before = (tmp_path / "runs/0/metrics.jsonl").read_bytes()
    assert main(["report", "runs", "--episodes", "4", "--baseline", "random", "--baseline", "own_controller:lean"]) == 0
    assert (tmp_path / "runs/0/metrics.jsonl").read_bytes() == before

    def table(name):
        return list(csv.DictReader((tmp_path / f"report{name}.csv").read_text().splitlines()))

    scores = [volery.evaluate(f"runs/{seed}", episodes=4).mean_return for seed in (0, 1)]
    assert [float(row["score"]) for row in table("-seeds")] == scores
    means = {row["variant"]: float(row["score"]) for row in table("")}
    assert 10 < means["random"] < 50 < 300 < means["own_controller:lean"]
    differences = {row["other"]: float(row["difference"]) for row in table("-differences")}
    assert differences == {name: sum(scores) / 2 - means[name] for name in ("random", "own_controller:lean")}
    evaluations = [row for row in table("-curves") if (row["seed"], row["metric"]) == ("0", "eval_return")]
    assert [(row["env_steps"], row["updates"]) for row in (evaluations[0], evaluations[-1])] == [
        ("0", "0"),
        ("30", "2"),
    ]
    caption = r"after 30 environment steps: mean $\pm$ sample standard deviation over 2 seeds"
    assert caption in (tmp_path / "report.tex").read_text()
    assert main(["report", "runs"]) == 0
    (tmp_path / "report-CartPole-v1.pdf").write_bytes(b"%PDF-1.4 a paper")
    assert main(["report", "runs"]) == 2
