"""Building each role, and the learner's batch source, from an experiment. Both runtimes use these same objects."""

import logging
import os
from dataclasses import replace

import torch

from volery.actors.actor import Actor, ActorId
from volery.actors.envs import make_envs
from volery.actors.evaluator import Evaluation, Evaluator
from volery.actors.writer import ChunkSender, ShardRouter, steps_per_shard_visit
from volery.common import machine
from volery.common.agent import Weights
from volery.common.errors import RunFailed, UserError
from volery.common.replay import BatchSource, ConnectToShard
from volery.common.roles import Clock, Role, seeded_rng
from volery.common.settings import OBSERVATION_SETTINGS
from volery.common.store import StoreClient
from volery.config.experiment import Experiment
from volery.learner.agent import TorchAgent
from volery.learner.augment.pipeline import preview_png
from volery.learner.learner import Learner
from volery.learner.prefetcher import Prefetcher
from volery.learner.trainer import Trainer
from volery.replay_server.config import ShardLayout
from volery.replay_server.samplers import ReplaySampler
from volery.runs.init_from import read_initial
from volery.runs.manifest import LEARNER_FILE, POLICY_FILE
from volery.runs.policies import BestPolicyFile, PolicyInfo, action_repeat_of, encode_policy
from volery.runtime.base import RoleJob

_FETCH_BYTES = 4 << 20
_PRIORITIZED_FETCH_BATCHES = 8  # a group is drawn by the priorities from before its own updates

logger = logging.getLogger(__name__)


def build_role(job: RoleJob, store: StoreClient, connect: ConnectToShard, clock: Clock) -> Role:
    machine.keep_freed_memory()
    match job.role:
        case "actor":
            return _actor(job, store, connect, clock)
        case "learner":
            return _learner(job, store, connect)
        case _:
            return _evaluator(job, store)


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
    """The `env_index` of a role's first env. 0 is for commands such as eval, then come the evaluator's and actors'."""
    return 1 + (job.index + 1 if job.role == "actor" else 0) * job.experiment.config.actors.envs


def _actor(job: RoleJob, store: StoreClient, connect: ConnectToShard, clock: Clock) -> Actor:
    experiment, config = job.experiment, job.experiment.config
    envs = make_envs(experiment.env_factory, experiment.spec, config.actors.envs, True, _first_env(job))
    window = experiment.needs.window
    visit_steps = steps_per_shard_visit(window, config.replay.capacity // config.replay.shards, envs.count)
    return Actor(
        ActorId(config.env, job.index, job.incarnation),
        envs,
        experiment.spec.action,
        _agent(experiment),
        ShardRouter(config.replay.shards, job.index, window, visit_steps),
        ChunkSender(job.index, job.incarnation, connect),
        store,
        seeded_rng(config.seed, "actor", job.incarnation),
        clock,
        experiment.stored_window.extras,
    )


def _learner(job: RoleJob, store: StoreClient, connect: ConnectToShard) -> Learner:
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

    prefetcher = Prefetcher(
        build_batch_source(job, connect, trainer.updates), config.algo, backend.device, batches_per_fetch(job)
    )
    return Learner(job.incarnation, trainer, prefetcher, experiment.regime, store, save_checkpoint)


def _evaluator(job: RoleJob, store: StoreClient) -> Evaluator:
    experiment, config = job.experiment, job.experiment.config
    count = experiment.evaluation_envs(config.eval.episodes)
    envs, agent = make_envs(experiment.env_factory, experiment.spec, count, False, _first_env(job)), _agent(experiment)

    def new_evaluation(weights: Weights, seed: int) -> Evaluation:
        agent.load(weights.tensors)
        return Evaluation(experiment.evaluation_settings, envs, agent, config.eval.episodes, seed)

    best = BestPolicyFile(job.folder.policy("best"), _policy_info(experiment))
    return Evaluator(job.incarnation, envs, new_evaluation, best, store)


def batches_per_fetch(job: RoleJob) -> int:
    experiment, algo, window = job.experiment, job.experiment.config.algo, job.experiment.needs.window
    batch_bytes = algo.batch_size * (2 * window.stack + window.sequence) * experiment.layouts()[0].row_bytes
    batches = min(experiment.regime.max_batches_per_fetch, max(2, _FETCH_BYTES // batch_bytes))
    return min(batches, _PRIORITIZED_FETCH_BATCHES) if algo.prioritized else batches


def build_batch_source(job: RoleJob, connect: ConnectToShard, updates: int) -> BatchSource:
    """The regime chooses the source of the run's own steps, and the algorithm how demonstrations join them."""
    config, needs = job.experiment.config, job.experiment.needs
    rng = seeded_rng(config.seed, "learner", job.incarnation)
    replay = ReplaySampler(connect, config.replay.shards, config.algo.batch_size, rng)
    own_steps = job.experiment.regime.batch_source(replay, connect, updates)
    if not config.demos:
        return own_steps
    from volery.demos.file import Demos
    from volery.replay_server.demonstrations import (  # here, as they need a whole shard
        DemoSampler,
        MixedSampler,
        PairedSampler,
    )

    try:
        demos = Demos.read(job.folder.demos)
    except UserError as error:
        raise RunFailed(f"{job.folder.demos}: {str(error).splitlines()[0]}\nRestore it from a copy.") from error
    # Where the environment's reward is not learned from, a demonstrated step is worth 1.
    window = replace(needs.window, extras={}, reward=None if needs.window.reward is None else 1.0)
    demonstrations = DemoSampler(ShardLayout(demos.spec, window, demos.steps), demos.rows, config.algo.batch_size, rng)
    match needs.demonstrations:
        case "only":
            return demonstrations
        case "paired":
            return PairedSampler(own_steps, demonstrations)
        case _:
            return MixedSampler(replay, demonstrations, config.algo.demo_share, rng)
