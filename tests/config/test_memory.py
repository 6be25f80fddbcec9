import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from inline import train_counting
from pictures import plain_colours

import volery
from volery.actors.measure import EnvFootprint, measure_footprint
from volery.cli.main import main
from volery.common import machine
from volery.common.chunk import POSITION_COLUMNS
from volery.common.errors import RunFailed, UserError
from volery.config.memory import estimate, limits
from volery.config.memory.allocations import AllocationCounter
from volery.config.memory.limits import check_memory
from volery.config.memory.networks import measure_networks, trace_update
from volery.config.resolve import resolve
from volery.learner.algorithms import ALGORITHMS, find_algorithm
from volery.learner.trainer import Trainer
from volery.replay_server.ring import RingBuffer
from volery.supervisor.watchdog import Watchdog

GB = 10**9
OWN = {"algo.network": "large_network:Own"}
HEAVY = {"algorithm": "dqn", "env": "large_envs:Heavy"}
IMAGES = {"algorithm": "dqn", "env": "pixel_envs:Constant", "env_kwargs": {"shape": [84, 84]}}


def experiment(settings):
    return resolve({"algorithm": "sac", "env": "Pendulum-v1", "runtime": "inline", "learner.device": "cpu"} | settings)


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """It has 4 GB free, and the environments are not measured in a process of their own."""
    monkeypatch.setattr(machine, "memory_bytes", lambda: 4 * GB)
    monkeypatch.setattr(machine, "address_space_bytes", lambda: None)
    monkeypatch.setattr(estimate, "measure_footprint", lambda *_: EnvFootprint(env_bytes=10_000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"algo.batch_size": 1_000_000}, "algo.batch_size"),
        ({"algo.width": 16_384}, "algo.width"),
        ({"actors.envs": 65_536, "actors.count": 16}, "actors.envs"),
        ({"runtime": "ray", "actors.count": 100}, "actors.count"),
        ({"replay.capacity": 10**9, "steps": 10**10}, "replay.capacity"),
        ({"algorithm": "ppo", "algo.round_steps": 1 << 24}, "algo.round_steps"),
        (IMAGES | {"pixels.stack": 64, "algo.batch_size": 1024, "steps": 1000}, "pixels.stack"),
        (OWN | {"algo.units": 10**6}, "algo.units"),
        (OWN | {"algo.units": 10**6, "algo.reads_values": True}, "algo.units"),
    ],
)
def test_the_setting_that_costs_most_is_named_with_a_value_that_fits(settings, key):
    with pytest.raises(UserError, match=rf"GB of memory, but 4.0 GB is available.*\n{key} [\d,]+ costs most") as caught:
        check_memory(experiment(settings))
    advised = re.search(r"Lower it to ([\d,]+) or less", str(caught.value))[1]
    check_memory(experiment(settings | {key: int(advised.replace(",", ""))}))


def test_endless_layers_are_not_counted_to_the_end(monkeypatch):
    monkeypatch.setattr("volery.config.memory.allocations.MAX_TENSORS", 200)
    with pytest.raises(UserError, match=r"tensors.*\nalgo.layers 1,000,000,000 costs most"):
        check_memory(experiment(OWN | {"algo.layers": 10**9}))


def test_a_large_network_that_cannot_run_without_data_is_still_counted_and_accepted():
    run = experiment(OWN | {"algo.units": 2100, "algo.reads_values": True})
    assert measure_networks(run).policy_bytes > 4 * 2100**2
    check_memory(run)


def test_a_part_that_the_user_s_network_caches_keeps_its_weights(tmp_path):
    assert train_counting(tmp_path, 22, algo={"network": "large_network:Cached"}).updates == 2


