"""Writing a trained policy's episodes as demonstrations."""

import contextlib
from statistics import fmean

import numpy as np

from volery.actors.envs import make_envs
from volery.actors.outcome import Envs, Outcome
from volery.actors.rows import RowWriter, select
from volery.common.chunk import concatenate
from volery.common.errors import RunFailed, UserError
from volery.common.files import write_atomically
from volery.common.spec import Array, Columns, Spec
from volery.demos.file import Demos, schema
from volery.runs.folder import RunFolder
from volery.tools.evaluate import Player
from volery.tools.outputs import output_path


class _Recorded:
    """One environment's rows, without the reset that follows an episode's end, as the next episode has its own."""

    def __init__(self, envs: Envs, spec: Spec) -> None:
        self.count, self.close = envs.count, envs.close
        self.parts: list[Columns] = []
        self._envs, self._spec, self._writer = envs, spec, RowWriter(envs.count)

    def reset(self, seeds: list[int]) -> Outcome:
        outcome = self._envs.reset(seeds)
        self.parts.append(self._writer.rows(outcome, self._spec.action.zeros(self.count), 0))
        return outcome

    def step(self, actions: Array) -> Outcome:
        outcome = self._envs.step(actions)
        rows = self._writer.rows(outcome, actions, 0)
        self.parts.append(select(rows, rows["counted"]))
        return outcome


def record(
    folder: RunFolder, which: str, episodes: int, seed: int, out: str, trust_code: bool = False
) -> tuple[Demos, float]:
    """And their mean return. They are the episodes that `eval` plays."""
    path = output_path(out)
    if path.suffix.lower() in (".npy", ".npz"):
        raise UserError(f"{out} would not be a NumPy file, but safetensors. Give it another ending.")
    if path.exists() and path.stat().st_size:
        raise UserError(f"{out} exists, and is something else. Choose another --out.")
    player = Player(folder, which, trust_code=trust_code)
    spec = player.experiment.spec
    with contextlib.closing(envs := _Recorded(make_envs(player.experiment.source, spec, 1), spec)):
        if envs.count > 1:
            raise UserError("recording needs one environment at a time. Give the factory the argument num_envs.")
        trial = player.play(envs, episodes, seed)
    if trial.faults:
        raise RunFailed(f"nothing was recorded, as a bad step cut an episode short: {trial.faults[0]}.")
    rows = concatenate(envs.parts)
    rows["truncated"] |= np.roll(rows["first"], -1) & ~rows["first"] & ~rows["terminated"]  # where it was cut off
    demos = Demos(spec, {name: rows[name] for name in schema(spec)})
    write_atomically(output_path(out), demos.encode())  # checked again, as recording takes long
    return demos, fmean(trial.returns)
