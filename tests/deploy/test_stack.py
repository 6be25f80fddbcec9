"""One life of the compose stack. It is a single test, because starting the stack is most of its cost."""

import contextlib
import json
import math
import os
import re
import shlex
import shutil

import pytest
from audit import all_samples, assert_each_step_once, stored_shards
from image import ROOT
from processes import SOAK, SUPPORT, TINY, at_work, require_program, wait_until
from stack import OWNER, Stack

from volery.runs.folder import RunFolder
from volery.runs.status import read_status

STEPS, WARMUP = 5000, 20
SMALL = (*TINY, "--algo.warmup-steps", WARMUP, "--algo.updates-per-step", 0.25, "--actors.max-lag", 64)
ENV = ("--env", "toy_envs:Counting-v0", "--env-kwargs", json.dumps({"delay_file": "/project/delay"}))
JOB = ("sac", *ENV, "--steps", STEPS, "--replay.shards", 2, "--eval.every", 50, "--eval.episodes", 1, *SMALL)
DASHBOARD = "http://head:8265"

OWN_ENV = """
import time
import gymnasium as gym

def make(delay=0):
    env = gym.make("Pendulum-v1", g=3.7, max_episode_steps=20)
    return gym.wrappers.TransformReward(env, lambda reward: time.sleep(delay) or reward)
"""


@pytest.fixture
def stack(tmp_path):
    if os.geteuid():
        pytest.skip("only root can run the services as their own users")
    for program in "bwrap", "ip", "prometheus", "redis-server", "setpriv", "wget":
        require_program(program)
    with contextlib.closing(Stack(tmp_path, VOLERY_JOB=shlex.join(map(str, JOB)))) as stack:
        shutil.copy(SUPPORT / "toy_envs.py", stack.project)
        (stack.project / "delay").write_text("0.5")  # so that the job lasts until it is let go
        yield stack
        for container in stack.removed + stack.containers:
            print(f"--- {container.name}\n{container.output[-3000:]}")
    shutil.rmtree(tmp_path / "image-0")


def new_laptop(stack):
    """A host outside the cluster, with an environment that no other has."""
    laptop = stack.create("volery")
    shutil.copytree(ROOT / "deploy" / "project", laptop.tmp / "work")
    (laptop.tmp / "work" / "mars.py").write_text(OWN_ENV)
    (laptop.tmp / "work" / ".env").write_text("API_KEY=made-up")
    return laptop


def ray_job(container, command, *arguments):
    return container.run("/usr/bin/env", "ray", "job", command, "--address", DASHBOARD, *arguments, no_proxy="head")


def status(path):
    return read_status(RunFolder.at(path)) if (path / "manifest.json").exists() else None


def wait_for(path, condition, what):
    return wait_until(lambda: (now := status(path)) and condition(now) and now, what, pause=0.25)


def wait_for_progress(path):
    start = wait_for(path, at_work, "every role is at work")
    return wait_for(path, lambda now: at_work(now) and now.updates > start.updates + 2, "it makes progress")


def values(stack, expression, label="run"):
    return {series["metric"].get(label): float(series["value"][1]) for series in stack.query(expression)}


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_stack(stack):
    stack.up("prometheus", "job")
    (run,) = wait_until(lambda: [path.parent for path in stack.runs.glob("*/manifest.json")], "the job has a folder")
    it_trains_on_both_workers(stack, run)
    the_image_can_find_nvidia_s_driver(stack)
    laptop = new_laptop(stack)
    wrong_secrets_and_unfit_jobs_are_refused(stack, laptop)
    a_submitted_job_runs_beside_it(stack, laptop, run)
    every_panel_has_data(stack, run)
    if SOAK:
        a_submitted_resume_is_followed_to_its_end(stack, laptop)
        it_resumes_when_the_supervisor_s_host_is_killed(stack, run)
        it_resumes_after_down_and_up(stack, run)
    it_finishes_when_a_worker_is_killed(stack, run)
    a_finished_job_is_not_run_again(stack, run)
    the_documented_commands_work(stack, laptop := new_laptop(stack), run)
    if SOAK:
        a_sweep_is_interrupted_and_repeated(stack, laptop)
    no_secret_was_shown(stack)


@pytest.mark.slow
@pytest.mark.skipif(not SOAK, reason="only in the long form")
def test_a_client_on_another_host_joins_the_job(stack):
    stack.configure(VOLERY_JOB=shlex.join(map(str, ("sac", "--listen", "0.0.0.0:7400", "--steps", 600, *SMALL))))
    stack.up("prometheus", "job")
    (token,) = wait_until(lambda: list(stack.runs.glob("*/token")), "the job has a token")
    assert "." in token.read_text(), "the link is encrypted"
    laptop, run = stack.create("volery"), token.parent
    shutil.copy(ROOT / "examples" / "robot_loop.py", laptop.tmp)
    done = laptop.run("/usr/bin/env", "python3", "/tmp/robot_loop.py", "job:7400", f"/runs/{run.name}/token")
    assert done.returncode == 0, done.stderr
    ended = wait_for(run, lambda now: not now.is_live, "it has ended")
    assert (ended.state, ended.env_steps) == ("finished", int(re.findall(r"step (\d+)", done.stdout)[-1]))
    hosts = {role.role: role.host for role in ended.roles}
    assert hosts["gateway"] == hosts["supervisor"] != hosts["learner"]
    wait_until(lambda: values(stack, "volery_client_steps_total") == {run.name: ended.env_steps}, "Prometheus has it")


