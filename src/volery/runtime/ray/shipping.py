"""Sending this Volery, and the user's working directory, to a cluster."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[2]


@contextlib.contextmanager
def shipment(*, working_dir: bool) -> Iterator[dict[str, Any]]:
    """A Ray runtime_env, which must be uploaded within this block."""
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, in which the folders that a checkout links to are real.
        copy = shutil.copytree(PACKAGE, Path(scratch, "volery"), ignore=shutil.ignore_patterns("__pycache__"))
        # Excludes apply to both uploads, and Volery has a package named runs, so only the folders in it are named.
        own = {"working_dir": str(Path.cwd()), "excludes": ["/runs/*/"]} if working_dir else {}
        yield {"py_modules": [str(copy)], **own}
