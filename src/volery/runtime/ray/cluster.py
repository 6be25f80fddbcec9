"""Joining a running cluster after checking its nodes, and calling one function on a worker."""

import contextlib
import logging
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from volery.common.errors import RunFailed, UserError
from volery.common.locations import Location
from volery.common.ray_job import job_address, job_working_dir
from volery.config.experiment import Experiment
from volery.runtime.ray.launcher import ray_session
from volery.runtime.ray.uploads import PACKAGE, runtime_env_with_code
from volery.runtime.resources import check_cluster_capacity, fits, needed_roles, resource_request

_INSPECTION_TIMEOUT_SECONDS = 300
_CALL_TIMEOUT_SECONDS = 120

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def joined_cluster(experiment: Experiment, folder: Location) -> Iterator[None]:
    """Raises UserError if a role could never be placed, or a node does not see `folder`, which need not exist yet."""
    config, modules = experiment.config, _local_modules(experiment)
    with ray_session(config.cluster):
        answers = _inspect_nodes(_usable_nodes(experiment), folder, modules)
        if without_folder := [answer["host"] for answer in answers if not answer["has_folder"]]:
            raise UserError(
                f"all {len(answers)} nodes that can take a role need the run folder, but {len(without_folder)} of them "
                f"cannot write to the same {folder}: {', '.join(without_folder[:10])}.\n"
                "Give --run-dir s3://BUCKET/PATH, or a folder that every node mounts at the same path, such as NFS."
            )
        has_volery = all(answer["volery"] == _fingerprint()(PACKAGE) for answer in answers)
        has_module = all(answer["has_module"] for answer in answers)
        if job_address() and not (has_volery and has_module):  # a job's uploads are fixed when it is submitted
            what = (
                f"{' or '.join(map(str, modules))} is not"
                if has_volery
                else "the version of Volery that runs this job is not"
            )
            raise UserError(f"{what} on every node.\nSubmit it with `volery submit`, which uploads it.")
        if job_address() or (answers and has_volery and has_module):
            yield
            return
    with_module = bool(modules) and not (answers and has_module)
    logger.info("sending %s to the cluster", "Volery and the working directory" if with_module else "Volery")
    with runtime_env_with_code(working_dir=with_module) as runtime_env, ray_session(config.cluster, runtime_env):
        yield


def _local_modules(experiment: Experiment) -> list[Path]:
    """The user's modules that come from the working directory, unless a job has already uploaded it."""
    names = sorted({module.partition(".")[0] for module in experiment.config.modules} & sys.modules.keys())
    paths = (path.absolute() for name in names for path in (Path(name), Path(f"{name}.py")) if path.exists())
    return [] if job_working_dir() else list(paths)


def _usable_nodes(experiment: Experiment) -> list[str]:
    from volery.runtime.ray.process import live_nodes

    nodes = live_nodes()
    if not experiment.config.autoscaling and (warning := check_cluster_capacity(experiment, nodes)):
        logger.warning("%s", warning)
    requests = [resource_request(role, experiment, nodes) for role in set(needed_roles(experiment))]
    return [node for node, has in nodes.items() if any(fits([request], has) for request in requests)]


def _fingerprint() -> Any:
    """Returns a function that Ray can send whole, to a node that may have no Volery to import it from."""

    def fingerprint(package: Path) -> str:
        import hashlib
        import os

        walk = os.walk(package, followlinks=True)
        sources = sorted(
            Path(folder, name).read_bytes() for folder, _, names in walk for name in names if name.endswith(".py")
        )
        return hashlib.sha256(b"".join(sources)).hexdigest()

    return fingerprint


def _inspect_nodes(nodes: Sequence[str], folder: Location, modules: list[Path]) -> list[dict[str, Any]]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    fingerprint = _fingerprint()

    def inspect_node(marker: str | None) -> dict[str, Any]:
        import importlib.util
        import os
        import socket

        spec = importlib.util.find_spec("volery")
        return {
            "host": socket.gethostname(),
            "has_folder": marker is None or (Path(marker).exists() and os.access(Path(marker).parent, os.W_OK)),
            "has_module": all(module.exists() for module in modules),
            "volery": fingerprint(Path(spec.origin).parent) if spec and spec.origin else None,
        }

    task = ray.remote(num_cpus=0)(inspect_node)
    with _marker_near(folder) as marker:
        places = (NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes)
        replies = [task.options(scheduling_strategy=place).remote(marker) for place in places]
        try:
            answers: list[dict[str, Any]] = ray.get(replies, timeout=_INSPECTION_TIMEOUT_SECONDS)
        except ray.exceptions.RayError as error:
            raise RunFailed(f"the cluster's nodes could not be asked what they have: {error}") from error
    return answers


@contextlib.contextmanager
def _marker_near(folder: Location) -> Iterator[str | None]:
    """A file that only the nodes that share the folder's disk can see. Each role checks a bucket when it starts."""
    if not isinstance(folder, Path):
        yield None
        return
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
    with tempfile.NamedTemporaryFile(prefix=".volery-", dir=nearest) as marker:
        yield marker.name


def call_on_worker(address: str | None, function: Callable[..., str | None], *arguments: Any) -> tuple[str, str | None]:
    """Returns the worker's host and any error: the text that `function` returns, or why it did not return."""
    environment = {} if address else {"HOME": str(Path.home())}  # a private Ray is started with another

    def run() -> tuple[str, str | None]:
        os.environ.update(environment)
        return socket.gethostname(), function(*arguments)

    with contextlib.ExitStack() as stack:
        runtime_env = (
            stack.enter_context(runtime_env_with_code(working_dir=True)) if address and not job_address() else None
        )
        stack.enter_context(ray_session(address, runtime_env))
        import ray

        try:
            reply = ray.remote(num_cpus=0.01, max_retries=0)(run).remote()  # some, so that no bare head takes it
            result: tuple[str, str | None] = ray.get(reply, timeout=_CALL_TIMEOUT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return address or socket.gethostname(), f"it gave no answer in {_CALL_TIMEOUT_SECONDS} s."
        except ray.exceptions.RayError as error:
            return address or socket.gethostname(), str(error).strip().splitlines()[-1]
        return result
