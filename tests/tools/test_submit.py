"""What a job's upload and command may hold. `tests/deploy/test_stack.py` sends real ones."""

import os
import zipfile
from pathlib import Path

import pytest

from volery.cli.main import main
from volery.common.errors import UserError
from volery.common.secrets import redacted_command
from volery.config.keys import fields
from volery.learner.algorithms import ALGORITHMS, config_type
from volery.runtime.ray.uploads import runtime_env_with_code

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nmade up"
SECRET = [
    *(".env", ".env.local", "envs/prod.env", ".ENV.production", ".envrc", ".netrc", ".aws/config", "a/.ssh/config"),
    *("credentials.json", "conf/db_password.txt", "secrets.toml", "secrets/wandb", "hf_token", "tls [1]*.key"),
]
PLAIN = ["arm.py", "job.toml", "ca.pem", "common/secrets.py", "secrets/__init__.py", "secret_level.json", "tokens.txt"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Not a git repository. It lies in a folder whose name would mark a secret."""
    (folder := tmp_path / "secrets" / "project").mkdir(parents=True)
    monkeypatch.chdir(folder)
    for name in *SECRET, *PLAIN, "runs/old/config.toml", ".git/config", ".venv/pyvenv.cfg", "a/__pycache__/a.pyc":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("made up")
    return folder


def uploaded(tmp_path):
    """The files that Ray's own packing takes from the working directory, and from Volery."""
    with runtime_env_with_code(working_dir=True) as runtime_env:
        from ray._private.runtime_env.packaging import create_package

        for number, folder in enumerate([runtime_env["working_dir"], *runtime_env["py_modules"]]):
            package = tmp_path / f"{number}.zip"
            create_package(folder, package, include_gitignore=True)
            with zipfile.ZipFile(package) as archive:
                yield set(archive.namelist())


def test_secret_files_stay_here_whether_a_name_a_link_or_the_content_gives_them_away(project, tmp_path, caplog):
    Path("deploy_robot").write_text(KEY)
    Path("project-1234.json").write_text('{"private_key": "-----BEGIN PRIVATE KEY-----\\n"}')
    Path("settings").symlink_to(".env")
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube" / "config").touch()
    Path("cluster").symlink_to(tmp_path / ".kube")
    own, volery = uploaded(tmp_path)
    assert own == set(PLAIN)
    assert {"common/secrets.py", "runs/folder.py"} <= volery
    assert ".env, .env.local" in caplog.text


def test_a_secret_file_is_sent_on_request_and_an_ignored_one_is_not_mentioned(project, tmp_path, caplog):
    Path(".rayignore").write_text("!credentials.json\n")
    Path(".gitignore").write_text(".env*\n")
    own, _ = uploaded(tmp_path)
    assert own == {*PLAIN, "credentials.json", ".rayignore", ".gitignore"}
    assert (".netrc" in caplog.text, ".env.local" in caplog.text) == (True, False)


def test_ignore_files_count_in_every_folder_and_modes_and_empty_folders_are_kept(project):
    Path("common/.gitignore").write_text("*.txt\n!kept.txt\n")
    for name in "common/kept.txt", "common/dropped.txt", "simulator":
        Path(name).touch(0o755)
    Path("outputs").mkdir()
    with runtime_env_with_code(working_dir=True) as runtime_env:
        copy = Path(runtime_env["working_dir"])
        assert {path.name for path in copy.rglob("*.txt")} == {"kept.txt", "tokens.txt"}
        assert ((copy / "outputs").is_dir(), os.access(copy / "simulator", os.X_OK)) == (True, True)


def test_a_large_working_directory_is_refused_unless_the_large_file_is_ignored(project, tmp_path):
    with Path("data.bin").open("wb") as file:
        file.truncate(600 << 20)
    with pytest.raises(UserError, match=r"(?s)holds 600 MiB.*\.rayignore"):
        next(uploaded(tmp_path))
    Path(".rayignore").write_text("*.bin")
    assert next(uploaded(tmp_path)) == {*PLAIN, ".rayignore"}


@pytest.mark.parametrize(
    ("arguments", "way_out"),
    [
        (["sac", "--redis", "redis://:MADE-UP@store"], "VOLERY_REDIS"),
        (["resume", "run", "--redis=redis://store?password=MADE-UP"], "VOLERY_REDIS"),
        (["sac", "--env-kwargs", '{"simulator": {"api_key": "MADE-UP"}}'], "--config"),
        (["check", "arm:make", '--env-kwargs={"url": "https://me:MADE-UP@simulator"}'], "environment variable"),
        (["sac", "--env-kwargs.token", "MADE-UP"], "--config"),
    ],
)
def test_a_secret_in_the_command_is_refused_before_the_cluster_is_asked(arguments, way_out, capsys):
    assert main(["submit", "--address", "no URL", "--", *arguments]) == 2
    error = capsys.readouterr().err
    assert ("holds a secret" in error, way_out in error, "MADE-UP" in error) == (True, True, False), error


def test_no_setting_of_volery_s_own_passes_for_a_secret():
    keys = {key for name in ALGORITHMS for key in fields(config_type(name, {}))}
    command = [word for key in keys for word in (f"--{key.replace('_', '-')}", "redis://store:6379")]
    assert redacted_command(command) == command
