"""The one-off services, on scratch folders and with the variables that Compose gives them."""

import json
import os
import runpy
import shlex
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from image import ROOT
from stack import compose_config, environment_of

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="these services run as root")

JOB, DEMONSTRATION = "td3 --env arm:make", "sac --env Pendulum-v1"


@pytest.fixture
def host(monkeypatch):
    """User 1234 has a private project, and Docker has just made the runs folder."""
    entrypoint = runpy.run_path(ROOT / "deploy" / "entrypoint.py")["main"].__globals__
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # other users may not enter pytest's own
        Path(scratch).chmod(0o755)
        names = "runs", "project", "secrets", "monitoring", "monitoring_source"
        folders = {name: Path(scratch, name) for name in names}
        for name, folder in folders.items():
            folder.mkdir()
            folder.chmod(0o755)
            entrypoint[name.upper()] = folder
        give(folders["project"], 1234)

        def run(service, **variables):
            settings = compose_config(**variables)["services"][service]
            with monkeypatch.context() as patch:
                patch.setattr(os, "environ", {"PATH": os.environ["PATH"], **environment_of(settings)})
                entrypoint["main"](settings["command"])

        def job(**variables):
            run("choose-job", **variables)
            return shlex.join(json.loads((folders["secrets"] / "job.json").read_text())["arguments"])

        yield SimpleNamespace(run=run, job=job, **folders)


def give(folder, user):
    os.chown(folder, user, user)
    folder.chmod(0o700)


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)


@pytest.mark.parametrize(("variables", "user"), [({}, 1234), ({"VOLERY_UID": "4321"}, 4321)])
def test_a_new_runs_folder_goes_to_the_user_given_or_else_to_the_project_s_owner(host, variables, user):
    host.project.chmod(0o755)
    host.run("setup", **variables)
    assert access(host.runs) == (user, user, 0o755)


def test_a_private_runs_folder_stays_private_and_its_owner_gets_the_secrets(host):
    give(host.runs, 1234)
    host.run("setup")
    assert access(host.runs) == (1234, 1234, 0o700)
    assert access(host.secrets / "ray-token") == (1234, 0, 0o600)


@pytest.mark.parametrize(
    ("owner", "variables", "cause"),
    [(1234, {"VOLERY_UID": "1000"}, "1000, who may not write to the runs"), (1000, {}, "may not read the project")],
)
def test_a_user_who_cannot_use_the_folders_is_refused(host, owner, variables, cause):
    give(host.runs, owner)
    with pytest.raises(SystemExit, match=cause):
        host.run("setup", **variables)
    assert access(host.runs) == (owner, owner, 0o700)


def test_the_monitoring_files_are_a_readable_copy_of_the_checkout_s(host):
    (host.monitoring_source / "prometheus").mkdir(0o700)
    (host.monitoring_source / "prometheus" / "alerts.yml").touch(0o600)
    (host.monitoring / "removed").mkdir()
    (host.monitoring / "removed" / "since.yml").touch()
    host.run("setup")
    assert {path.name: access(path)[2] for path in host.monitoring.rglob("*")} == {
        "prometheus": 0o755,
        "alerts.yml": 0o644,
    }


def test_a_job_is_kept_until_it_is_replaced_or_dropped(host):
    assert [host.job(), host.job(VOLERY_JOB=JOB), host.job(), host.job()] == [DEMONSTRATION, JOB, JOB, JOB]
    assert [host.job(VOLERY_JOB=""), host.job()] == [DEMONSTRATION, DEMONSTRATION]


@pytest.mark.parametrize("name", ["VOLERY_PROJECT", "VOLERY_RUNS"])
def test_a_job_does_not_go_on_without_its_folders(host, name):
    (host.project / "job.toml").touch()
    assert host.job(**{name: "../arm"}) == "--config job.toml"
    (host.project / "job.toml").unlink()  # as the default folder is mounted
    with pytest.raises(SystemExit, match=f"{name}=../arm, which this command lacks"):
        host.job()
    assert [host.job(**{name: ""}), host.job()] == [DEMONSTRATION, DEMONSTRATION]


def test_a_job_file_does_not_replace_a_job_whose_variable_was_left_out(host):
    host.job(VOLERY_JOB=JOB)
    (host.project / "job.toml").touch()
    with pytest.raises(SystemExit, match="VOLERY_JOB= docker compose up"):
        host.job()
    assert host.job(VOLERY_JOB="") == "--config job.toml"
