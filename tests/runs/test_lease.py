import shutil
import threading

import pytest

from volery.common.errors import RunFailed, UserError
from volery.runs import lease
from volery.runs.folder import RunFolder


@pytest.fixture
def folder(tmp_path):
    return RunFolder.at(tmp_path / "run")


def test_one_holder_at_a_time_and_each_gets_a_higher_epoch(folder):
    with lease.hold(folder) as first, pytest.raises(UserError, match="in use"), lease.hold(folder):
        pass
    assert lease.live_holder(folder) is None
    with lease.hold(folder) as second:
        assert (first.epoch, second.epoch) == (1, 2)


def test_a_copy_of_a_live_folder_is_free(folder, tmp_path):
    with lease.hold(folder):
        copy = RunFolder.at(shutil.copytree(folder.path, tmp_path / "copy"))
        assert lease.live_holder(folder)
        assert not lease.live_holder(copy)


def test_another_host_holds_it_only_while_it_renews(folder, monkeypatch):
    renew, host_dies, host_is_dead = lease._renew, threading.Event(), threading.Event()

    def renew_until_the_host_dies(path, _):
        renew(path, host_dies)
        host_is_dead.set()

    monkeypatch.setattr(lease, "_renew", renew_until_the_host_dies)
    with lease.hold(folder) as remote:
        monkeypatch.setattr(lease.socket, "gethostname", lambda: "elsewhere")
        with pytest.raises(UserError, match="in use"), lease.hold(folder):
            pass
        host_dies.set()
        assert host_is_dead.wait(60)  # a renewal may be under way
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
        with lease.hold(folder) as successor:
            assert (successor.held, remote.held) == (True, False)
            with pytest.raises(RunFailed, match="taken over"):
                remote.folder.storage.check_claim()
