"""An APPO that writes down what each update learned from, in any process."""

from functools import partial
from pathlib import Path

import numpy as np

from volery.learner.algorithms.appo import APPO, APPOConfig
from volery.learner.batch import Update


class RecordingConfig(APPOConfig):
    records: str = ""
    """The folder of the records."""


class RecordingAPPO(APPO):
    """A repeated update replaces its record, so the records are those of the updates that the final weights hold."""

    Config = RecordingConfig

    def plan(self, updates):
        yield partial(self.record, updates)
        yield from super().plan(updates)

    def record(self, updates, batch):
        columns = {name: column.numpy() for name, column in batch.columns.items()}
        np.savez(Path(self.config.records, f"{updates}.npz"), **columns)
        return Update()


def recorded_rollouts(folder):
    """By the number of updates before each."""
    return {int(file.stem): dict(np.load(file)) for file in Path(folder).glob("*.npz")}
