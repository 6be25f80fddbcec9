"""Every algorithm exports to ONNX with all ordinary spaces at once. The tests deal those spaces out between them."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests" / "support"), str(ROOT / "examples")]

from onnx_checks import CASES, check_export  # noqa: E402
from users_envs import PARTS  # noqa: E402

if __name__ == "__main__":
    for algorithm in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            check_export(algorithm, PARTS, Path(folder))
        print(f"{algorithm}: the export acts as the policy does")
