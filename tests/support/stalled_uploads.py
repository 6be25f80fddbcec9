"""The counting environment, in whose supervisor the reading of a checkpoint stalls while the file `hold` exists."""

import time
from pathlib import Path

import toy_envs

from volery.runs import manifest


class Counting(toy_envs.Counting):
    def __init__(self, hold):
        super().__init__()
        checksums = manifest.ManifestFile.checksums

        def stalled(*arguments):
            while Path(hold).exists():
                time.sleep(0.05)
            return checksums(*arguments)

        manifest.ManifestFile.checksums = stalled
