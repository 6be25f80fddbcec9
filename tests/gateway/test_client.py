"""`volery.connect` and other clients, against real runs."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import msgpack
import numpy as np
import pytest
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from clients import HELLO, SPACES, Robot, answer_to, open_raw, record, start_listening, step, steps
from inline import train_counting
from processes import free_port, wait_until
from relay import Relay
from toy_envs import Counting

import volery
from volery.client.buffer import RecordBuffer
from volery.client.link import Link
from volery.common.address import Address
from volery.gateway.credentials import Credentials
from volery.gateway.protocol import MAX_MESSAGE_BYTES
from volery.gateway.server import Server
from volery.runs.folder import RunFolder

ROOT = Path(__file__).parents[2]
INLINE = "--runtime", "inline", "--algo.warmup-steps", 20, "--algo.updates-per-step", 0.05
WITHOUT_THE_LEARNERS_PACKAGES = """
import sys
sys.modules |= dict.fromkeys(sys.argv[3:])  # so that importing any of them fails
import gymnasium as gym, volery
space = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (40, 60, 3), "uint8"), gear=gym.spaces.Discrete(3))
with volery.connect(sys.argv[1], sys.argv[2], space, gym.spaces.Box(-1, 1, (2,))) as agent:
    agent.reset(space.sample())
    while not agent.finished:
        action = agent.step(space.sample(), 1.0, False, False)
        __import__("time").sleep(0.02)
