"""The long form of the tests.

python benchmarks/soak.py [PYTEST OPTIONS]

These are the tests of `make test`, but they kill more, run for longer, try more seeds and restart the Compose stack.
Every process is a fresh Python, where `make test` forks most from one that has done the imports.
"""

import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    command = [sys.executable, "-m", "pytest", *sys.argv[1:]]
    env = os.environ | {"VOLERY_SOAK": "1", "OMP_NUM_THREADS": "1"}
    sys.exit(subprocess.call(command, cwd=Path(__file__).parents[1], env=env))
