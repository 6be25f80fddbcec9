"""Uploading Volery and the user's working directory to a cluster, without the files that may hold secrets."""

import contextlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from volery.runtime.ray.launcher import import_ray

_SECRET_PATTERNS = [
    *(".env", ".env[._-]*", "*.env", ".envrc", ".flaskenv", ".*_history", "*.tfstate", "*.tfstate.*", "*.tfvars"),
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".ray", "**/.config/gcloud", "**/.config/gh"),
    *(".netrc", "_netrc", ".pgpass", ".pypirc", ".npmrc", ".htpasswd", ".s3cfg", ".boto", ".git-credentials"),
    *("*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk", "*.kdbx", "kubeconfig", "kaggle.json", "rclone.conf"),
]
"""Patterns as in a .gitignore."""
_SECRET_NAME = re.compile(
    r"(.*[._-])?(secrets?|credentials?|passwords?|token|api[._-]?keys?)(\.(cfg|conf|csv|ini|json|toml|txt|ya?ml))?"
    r"|client_secret.*\.json"
)
_SECRET_FOLDER = re.compile(r"\.?(secrets|credentials)")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")  # PEM, OpenSSH, PGP, and a service account's JSON
_BYTES_READ = 32 << 10

PACKAGE = Path(__file__).parents[2]
# Excludes apply to both uploads, and Volery has a package named runs, so only the folders in it are named.
_RUNS = "/runs/*/"

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def runtime_env_with_code(*, working_dir: bool) -> Iterator[dict[str, Any]]:
    """A Ray runtime_env, which must be uploaded within this block."""
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, in which the folders that a checkout links to are real.
        copy = shutil.copytree(PACKAGE, Path(scratch, "volery"), ignore=shutil.ignore_patterns("__pycache__"))
        project = {"working_dir": str(Path.cwd()), "excludes": _excludes(Path.cwd())} if working_dir else {}
        yield {"py_modules": [str(copy)], **project}


def _excludes(folder: Path) -> list[str]:
    """What is not uploaded, as patterns of a .gitignore."""
    import_ray()
    names = sorted(path.relative_to(folder).as_posix() for path in secret_files(folder, [_RUNS]))
    if names:
        shown = ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
        logger.warning("not uploaded, as they may hold secrets: %s. To send one, add !NAME to .rayignore.", shown)
    return [_RUNS, *("/" + re.sub(r"[\\*?\[\]\s]", "?", name) for name in names)]


def secret_files(root: Path, excludes: Sequence[str]) -> list[Path]:
    """Returns the files that may hold secrets and that Ray would upload, unless `!PATTERN` in .rayignore asks for them.

    The walk is Ray's own, so that it follows the same links and skips the same folders as the upload.
    """
    from ray._private import ray_constants
    from ray._private.runtime_env.packaging import _dir_travel, _get_excludes

    lines = file.read_text().splitlines() if (file := root / ".rayignore").is_file() else []
    is_asked_for = _get_excludes(root, [line[1:] for line in lines if line.startswith("!")])
    is_ignored = _get_excludes(root, [*ray_constants.get_runtime_env_default_excludes(), *excludes])
    is_listed, found = _get_excludes(root, _SECRET_PATTERNS), []

    def has_secret_name(name: Path) -> bool:
        name = Path(str(name).lower())
        is_in_folder = name.suffix != ".py" and any(map(_SECRET_FOLDER.fullmatch, name.parent.parts))
        return bool(is_listed(root / name) or _SECRET_NAME.fullmatch(name.name) or is_in_folder)

    def visit(path: Path) -> None:
        if path.is_file() and not is_asked_for(path):
            name, target = path.relative_to(root), path.resolve()  # Ray sends what a link leads to
            shared = next(folder for folder in (root, *root.parents) if target.is_relative_to(folder))
            if has_secret_name(name) or has_secret_name(target.relative_to(shared)) or _holds_private_key(path):
                found.append(path)

    (quiet := logging.Logger(__name__)).disabled = True
    _dir_travel(root, [is_ignored], visit, os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1", quiet)
    return found


def _holds_private_key(path: Path) -> bool:
    if path.suffix == ".py":  # the job may import it, and code that handles keys has these words too
        return False
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_BYTES_READ)))
