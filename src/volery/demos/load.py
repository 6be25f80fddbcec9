"""From whatever `--demos` names to rows that are known to fit the environment."""

from pathlib import Path

import numpy as np

from volery.common import masks
from volery.common.errors import UserError
from volery.common.spec import Spec
from volery.demos import minari
from volery.demos.arrays import read_arrays
from volery.demos.file import Demos
from volery.demos.layouts import read_steps
from volery.demos.refit import refitted


def load_demos(source: str, spec: Spec, time_limit: int | None, env_id: str | None = None) -> Demos:
    """`env_id` is the Gymnasium id of the run's environment, if it has one."""
    path = Path(source).expanduser()
    try:
        if folder := minari.data_folder(source):
            raw = minari.read_minari(folder, spec, env_id)
            demos = read_steps(raw, spec, time_limit, whole_episodes=True).demos(spec)
        elif not path.exists():
            raise UserError("it does not exist. For a Minari dataset by its id, write minari:ID.")
        elif path.is_dir() or path.suffix.lower() in (".npy", ".npz"):
            demos = read_steps(read_arrays(path), spec, time_limit).demos(spec)
        else:
            demos = refitted(Demos.read(path), spec)
        if not demos.steps:
            raise UserError("it holds no step whose next observation is known.")
        _refuse_forbidden(demos)
    except UserError as error:
        raise UserError(f"--demos {source}: {error}") from error
    return demos


def _refuse_forbidden(demos: Demos) -> None:
    """Such an action has no probability, so its loss would swamp every other."""
    steps = np.flatnonzero(~demos.rows["first"])
    if demos.spec.action.discrete and masks.COLUMN in demos.rows:
        allowed = masks.allows(demos.rows[masks.COLUMN][steps - 1], demos.spec.action, demos.rows["action"][steps])
        if not allowed.all():
            raise UserError(f"the action of step {allowed.argmin():,} is forbidden by that step's own {masks.KEY}.")