def it_trains_on_both_workers(stack, run):
    now, workers = wait_for_progress(run), {worker.name for worker in stack.of("worker")}
    assert {role.host for role in now.roles[1:]} == workers
    assert {role.host for role in now.roles if role.role == "shard"} == workers
    assert {(path.stat().st_uid, path.stat().st_gid) for path in (stack.runs, run / "status.json")} == {(OWNER, OWNER)}
    assert (
        "to use an NVIDIA GPU: docker compose -f docker-compose.yml -f deploy/gpu.yml up" in stack.of("job")[0].output
    )
    ping = stack.of("redis")[0].run("/usr/bin/env", "redis-cli", "ping")
    assert "NOAUTH" in ping.stdout + ping.stderr


def the_image_can_find_nvidia_s_driver(stack):
    script = "echo $LD_LIBRARY_PATH $NVIDIA_DRIVER_CAPABILITIES; cat /etc/glvnd/egl_vendor.d/10_nvidia.json"
    variables, vendor = stack.of("worker")[0].run("/bin/sh", "-c", script).stdout.splitlines()
    assert variables == "/usr/local/nvidia/lib64 compute,utility,graphics"
    assert json.loads(vendor)["ICD"] == {"library_path": "libEGL_nvidia.so.0"}


def wrong_secrets_and_unfit_jobs_are_refused(stack, laptop):
    def refusal(container, *command, **variables):
        done = container.run(*command, **variables)
        output = done.stdout + done.stderr
        assert (done.returncode, "Traceback" in output, "guess" in output) == (2, False, False), output
        return output

    train, (head,) = ("train", "sac", "--env", "Pendulum-v1"), stack.of("head")
    assert "is wrong or missing" in refusal(
        laptop, "submit", "--address", DASHBOARD, "--", *train, RAY_AUTH_TOKEN="guess"
    )
    assert "is wrong or missing" in refusal(head, *train, "--address", "head:6379", RAY_AUTH_TOKEN="guess")
    assert "invalid username-password" in refusal(laptop, *train, "--redis", "redis://:guess@redis:6379")
    unshared = refusal(laptop, "submit", "--address", DASHBOARD, "--", *train, "--run-dir", "/tmp/run")
    assert "all 2 nodes that can take a role need the run folder, but 2 of them cannot" in unshared
    assert not (head.tmp / "run").exists()


def a_submitted_job_runs_beside_it(stack, laptop, run):
    settings = ("--run-dir", "/runs/mars", "--steps", "1e6", "--actors.count", 1, "--eval.every", 0, *SMALL)
    settings += ("--env-kwargs", '{"delay": 0.05}')
    train = ("ddpg", "--env", "mars:make", *settings)
    done = laptop.run("submit", "--address", DASHBOARD, "--detach", "--", *train, workdir="/tmp/work")
    job = re.search(r"submitted (\S+)", done.stdout + done.stderr)[1]
    wait_for_progress(mars := stack.runs / "mars")
    learning = 'rate(volery_updates_total[1m]) > 0 and on (run) volery_state{state="running"} == 1'
    wait_until(lambda: set(values(stack, learning)) == {"mars", run.name}, "both runs are seen to learn", pause=1)

    assert laptop.run("scale", "/runs/mars", 2).returncode == 0
    wait_for(mars, lambda now: sum(role.role == "actor" for role in now.roles) == 2, "it is scaled")
    asked = laptop.run("status", "/runs/mars", "--json", "--address", DASHBOARD)
    assert (json.loads(asked.stdout)["state"], "INFO" in asked.stderr) == ("running", False)
    assert ray_job(laptop, "stop", job).returncode == 0
    stopped = wait_for(mars, lambda now: not now.is_live, "it has ended")
    assert stopped.state == "stopped"


def a_submitted_resume_is_followed_to_its_end(stack, laptop):
    """The short form follows a job in tests/runtime/test_releases.py."""
    steps = status(mars := stack.runs / "mars").env_steps + 40
    resume = ("resume", "/runs/mars", "--steps", steps, "--actors.count", 1)
    done = laptop.run("submit", "--address", DASHBOARD, "--", *resume, workdir="/tmp/work")
    assert (done.returncode, f"finished at {steps:,} steps" in done.stdout) == (0, True), done.stdout + done.stderr
    assert status(mars).updates == (steps - WARMUP) // 4


