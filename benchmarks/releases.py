"""Checks Volery on each release of Ray, and on other Pythons.

python benchmarks/releases.py                          every supported minor release, at its last patch
python benchmarks/releases.py --ray 2.53.0 2.57 --only private
python benchmarks/releases.py --python VENV/bin/python    a Python that has Volery's `dev` extra

`private` traces the network calls of a local run. `job` submits a job to a cluster, and then joins it.
The tests start each Ray in a network namespace with no route out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from volery.runtime.ray.releases import NEWEST_AUDITED, OLDEST

ROOT = Path(__file__).parents[1]
LOCAL_RUN = "tests/promises/test_private.py::test_a_ray_run_binds_and_connects_to_loopback_only"
CHECKS = {
    "private": [
        f"{LOCAL_RUN}[other]",
        "tests/promises/test_private.py::test_another_release_is_as_private_in_a_script_that_has_imported_it_already",
    ],
    "job": ["tests/runtime/test_releases.py::test_a_job_trains_on_a_cluster_of_another_release"],
}


def supported() -> list[str]:
    first, last = (int(release.partition(".")[2]) for release in (OLDEST, NEWEST_AUDITED))
    return [f"2.{minor}" for minor in range(first, last + 1)]


def install(release: str, folder: str) -> str:
    """Returns the full version. Ray's dependencies are those of this Python."""
    requirement = f"ray=={release}" + ".*" * (release.count(".") == 1)
    options = "--quiet", "--no-compile", "--no-deps", "--target", folder
    subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    return next(iter(metadata.distributions(name="ray", path=[folder]))).version


def passes(title: str, python: str, tests: list[str], **variables: str) -> bool:
    """With CI set, a test that cannot run here fails and is not skipped."""
    env = os.environ | {"VOLERY_SOAK": "1", "CI": "true", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command = [python, "-m", "pytest", "--quiet", "--tb=short", "-rN", *tests]
    done = subprocess.run(command, cwd=ROOT, env=env | variables, capture_output=True, text=True)
    print(f"{title}: " + (f"FAILED\n{done.stdout}{done.stderr}" if done.returncode else "passed"), flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ray", nargs="+", default=[], metavar="RELEASE")
    parser.add_argument("--only", choices=CHECKS)
    parser.add_argument("--python", nargs="+", default=[], metavar="PATH")
    options = parser.parse_args()
    results = []
    for python in options.python:
        version = subprocess.check_output([python, "--version"], text=True).strip()
        results.append(passes(f"{version}, private", python, [f"{LOCAL_RUN}[installed]"]))
    for release in options.ray or ([] if options.python else supported()):
        with tempfile.TemporaryDirectory() as folder:
            version = install(release, folder)
            for name in [options.only] if options.only else CHECKS:
                results.append(passes(f"Ray {version}, {name}", sys.executable, CHECKS[name], VOLERY_OTHER_RAY=folder))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
