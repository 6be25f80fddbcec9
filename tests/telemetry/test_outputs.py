"""What a run shows of itself."""

import json
import os
import pty
import signal
import struct
import subprocess
import sys
import urllib.request

import pytest
from inline import train_counting
from processes import TINY, command_environment, counting, free_port, require_program, wait_until
from tensorboardX.proto.event_pb2 import Event

import volery
from volery.runs.policies import read_policy


def tensorboard_scalars(folder):
    (path,) = folder.iterdir()
    data, found = path.read_bytes(), {}
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


@pytest.mark.slow
def test_the_history_the_policies_and_the_last_words_agree(tmp_path, capsys):
    algo = {"warmup_steps": 100, "width": 32, "batch_size": 32}
    settings = {"steps": 900, "eval": {"every": 200, "episodes": 4}, "runtime": "inline", "algo": algo}
    status = volery.train("sac", "toy_envs:Target", run_dir=tmp_path, **settings)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [rows[-1][key] for key in ("env_steps", "updates", "episode_length", "replay_steps")] == [900, 800, 2, 900]
    assert 449 <= rows[-1]["episodes"] <= 450
    scores = [row["eval_return"] for row in rows if "eval_return" in row]
    assert (len(scores), scores[-1]) == (6, status.eval_return)

    scalars = tensorboard_scalars(tmp_path / "tensorboard")
    assert {"rollout/ep_rew_mean", "time/fps", "train/actor_loss", "train/critic_loss", "train/ent_coef"} < set(scalars)
    assert [value for _, value in scalars["eval/mean_reward"]] == pytest.approx(scores)
    assert scalars["train/n_updates"][-1] == (900, 800)

    assert read_policy(tmp_path / "policy" / "best.safetensors")[0].mean_return >= max(scores[:-1])
    assert read_policy(tmp_path / "policy" / "latest.safetensors")[0].updates == 800
    printed = capsys.readouterr().out
    assert printed.endswith(f"final evaluation: mean return {status.eval_return:.3g}\nnext: volery eval {tmp_path}\n")
    assert "\x1b" not in printed


def test_an_evaluation_of_an_endless_episode_is_capped(tmp_path):
    train_counting(tmp_path, 30, env_kwargs={"endless": True}, eval={"episodes": 1, "max_episode_steps": 77})
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["eval_length"] for row in rows if "eval_length" in row] == [77, 77]


@pytest.mark.slow
def test_a_terminal_gets_a_live_panel(tmp_path):
    ours, theirs = pty.openpty()
    arguments = "train", "sac", *counting(), "--runtime", "inline", "--steps", 15_000, "--eval.every", 0, *TINY
    command = [sys.executable, "-m", "volery", *map(str, arguments)]
    env = command_environment() | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=env)
    os.close(theirs)
    shown = b""
    while b"sac on toy_envs:Counting-v0: running" not in shown:
        shown += os.read(ours, 4096)
    process.send_signal(signal.SIGTERM)
    while b"next: volery" not in shown:
        shown += os.read(ours, 4096)
    assert process.wait() == 0
    os.close(ours)
    for words in "/15,000", "time left", "updates/s", "replay", "waiting", "\x1b[":
        assert words in shown.decode()


@pytest.mark.slow
def test_prometheus_scrapes_two_runs_that_share_a_machine(start, tmp_path):
    require_program("prometheus")
    names = ["first", 'sec"ond\\']
    settings = (*counting(delay=0.02), "--steps", "1e6", "--algo.warmup-steps", 10, "--actors.count", 1, *TINY)
    settings += ("--runtime", "inline", "--eval.every", 0)
    runs = [start(tmp_path / name, "train", "sac", *settings, "--run-dir", tmp_path / name) for name in names]
    targets = [run.wait_for_progress().metrics_url.split("/")[2] for run in runs]
    job = {"job_name": "volery", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yml", f"--web.listen-address={address}", "--storage.tsdb.path=data"]
    server = subprocess.Popen(["prometheus", *options], cwd=tmp_path, stderr=subprocess.DEVNULL)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def learning_runs():
        try:
            reply = json.load(opener.open(f"http://{address}/api/v1/query?query=rate(volery_updates_total[1m])>0"))
        except OSError:
            return []
        return sorted(series["metric"]["run"] for series in reply["data"]["result"])

    try:
        wait_until(lambda: learning_runs() == names, "Prometheus sees both runs learn")
    finally:
        server.kill()
        server.wait()
    subprocess.run(
        ["promtool", "check", "metrics"], input=opener.open(f"http://{targets[0]}/metrics").read(), check=True
    )
