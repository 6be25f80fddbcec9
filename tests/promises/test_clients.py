"""The promises, for outside clients: each of their steps is stored exactly once, whatever is killed or cut."""

import contextlib
import signal
import stat

import numpy as np
import psutil
import pytest
from audit import all_samples, assert_each_step_once, assert_exact, step_ids, stored_shards
from clients import Robot, is_intervention, start_listening
from processes import counting, volery, wait_until
from relay import Relay

from volery.common.replay import SampleRequest

pytestmark = pytest.mark.slow

SLOW_LEARNER = "--algo.warmup-steps", 20, "--algo.updates-per-step", 0.05, "--algo.n-step", 3


def test_every_step_is_stored_once_across_kills_cuts_and_a_change_of_shards(start, tmp_path):
    folder = tmp_path / "run"
    run, address, token = start_listening(start, folder, "--steps", "1e6", "--replay.shards", 2, *SLOW_LEARNER)
    with contextlib.closing(Relay(int(address.partition(":")[2]))) as relay:
        robot = Robot(relay.address, token, stream=1, period=0.01)
        robot.wait_for_delivery()
        status = run.wait_for(lambda now: now.clients and now.updates and now.intervention_rate, "the client shows")
        assert status.intervention_rate == pytest.approx(0.1, abs=0.04)
        wait_until(lambda: run.scrape()["volery_clients",] == 1, "the metrics show it")
        listening = {each.laddr.ip for each in psutil.Process(run.role("gateway").pid).net_connections()}
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        assert stat.S_IMODE((folder / "token").stat().st_mode) == 0o600

        relay.drops_replies = True  # so steps are stored, and the client does not hear of it
        stored = robot.steps - robot.agent.held_steps
        run.wait_for(
            lambda now: now.env_steps > stored and robot.agent.held_steps > 50, "unacknowledged steps are stored"
        )
        for role in "gateway", "shard", "learner":
            run.signal_role(signal.SIGKILL, role)
        relay.restore()
        robot.wait_for_delivery()

        relay.drops_replies, stored = True, robot.steps - robot.agent.held_steps
        wait_until(lambda: robot.agent.held_steps > 50, "more steps go unacknowledged")
        run.signal_role(signal.SIGKILL, "supervisor")
        run.finish(-signal.SIGKILL)
        relay.restore()
        run = start(folder, "resume", folder, "--replay.shards", 3, "--runtime", "inline")
        robot.wait_for_delivery()
        run.process.terminate()  # as a job system does before it starts the job again
        assert (run.finish().state, robot.agent.finished) == ("stopped", False)
        run = start(folder, "resume", folder)
        robot.wait_for_delivery()
        assert volery("stop", folder).returncode == 0
        wait_until(lambda: not robot.is_alive(), "the client hears of the end")
        status = run.finish()

    assert status.env_steps == robot.steps
    assert not any(token.strip() in path.read_text() for path in (*folder.glob("logs/*"), *folder.glob("*.json*")))
    shards = stored_shards(folder, tmp_path)
    samples = all_samples(shards)
    assert assert_each_step_once(samples) == {1: robot.steps}
    assert all(shard.ring.held > 10 for shard in shards)
    # The windows of the two steps before the change of shards may be short.
    is_whole = samples["next_obs"][:, 3] - samples["obs"][:, 3] == 3
    assert_exact({name: column[is_whole] for name, column in samples.items()}, n_step=3)
    assert list(samples["intervened"]) == [is_intervention(total) for _, total in step_ids(samples)]
    drawn = shards[0].sample(SampleRequest(50, 0.0, only_interventions=True)).columns
    assert all(is_intervention(total) for _, total in step_ids(drawn))
    np.testing.assert_allclose(drawn["action"], [[500, 0.1]] * 50)


def test_clients_come_and_go_beside_actors_and_the_updates_follow_from_the_steps(start, tmp_path):
    folder = tmp_path / "run"
    settings = *counting(delay=0.01), "--runtime", "inline", "--eval.every", 0, "--steps", 700, *SLOW_LEARNER
    run, address, token = start_listening(start, folder, *settings, "--actors.count", 1)
    first = Robot(address, token, stream=1)
    wait_until(lambda: first.steps > 20, "the first has stepped")
    first.finish()
    second = Robot(address, token, stream=2, period=0.001)
    wait_until(lambda: not second.is_alive(), "the second hears of the end")
    status = run.finish()

    samples = all_samples(stored_shards(folder, tmp_path))
    counts = assert_each_step_once(samples)
    assert (counts.pop(1), counts.pop(2), len(counts)) == (first.steps, second.steps, 1)
    assert_exact(samples, n_step=3)
    assert (status.state, status.updates) == ("finished", 34)
    assert status.env_steps == len(samples["reward"]) >= 700
    assert volery("resume", folder).returncode == 0, "a run that has more than its steps is finished all the same"
