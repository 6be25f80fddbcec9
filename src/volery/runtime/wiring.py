"""Building each role from an experiment. Both runtimes use these same objects."""

import logging
import os

import torch

from volery.actors.actor import Actor, Identity
from volery.actors.envs import make_envs
from volery.actors.evaluator import Evaluator
from volery.actors.outbox import Outbox
from volery.actors.router import Router, stretch_length
from volery.actors.trial import Trial
from volery.common import machine, seeds
from volery.common.agent import Weights
from volery.common.board import Board
from volery.common.replay import Connect
from volery.common.roles import Clock, Role
from volery.common.settings import OBSERVATION_SETTINGS
from volery.config.experiment import Experiment
from volery.learner.agent import TorchAgent
from volery.learner.augment.preview import preview_png
from volery.learner.feed import Feed
from volery.learner.learner import Learner
from volery.learner.trainer import Trainer
from volery.runs.initial import read_initial
from volery.runs.manifest import LEARNER_FILE, POLICY_FILE
from volery.runs.policies import BestPolicyFile, PolicyInfo, action_repeat_of, encode_policy
from volery.runtime.base import RoleJob
from volery.runtime.sources import batch_source, block_batches

logger = logging.getLogger(__name__)


def build_role(job: RoleJob, board: Board, connect: Connect, clock: Clock) -> Role:
    machine.keep_freed_memory()
    match job.role:
        case "actor":
            return _actor(job, board, connect, clock)
        case "learner":
            return _learner(job, board, connect)
        case _:
            return _evaluator(job, board)


def _agent(experiment: Experiment) -> TorchAgent:
    return TorchAgent(experiment.algorithm, experiment.config.algo, experiment.spec)


def _policy_info(experiment: Experiment, updates: int = 0) -> PolicyInfo:
    config = experiment.config
    return PolicyInfo(
        algorithm=config.algorithm,
        algo=config.algo.model_dump(mode="json"),
        spec=experiment.spec,
        observation=config.model_dump(mode="json", include=set(OBSERVATION_SETTINGS)),
        action_repeat=action_repeat_of(config.env, config.pixels.action_repeat),
        updates=updates,
    )


def _first_env(job: RoleJob) -> int:
    """Index 0 is for commands such as eval. The evaluator has 1, with room for a vector env; then come the actors'."""
    return 1 + (job.index + 1 if job.role == "actor" else 0) * job.experiment.config.actors.envs


def _actor(job: RoleJob, board: Board, connect: Connect, clock: Clock) -> Actor:
    experiment, config = job.experiment, job.experiment.config
    envs = make_envs(experiment.source, experiment.spec, config.actors.envs, True, _first_env(job))
    window = experiment.needs.window
    stretch = stretch_length(window, config.replay.capacity // config.replay.shards, envs.count)
    return Actor(
        Identity(config.env, job.index, job.incarnation),
        envs,
        experiment.spec.action,
        _agent(experiment),
        Router(config.replay.shards, job.index, window, stretch),
        Outbox(job.index, job.incarnation, connect),
        board,
        seeds.generator(config.seed, "actor", job.incarnation),
        clock,
        experiment.needs.stored.extras,
    )


def _learner(job: RoleJob, board: Board, connect: Connect) -> Learner:
    experiment, config = job.experiment, job.experiment.config
    trainer = Trainer(experiment.algorithm, config.algo, experiment.spec, config.learner, config.seed)
    if job.checkpoint:
        trainer.load(job.checkpoint / LEARNER_FILE)
    elif config.init_from:
        trainer.start_from(*read_initial(job.folder))
    if trainer.algorithm.policy.encoder.augment.is_random:
        trainer.show_first_batch = lambda *views: job.folder.augmentation.write(preview_png(experiment.spec, *views))
    backend = trainer.backend
    precision = "bf16" if backend.dtype == torch.bfloat16 else "fp32"
    logger.info("learner: on %s in %s, from update %s", backend.device, precision, f"{trainer.updates:,}")
    if backend.device.type == "cpu" and (command := os.environ.get("VOLERY_GPU_COMMAND")):
        logger.info("to use an NVIDIA GPU: %s", command)

    def save_checkpoint(name: str) -> None:
        folder = job.folder.checkpoints / name
        (folder / LEARNER_FILE).write(trainer.checkpoint())
        info = _policy_info(experiment, trainer.updates)
        (folder / POLICY_FILE).write(encode_policy(info, trainer.policy_weights()))

    feed = Feed(batch_source(job, connect, trainer.updates), config.algo, backend.device, block_batches(job))
    return Learner(job.incarnation, trainer, feed, experiment.pacing, board, save_checkpoint)


def _evaluator(job: RoleJob, board: Board) -> Evaluator:
    experiment, config = job.experiment, job.experiment.config
    count = experiment.evaluation_envs(config.eval.episodes)
    envs, agent = make_envs(experiment.source, experiment.spec, count, False, _first_env(job)), _agent(experiment)

    def new_trial(weights: Weights, seed: int) -> Trial:
        agent.load(weights.tensors)
        return Trial(experiment.evaluation_rules, envs, agent, config.eval.episodes, seed)

    best = BestPolicyFile(job.folder.policy("best"), _policy_info(experiment))
    return Evaluator(job.incarnation, envs, new_trial, best, board)
