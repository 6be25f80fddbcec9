"""`volery sweep`: training a grid or a search, here or as a job on a cluster."""

from pathlib import Path

from volery.actors.env_factory import caching_probes
from volery.common.errors import UserError
from volery.common.locations import storage_at
from volery.config.grid import read_grid
from volery.config.keys import FlatSettings
from volery.config.layers import given_layers, validate, with_presets
from volery.config.resolve import experiment_for
from volery.config.search import is_search, read_search
from volery.runs.folder import RunFolder, refuse_unusable_path, runs_root
from volery.tools.sweep.runs import checked_runs, naming_run, train_all
from volery.tools.sweep.search import search


def sweep(file: Path, folder: str | None, parallel: int, trust_code: bool = False) -> None:
    root = RunFolder.at(folder).path if folder else runs_root() / file.stem
    refuse_unusable_path(root)
    storage_at(root).is_file()  # so that a bucket that cannot be used is not blamed on each run
    if is_search(file):
        search(read_search(file), root, parallel, trust_code)
    else:
        train_all(checked_runs(read_grid(file), root, parallel, trust_code), root, parallel)


def submit_sweep(address: str, file: Path, folder: str | None, parallel: int, trust_code: bool = False) -> int:
    """Checks the grid here, and runs the sweep on the cluster as one detached job."""
    from volery.tools.submit import submit

    if not file.resolve().is_relative_to(Path.cwd()):
        raise UserError(f"{file} must be inside the working directory, which is what the cluster gets.")
    with caching_probes():
        for name, settings in (read_search(file).extremes() if is_search(file) else read_grid(file)).items():
            with naming_run(name):
                _check_for_cluster(settings)
    arguments = ["sweep", f"./{file.resolve().relative_to(Path.cwd())}", f"--parallel={parallel}"]
    arguments += ["--trust-code"] * trust_code
    return submit(address, [*arguments, f"--dir={folder}"] if folder else arguments, detach=True)


def _check_for_cluster(settings: FlatSettings) -> None:
    """The environment may exist only on the cluster, so it is made here only if settings fail without its spaces."""
    try:
        validate(with_presets(settings))
    except UserError as error:
        try:
            env_info = validate(with_presets(settings), skip_algo=True).env_factory.probe()
        except UserError:
            raise error from None
        experiment_for(given_layers(settings), env_info)