def test_an_ordinary_run_is_neither_traced_nor_measured_and_no_random_stream_moves(monkeypatch):
    monkeypatch.delattr(estimate, "trace_update")
    monkeypatch.delattr(estimate, "measure_footprint")
    before = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    check_memory(experiment(OWN))
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before[:2])
    assert torch.equal(torch.get_rng_state(), before[2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_is_counted_as_the_learner_builds_it_and_within_the_quick_bound(name, tmp_path):
    algorithm = find_algorithm(name)
    settings = {"algorithm": name, "algo.width": 32} | ({"env": "CartPole-v1"} if name == "dqn" else {})
    if name == "paint":
        settings = {
            "algorithm": name,
            "env": "volery:Paint-v0",
            "env_kwargs": {"images": str(plain_colours(tmp_path, 2))},
        }
    if algorithm.Config.made_for_images:
        settings |= {"env": "large_envs:Camera", "env_kwargs": {"discrete": name == "spr"}}
    run = experiment(settings | ({"demos": "unread"} if algorithm.learners() or name in ("bc", "iql", "td3bc") else {}))
    built = Trainer(algorithm, run.config.algo, run.spec, run.config.learner, 0).algorithm
    state = {tensor.data_ptr(): tensor.nbytes for tensor in (*built.parameters(), *built.buffers())}
    networks, activations = measure_networks(run), trace_update(run, torch.float32)
    assert networks.state_bytes == pytest.approx(sum(state.values()), rel=0.01)
    assert 0 < activations.peak_bytes < estimate._rough_activations(run, networks, estimate._ROUGH_MARGIN).peak_bytes


def test_only_what_is_alive_together_makes_the_peak():
    with AllocationCounter() as allocations:
        for _ in range(3):
            large = torch.empty(10**12).view(-1, 10).add_(1)
            assert large.is_meta
            del large
    assert (allocations.peak_bytes, allocations.total_bytes, allocations.live_bytes) == (4e12, 12e12, 0)


def test_a_limit_on_the_address_space_holds_for_each_process(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1000 * GB)
    monkeypatch.setattr(machine, "address_space_bytes", lambda: 2 * GB)
    settings = {"replay.capacity": 10**8, "steps": 10**8, "replay.shards": 8, "actors.count": 2}
    check_memory(experiment(settings | {"runtime": "ray"}))
    with pytest.raises(UserError, match=r"ulimit, but 2.0 GB.*\nreplay.capacity"):
        check_memory(experiment(settings))


def test_a_learner_on_a_gpu_keeps_its_activations_there(monkeypatch):
    run, gpu = experiment({"algo.batch_size": 1_000_000, "learner.precision": "fp32"}), SimpleNamespace()
    for module in estimate, limits:
        monkeypatch.setattr(module, "resolve_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    gpu.total_memory = 80 * GB
    check_memory(run)
    gpu.total_memory = 8 * GB
    with pytest.raises(UserError, match=r"GPU memory, but 8.0 GB.*\nalgo.batch_size"):
        check_memory(run)


@pytest.mark.slow
def test_an_environment_s_memory_and_episodes_are_measured():
    found = measure_footprint(
        experiment(HEAVY | {"env_kwargs": {"megabytes": 40, "episode_steps": 2}}).env_factory, 4, 8
    )
    assert (found.env_bytes, found.episode_steps) == (pytest.approx(40e6, rel=0.1), pytest.approx(2, rel=0.1))
    assert found.reserved_bytes == pytest.approx(80e6, rel=0.1)


def test_short_episodes_decide_whether_replay_fits(monkeypatch):
    run = experiment(HEAVY | {"steps": 10**6, "replay.capacity": 500_000})
    check_memory(run)
    monkeypatch.setattr(estimate, "measure_footprint", lambda *_: EnvFootprint(episode_steps=1))
    with pytest.raises(UserError, match=r"replay.capacity 500,000 costs most"):
        check_memory(run)


@pytest.mark.parametrize("length", [1, 2, 5, 100])
def test_a_ring_stays_within_its_projected_size(length):
    run = experiment({"replay.capacity": 4000})
    (layout,) = run.layouts(episode_steps=length)
    ring, tails = RingBuffer(layout), np.full((1, 2), -1)
    for start in range(0, 20_000, 50):
        rows = {name: field.zeros(50) for name, field in (layout.schema | POSITION_COLUMNS).items()}
        first = (index := np.arange(start, start + 50)) % (length + 1) == 0
        ring.append(rows | {"index": index, "first": first, "counted": ~first}, tails)
    assert 0.79 * layout.bytes < ring.bytes <= layout.bytes <= run.max_replay_bytes


def test_replay_that_outgrows_its_projection_and_the_memory_ends_the_run(caplog, monkeypatch):
    run = experiment(HEAVY | {"steps": 10**6, "replay.capacity": 600_000})
    shards = SimpleNamespace(held=3000, stats=[SimpleNamespace(bytes=3000 * run.layouts()[0].row_bytes)])
    Watchdog(SimpleNamespace(shards=shards, experiment=run))._check_replay_size()
    shards.stats[0].bytes *= 2
    Watchdog(SimpleNamespace(shards=shards, experiment=run))._check_replay_size()
    assert "replay would take about 4.9 GB" in caplog.text, "memory may be free again by the time it is needed"
    shards.held, shards.stats[0].bytes = 90 * shards.held, 90 * shards.stats[0].bytes
    monkeypatch.setattr(machine, "memory_bytes", lambda: 2 * GB)
    with pytest.raises(RunFailed, match=r"replay would take about 4.9 GB(?s:.*)replay.capacity 2\d\d,\d+ or less"):
        Watchdog(SimpleNamespace(shards=shards, experiment=run))._check_replay_size()


@pytest.mark.slow
def test_commands_refuse_what_cannot_fit_and_config_prints_it(tmp_path, capsys):
    wide = ["--algo.width", "16384", "--runtime", "inline"]
    assert main(["config", "sac", "--env", "Pendulum-v1", *wide]) == 0
    assert main(["train", "sac", "--env", "Pendulum-v1", *wide, "--run-dir", str(tmp_path / "wide")]) == 2
    assert main(["check", "Pendulum-v1", "--algorithm", "sac", *wide]) == 2
    assert "".join(capsys.readouterr()).count("algo.width 16,384 costs most") == 2
    assert not (tmp_path / "wide").exists()
    train_counting(tmp_path / "run", 30, replay={"capacity": 10**12})
    with pytest.raises(UserError, match=r"replay.capacity"):
        volery.resume(tmp_path / "run", steps=10**12)