def every_panel_has_data(stack, run):
    panels = json.loads((ROOT / "deploy/grafana/dashboards/volery.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(queries) > 25
    of_other_runs = "success_rate", "env_info", "env_value", "approximate_kl", "explained_variance"
    of_other_runs += "volery_client", "intervention_rate", "policy_lag"
    for query in (query for query in queries if not any(name in query for name in of_other_runs)):
        query = query.replace("$run", run.name).replace("$__rate_interval", "20s")
        found = wait_until(lambda query=query: stack.query(query), f"there is data for {query}", 60, pause=1)
        assert all(each["metric"]["run"] == run.name and math.isfinite(float(each["value"][1])) for each in found), (
            query
        )
    assert not stack.query("ALERTS")


def it_resumes_when_the_supervisor_s_host_is_killed(stack, run):
    (job,), before = stack.of("job"), status(run)
    job.kill()
    assert stack.config["services"]["job"]["restart"].startswith("on-failure")
    job.start()
    wait_until(lambda: len((run / "starts.jsonl").read_text().splitlines()) == 2, "it has started again")
    assert wait_for_progress(run).env_steps > before.env_steps


def it_resumes_after_down_and_up(stack, run):
    (job,) = stack.of("job")
    stack.down()
    before = status(run)
    assert (job.process.returncode, before.state) == (0, "stopped")
    stack.configure()  # without VOLERY_JOB
    stack.up("prometheus", "job")
    assert wait_for_progress(run).env_steps > before.env_steps
    assert sorted(path.name for path in stack.runs.iterdir()) == ["mars", run.name]


def it_finishes_when_a_worker_is_killed(stack, run):
    learner = next(role for role in status(run).roles if role.role == "learner")
    next(worker for worker in stack.of("worker") if worker.name == learner.host).kill()
    wait_for(run, lambda now: any(role.restarts for role in now.roles), "the loss is noticed")
    (stack.project / "delay").unlink()
    assert stack.of("job")[0].process.wait(240) == 0
    now = status(run)
    assert (now.state, now.env_steps, now.updates) == ("finished", STEPS, (STEPS - WARMUP) // 4)
    assert {role.last_fault for role in now.roles} == {None, "node_lost: its node was lost"}
    assert sum(assert_each_step_once(all_samples(stored_shards(run, stack.folder))).values()) == STEPS

    state = f'volery_state{{run="{run.name}"}} == 1'
    wait_until(lambda: values(stack, state, "state") == {"finished": 1}, "the end is shown", pause=1)
    for counter in "env_steps", "updates", "episodes", "restarts", "role_seconds", "cpu_seconds":
        assert max(values(stack, f"max by (run) (resets(volery_{counter}_total[1h]))").values()) == 0, counter


def a_finished_job_is_not_run_again(stack, run):
    (job,), starts = stack.of("job"), (run / "starts.jsonl").read_text()
    job.start()
    assert (job.process.wait(120), (run / "starts.jsonl").read_text()) == (0, starts)


def the_documented_commands_work(stack, laptop, run):
    assert "no problems" in laptop.run("check", "Pendulum-v1", "--runtime", "inline").stdout
    assert laptop.run("export", f"/runs/{run.name}", "--out", "/runs/policy.safetensors").returncode == 0
    assert json.loads((stack.runs / "policy.json").read_text())["outside"]["env"].startswith("toy_envs:")


def a_sweep_is_interrupted_and_repeated(stack, laptop):
    shared = "algorithm = 'ddpg'\nenv = 'mars:make'\nsteps = 400\nactors.count = 1\neval.every = 0\n"
    algo = "[algo]\nwidth = 16\nbatch_size = 8\nwarmup_steps = 100\n"
    (laptop.tmp / "work" / "seeds.toml").write_text(f"{shared}actors.max_lag = 4\n{algo}[grid]\nseed = [0, 1]")
    first, second = (stack.runs / "seeds" / f"seed={seed}" for seed in (0, 1))

    def submit():
        done = laptop.run("sweep", "seeds.toml", "--address", DASHBOARD, workdir="/tmp/work")
        return re.search(r"submitted (\S+)", done.stdout + done.stderr)[1]

    job = submit()
    wait_for(first, lambda now: now.is_live, "the first has started")
    assert not second.exists(), "a queued run holds nothing"
    wait_for(second, lambda now: now.is_live, "the second has started")
    assert ray_job(laptop, "stop", job).returncode == 0
    assert (status(first).state, wait_for(second, lambda now: not now.is_live, "it ends").state) == (
        "finished",
        "stopped",
    )
    submit()
    assert wait_for(second, lambda now: now.state == "finished", "it has finished").updates == 300
    assert [len((run / "starts.jsonl").read_text().splitlines()) for run in (first, second)] == [1, 2]


def no_secret_was_shown(stack):
    secrets = [(stack.folder / "volume-secrets" / name).read_bytes() for name in ("ray-token", "redis-password")]
    job_logs = list(stack.folder.glob("head-*/ray/session_2*/logs/job-driver-*"))
    assert len(job_logs) >= (5 if SOAK else 3)
    for path in [*stack.runs.rglob("*"), *stack.folder.glob("*.log"), *job_logs]:
        assert path.is_dir() or not any(secret in path.read_bytes() for secret in secrets), path
    uploads = {path.name for path in stack.folder.glob("*/ray/session_2*/runtime_resources/working_dir_files/*/*")}
    assert ("mars.py" in uploads, ".env" in uploads) == (True, False)