print(action.shape, agent.steps)
"""


@pytest.mark.slow
def test_wrong_clients_are_refused_and_harm_no_other(start, tmp_path):
    run, address, token = start_listening(start, tmp_path / "run", "--steps", "1e6", *INLINE)
    with pytest.raises(volery.UserError, match="sac needs continuous actions, but the client has Discrete"):
        volery.connect(address, token, SPACES[0], gym.spaces.Discrete(2))
    robot = Robot(address, f"\ufeff{token.strip()}\r\n", stream=1)
    robot.wait_for_delivery(1)

    with pytest.raises(volery.UserError, match="not the token of the run"):
        volery.connect(address, "0" * 64, *SPACES)
    with pytest.raises(
        volery.UserError, match=r"the client has .obs as float32 \(5,\).*this run has .obs as float32 \(6,\)"
    ):
        volery.connect(address, token, gym.spaces.Box(-1, 1, (5,)), SPACES[1])
    assert "first message must be a hello" in answer_to(address, token, steps(record()))
    assert "not one msgpack value" in answer_to(address, token, HELLO, b"\xc1")
    assert "binary frames" in answer_to(address, token, "hello")
    assert "NaN" in answer_to(address, token, HELLO, steps(record(), step(), step(np.nan)))
    assert answer_to(address, token, HELLO, bytes(MAX_MESSAGE_BYTES + 1)) in (1009, 1006)
    with open_raw(address, token) as websocket:
        for message in HELLO, steps(record()), {"type": "bye"}:
            websocket.send(msgpack.packb(message))
        retired = msgpack.unpackb(next(iter(list(websocket))))["client"]
    robot.wait_for_delivery(1)  # by when the shard has heard of the bye too
    assert "said bye" in answer_to(address, token, HELLO | {"client": retired}, steps(record(), step()))
    wait_until(lambda: run.scrape().get(("volery_client_refusals_total",)) == 8, "the refusals are counted")

    with volery.connect(address, token, *SPACES) as agent:
        env = Counting(endless=True)
        with pytest.raises(volery.UserError, match="call reset"):
            agent.step(*[None] * 4)
        obs = env.reset(seed=1)[0]
        for wrong, cause in [
            ((obs * np.nan, 0, False, False), "NaN"),
            ((obs[:2], 0, False, False), "shape"),
            ((obs, np.inf, False, False), "reward is inf"),
            ((obs, 0, False, False, [600, 0]), "executed holds 600, but actions go from 300 to 500"),
        ]:
            agent.reset(obs)
            with pytest.raises(ValueError, match=cause):
                agent.step(*wrong)
            with pytest.raises(volery.UserError, match="call reset"):  # or the next step would skip an observation
                agent.step(obs, 0, False, False)

    with contextlib.closing(Relay(int(address.partition(":")[2]))) as relay:
        agent = volery.connect(relay.address, token, *SPACES, buffer_bytes=2_000, timeout_seconds=60)
        relay.is_cut, action = True, agent.reset(obs)
        with pytest.raises(volery.BufferFull, match="None is lost"):  # noqa: PT012
            while True:
                action = agent.step(*env.step(action)[:4])
        with pytest.raises(volery.BufferFull):
            agent.reset(obs)
        agent._timeout_seconds = 0.1
        with pytest.raises(volery.RunFailed, match=f"{env.total} steps are not delivered"):
            agent.close()
        agent._timeout_seconds = 240
        relay.restore()
        agent.close()

    robot.wait_for_delivery(1)
    robot.finish()
    run.process.terminate()
    assert run.finish().env_steps == robot.steps + env.total
    samples = all_samples(stored_shards(tmp_path / "run", tmp_path))
    assert assert_each_step_once(samples) == {1: robot.steps, 2: env.total}
    assert_exact({name: column[samples["obs"][:, 0] == 1] for name, column in samples.items()})
    assert "a client was refused" in run.output


@pytest.mark.slow
def test_a_pixel_client_needs_only_the_listed_packages(start, tmp_path):
    def names(lines):
        return {line.partition(">")[0].partition("[")[0] for line in lines if not line.startswith("#")}

    wanted = (ROOT / "requirements-client.txt").read_text().splitlines()[1:]
    every = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(wanted) < set(every)
    others = {name.replace("-", "_").removeprefix("py") for name in names(every) - names(wanted) - {"cloudpickle"}}
    assert {"ray", "numba", "kornia", "redis"} < others
    run, address, token = start_listening(start, tmp_path / "run", "--steps", 60, *INLINE)
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_THE_LEARNERS_PACKAGES, address, token, *others], text=True
    )
    assert printed.strip() == f"(2,) {run.finish().env_steps}"


@pytest.mark.slow
def test_the_example_without_volery_over_tls(start, tmp_path):
    folder = RunFolder.at(tmp_path / "run")
    Credentials.ensure(folder.token, folder.certificate, Address("0.0.0.0", 1))
    run, address, _ = start_listening(start, folder.path, "--steps", 250, *INLINE)
    example = ROOT / "examples" / "protocol_client.py"
    assert "volery" not in "".join(line for line in example.read_text().splitlines() if "import " in line)
    printed = subprocess.check_output([sys.executable, example, address, folder.path / "token"], text=True, timeout=240)
    status = run.finish()
    assert (printed.strip(), status.updates) == (f"delivered {status.env_steps} steps", 11)
    assert status.episode_return < -100


def test_beyond_loopback_the_link_is_encrypted_and_the_certificate_is_checked(tmp_path):
    ours, other = (RunFolder.at(tmp_path / name) for name in ("ours", "other"))
    plain = Credentials.ensure(ours.token, ours.certificate, address := Address("127.0.0.1", free_port()))
    with pytest.raises(volery.UserError, match="would not be encrypted"):
        volery.connect("192.0.2.1:7400", plain.token.text, *SPACES)
    public, foreign = (
        Credentials.ensure(each.token, each.certificate, Address("0.0.0.0", 1)) for each in (ours, other)
    )
    assert Credentials.ensure(ours.token, ours.certificate, address).token == public.token != plain.token

    with contextlib.closing(Server(address, public)) as server:
        fooled = Link(address, public.token._replace(fingerprint=foreign.token.fingerprint), {}, RecordBuffer(1))
        assert fooled.wait(60)
        assert "not the token" in str(fooled.error)
        unencrypted = Link(address, plain.token, {}, RecordBuffer(1))
        wait_until(lambda: "not answered" not in unencrypted.problem, "it has tried")
        unencrypted.abandon()
        assert (list(server.receive()), server.refusals) == ([], 0), "neither got as far as sending its secret"
        link = Link(address, public.token, {}, RecordBuffer(1))
        assert b"hello" in wait_until(lambda: list(server.receive()), "its hello arrives")[0][1]
        link.abandon()


def test_closing_the_server_leaves_no_task_behind(tmp_path):
    folder, address = RunFolder.at(tmp_path), Address("127.0.0.1", free_port())
    server = Server(address, credentials := Credentials.ensure(folder.token, folder.certificate, address))
    with open_raw(str(address), credentials.token.text) as websocket:
        for _ in range(3):
            websocket.send(b"unread")
        websocket.close_timeout = 0.1
    server.wakeup.result(60)
    server.close()
    assert not asyncio.all_tasks(server._loop)


@pytest.mark.slow
def test_a_copied_run_does_not_listen_unasked(tmp_path):
    train_counting(tmp_path / "run", 30, listen=(address := f"127.0.0.1:{free_port()}"), stop={"seconds": 0.01})
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with pytest.raises(volery.UserError, match=f"Add --listen {address}"):
        volery.resume(copy)
    assert volery.resume(copy, listen=address).state == "finished"


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("ppo", {}, "cannot take outside clients"),
        ("iql", {"demos": "none.npz"}, "pretrain-updates"),
        ("sac", {"demos": "none.npz"}, "does not exist"),
        ("sac", {"init_from": "none.safetensors"}, "is not a run folder"),
        ("sac", {"callback": "none:watch"}, "none"),
        ("sac", {"listen": "7400"}, "must be HOST:PORT"),
        ("sac", {"algo": {"batch_sise": 3}}, "Did you mean algo.batch_size"),
        ("sac", {"actors": {"count": 2}}, "the run has no environment"),
        ("sac", {"stop": {"return": 1}}, "decided by evaluations"),
        ("sac", {"algo": {"her": True}}, "Give --env or --eval.env"),
        ("sac", {"env": "Pendulum-v1", "actors": {"colocate": True}, "runtime": "inline"}, "colocated"),
        ("sac", {"env": "Pendulum-v1", "listen": None, "actors": {"count": 0}}, "needs no actor"),
    ],
)
@pytest.mark.timeout(120)
def test_what_cannot_work_is_refused_before_any_client_is_awaited(algorithm, settings, cause, tmp_path):
    with pytest.raises(volery.UserError, match=cause):
        volery.train(algorithm, run_dir=tmp_path / "run", **{"listen": f"127.0.0.1:{free_port()}"} | settings)
    assert not (tmp_path / "run").exists()
