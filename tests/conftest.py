import contextlib
import gc
import os
import sys

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("audit", "clients", "image", "processes", "stack", "streams")

from buckets import S3Server  # noqa: E402
from fork_server import RAY_SETTINGS, shared_server  # noqa: E402
from processes import CAN_FORK, RedisServer, Run  # noqa: E402

torch.set_num_threads(1)  # tests run side by side, and threads without a core each only wait for one another
hypothesis.settings.register_profile("volery", deadline=None, database=None)
hypothesis.settings.load_profile("volery")


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that it is not left running alone."""
    items.sort(key=lambda item: item.name != "test_the_stack")


def pytest_collection_finish():
    """Or every search for cycles would go through all that the tests import."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """Or what the tests train with would be trusted in the developer's name."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket behind a relay of its own, with this process's AWS variables set for it."""
    with contextlib.closing(s3_server.new_bucket()) as bucket:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in bucket.variables.items():
            monkeypatch.setenv(name, value)
        yield bucket


@pytest.fixture
def forked_python(monkeypatch):
    """For a test that starts Ray or `python -m volery` itself: those processes come from the fork server."""
    if CAN_FORK:
        monkeypatch.setattr(sys, "executable", str(shared_server().python))
        for name, value in RAY_SETTINGS.items():
            monkeypatch.setenv(name, value)


@pytest.fixture
def start():
    """Starts `volery ARGUMENTS` for a run folder, and kills what is left of it afterwards."""
    runs = []

    def start(folder, *arguments, **options):
        runs.append(Run(folder, *arguments, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()
