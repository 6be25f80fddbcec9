"""Sending this Volery, and the user's working directory, to a cluster."""

import contextlib
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from volery.runtime.ray.launcher import import_ray
from volery.runtime.ray.secret_files import secret_files

PACKAGE = Path(__file__).parents[2]
# Excludes apply to both uploads, and Volery has a package named runs, so only the folders in it are named.
_RUNS = "/runs/*/"

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def shipment(*, working_dir: bool) -> Iterator[dict[str, Any]]:
    """A Ray runtime_env, which must be uploaded within this block."""
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, in which the folders that a checkout links to are real.
        copy = shutil.copytree(PACKAGE, Path(scratch, "volery"), ignore=shutil.ignore_patterns("__pycache__"))
        own = {"working_dir": str(Path.cwd()), "excludes": _left_out(Path.cwd())} if working_dir else {}
        yield {"py_modules": [str(copy)], **own}


def _left_out(folder: Path) -> list[str]:
    """As patterns of a .gitignore."""
    import_ray()
    names = sorted(path.relative_to(folder).as_posix() for path in secret_files(folder, [_RUNS]))
    if names:
        shown = ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
        logger.warning("not uploaded, as they may hold secrets: %s. To send one, add !NAME to .rayignore.", shown)
    return [_RUNS, *("/" + re.sub(r"[\\*?\[\]\s]", "?", name) for name in names)]
