"""Uploading Volery and the user's working directory to a cluster, without the files that may hold secrets.

Ray is handed a copy that has only the chosen files. So no release of it can upload a file that was not checked.
"""

import contextlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from volery.common.errors import UserError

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
_NEVER_UPLOADED = ".git", ".venv", "venv", "__pycache__", "/runs/*/"
_MAX_BYTES = 512 << 20  # Ray's limit for any upload

_Matcher = Callable[[Path], bool]

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def runtime_env_with_code(*, working_dir: bool) -> Iterator[dict[str, Any]]:
    """A Ray runtime_env, which must be uploaded within this block."""
    paths = _paths_to_upload(Path.cwd()) if working_dir else []  # first, as the scratch folder may lie in there
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, in which the folders that a checkout links to are real.
        copy = shutil.copytree(PACKAGE, Path(scratch, "volery"), ignore=shutil.ignore_patterns("__pycache__"))
        project = {"working_dir": str(_copy(Path.cwd(), paths, Path(scratch, "project")))} if working_dir else {}
        yield {"py_modules": [str(copy)], **project}


def _paths_to_upload(root: Path) -> list[Path]:
    """The files and empty folders that are not ignored. A secret needs a line `!PATTERN` in .rayignore."""
    is_asked_for = _matcher(root, [line[1:] for line in _lines(root / ".rayignore") if line.startswith("!")])
    is_listed = _matcher(root, _SECRET_PATTERNS)

    def has_secret_name(name: Path) -> bool:
        name = Path(str(name).lower())
        is_in_folder = name.suffix != ".py" and any(map(_SECRET_FOLDER.fullmatch, name.parent.parts))
        return bool(is_listed(root / name) or _SECRET_NAME.fullmatch(name.name) or is_in_folder)

    def is_secret(path: Path) -> bool:
        name, target = path.relative_to(root), path.resolve()  # what a link leads to is sent
        shared = next(folder for folder in (root, *root.parents) if target.is_relative_to(folder))
        return has_secret_name(name) or has_secret_name(target.relative_to(shared)) or _holds_private_key(path)

    with _as_bad_input():
        paths = set(_walk(root, [_matcher(root, _NEVER_UPLOADED)]))
        secrets = {path for path in paths if path.is_file() and not is_asked_for(path) and is_secret(path)}
        size = sum(path.stat().st_size for path in paths - secrets)
    if names := sorted(path.relative_to(root).as_posix() for path in secrets):
        shown = ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
        logger.warning("not uploaded, as they may hold secrets: %s. To send one, add !NAME to .rayignore.", shown)
    if size > _MAX_BYTES:
        raise UserError(
            f"the working directory holds {size >> 20:,} MiB, which is too much to upload.\n"
            "List what to leave out in .rayignore."
        )
    return sorted(paths - secrets)


def _walk(folder: Path, ignored: Sequence[_Matcher]) -> Iterator[Path]:
    """Follows links, and each folder's ignore files, as Ray does."""
    names = [".rayignore"] + [".gitignore"] * (os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1")
    ignored = [*ignored, *(_matcher(folder, lines) for name in names if (lines := _lines(folder / name)))]
    if not (paths := list(folder.iterdir())):
        yield folder
    for path in paths:
        if any(matches(path) for matches in ignored):
            continue
        if path.is_dir():
            yield from _walk(path, ignored)
        elif path.is_file():
            yield path


def _lines(file: Path) -> list[str]:
    return file.read_text(errors="replace").splitlines() if file.is_file() else []


def _matcher(folder: Path, patterns: Iterable[str]) -> _Matcher:
    """Whether a .gitignore in `folder` with these patterns would match a path."""
    spec = GitIgnoreSpec.from_lines(patterns)
    return lambda path: spec.match_file(path.relative_to(folder))


def _copy(root: Path, paths: Iterable[Path], destination: Path) -> Path:
    destination.mkdir()
    with _as_bad_input():
        for path in paths:
            copy = destination / path.relative_to(root)
            (copy if path.is_dir() else copy.parent).mkdir(parents=True, exist_ok=True)
            if path.is_file():
                shutil.copy2(path, copy)
    return destination


@contextlib.contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # the latter for a wrong pattern
        raise UserError(f"the working directory cannot be uploaded: {error}") from error


def _holds_private_key(path: Path) -> bool:
    if path.suffix == ".py":  # the job may import it, and code that handles keys has these words too
        return False
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_BYTES_READ)))
