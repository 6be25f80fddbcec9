"""Waiting for the first client of a run that has no environment, as that client brings the spaces."""

import contextlib
import logging
from collections.abc import Callable
from concurrent import futures

from volery.actors.space_descriptions import spaces_to_json
from volery.common.address import Address
from volery.common.errors import UserError
from volery.common.replay import SampleWindow
from volery.config.checks import check_machine
from volery.config.experiment import Experiment
from volery.config.probing import probe_here
from volery.config.schema import Config
from volery.config.sources import check_sources
from volery.demos.load import load_demos, require_source
from volery.gateway import protocol
from volery.gateway.credentials import Credentials
from volery.gateway.gateway import read_hello
from volery.gateway.listening import require_free
from volery.gateway.server import Server
from volery.learner.algorithms.base import Requirements
from volery.learner.backend.hardware import resolve_device
from volery.runs.folder import RunFolder
from volery.runs.opening import already_holds, as_bad_input, refuse_unavailable
from volery.runs.policies import open_policy
from volery.supervisor.callback import find_callback
from volery.telemetry.files import logging_to
from volery.telemetry.terminal import ConsoleHandler
from volery.telemetry.tracking.processes import require_trackers

_POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


def wait_for_first_client(
    config: Config, folder: RunFolder | None, build: Callable[[str], Experiment]
) -> tuple[Experiment, RunFolder]:
    """`build` takes the spaces as JSON. A client with which the run cannot work is refused, and the wait goes on.

    The client that is accepted is then disconnected, and connects again once the gateway has started.
    """
    address = Address.parse(str(config.listen))
    _check_without_spaces(config)
    if folder and folder.holds_run:
        raise already_holds(folder)
    refuse_unavailable(folder)
    require_free(address)
    with as_bad_input(folder):
        folder = folder or RunFolder.fresh(config.algorithm, config.env_label)
        folder.refuse_to_overwrite()
        credentials = Credentials.ensure(folder.token, folder.certificate, address)
    with logging_to(ConsoleHandler()), contextlib.closing(Server(address, credentials)) as server:
        logger.info("waiting at %s for the first client, which brings the spaces", address)
        logger.info("its token is in %s/%s", folder, folder.token.name)
        last_refusal = None
        while True:
            for connection, data in server.receive():
                try:
                    if data is not None:
                        return _experiment_for(data, build), folder
                except (protocol.Refused, UserError) as refusal:
                    server.refuse(connection, str(refusal))
            if server.last_refusal != last_refusal:
                logger.warning("a client was refused: %s", last_refusal := server.last_refusal)
            futures.wait([server.wakeup], _POLL_SECONDS)


def _check_without_spaces(config: Config) -> None:
    """So that a mistake in the settings ends the command, and is not blamed on a client."""
    check_sources(config, Requirements(SampleWindow()))
    require_trackers(config.track)
    if not config.cluster:
        resolve_device(config.learner.device)
    if config.demos:
        require_source(config.demos)
    if config.init_from:
        open_policy(config.init_from, "latest", trust_code=True)  # which imports nothing
    if config.callback:
        find_callback(config.callback)
    if config.eval.env:
        probe_here(config.for_evaluation)


def _experiment_for(hello: bytes, build: Callable[[str], Experiment]) -> Experiment:
    check_machine(experiment := build(spaces_to_json(*read_hello(protocol.parse(hello))[1])))
    if demos := experiment.config.demos:
        load_demos(demos, experiment.spec, None)
    return experiment
