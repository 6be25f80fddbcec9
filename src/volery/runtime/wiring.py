"""Building each role from an experiment. Both runtimes use these same objects."""

import contextlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch
from gymnasium.vector import VectorEnv

from volery.actors.actor import Actor, ActorId
from volery.actors.env_attributes import EnvAttributes
from volery.actors.envs import as_envs, make_envs
from volery.actors.evaluator import Evaluation, Evaluator, LatestWeights, published_weights
from volery.actors.info import InfoReader
from volery.actors.step_result import BatchedEnvs
from volery.actors.writer import ChunkSender, Router, make_router
from volery.colocated.collector import Collector
from volery.colocated.envs import DeviceEnvs, TensorEnvAdapter, UploadedEnvs
from volery.colocated.experience import DenseRollouts, Experience, LocalReplay
from volery.colocated.role import ColocatedLearner
from volery.common import machine
from volery.common.address import Address
from volery.common.agent import Weights
from volery.common.futures import start_call
from volery.common.messages import CONTROL_KEY, ControlState
from volery.common.replay import BatchSource, ConnectToShard
from volery.common.roles import Clock, Role, seeded_rng
from volery.common.settings import OBSERVATION_SETTINGS
from volery.common.store import StoreClient
from volery.config.experiment import Experiment
from volery.learner.agent import CPU, TensorAgent, TorchAgent
from volery.learner.augment.pipeline import preview_png
from volery.learner.backend.hardware import resolve_device
from volery.learner.learner import Learner
from volery.learner.prefetcher import Prefetcher
from volery.learner.trainer import Trainer
from volery.runs.init_from import read_initial
from volery.runs.manifest import LEARNER_FILE, POLICY_FILE
from volery.runs.policies import FIRST_POLICY, PolicyFile, PolicyInfo, PolicyKeeper, action_repeat_of, encode_policy
from volery.runs.translators import with_translator
from volery.runtime.base import RoleJob, saves_in_background
from volery.runtime.batch_sources import (
    batches_per_fetch,
    mirror_device,
    new_mirror,
    shard_batch_source,
    with_other_sources,
)
from volery.runtime.filming import EvaluationFilmer
from volery.runtime.simulator import SIMULATOR_INDEX

logger = logging.getLogger(__name__)


def build_role(job: RoleJob, store: StoreClient, connect: ConnectToShard, clock: Clock) -> Role:
    machine.keep_freed_memory()
    match job.role:
        case "actor":
            return _actor(job, store, connect, clock)
        case "gateway":
            return _gateway(job, store, connect)
        case "learner" if job.experiment.config.actors.colocate:
            return _colocated(job, store, connect, clock)
        case "learner":
            return _distributed_learner(job, store, connect)
        case _:
            return _evaluator(job, store, _evaluation_envs(job), CPU, partial(published_weights, store))


def _agent(experiment: Experiment, device: torch.device = CPU) -> TorchAgent:
    config = experiment.config
    return TorchAgent(experiment.algorithm, config.algo, experiment.spec, device, config.learner.capture)


def _policy_info(experiment: Experiment, updates: int = 0) -> PolicyInfo:
    config = experiment.config
    return PolicyInfo(
        algorithm=config.algorithm,
        algo=config.algo.model_dump(mode="json"),
        spec=config.algo.policy_spec(experiment.spec),
        observation=config.model_dump(
            mode="json", include=set(OBSERVATION_SETTINGS), exclude={"pixels": {"translator", "reverse_translator"}}
        ),
        action_repeat=action_repeat_of(config.env, config.pixels.action_repeat),
        has_bounds_of_data=not (config.has_env or config.listen),
        updates=updates,
    )


def _first_env(job: RoleJob) -> int:
    """The `env_index` of a role's first env. 0 is for commands such as eval, then come the evaluator's and actors'."""
    return 1 + (job.index + 1 if job.role == "actor" else 0) * job.experiment.config.actors.envs


def _translated(job: RoleJob, envs: BatchedEnvs, device: torch.device = CPU) -> BatchedEnvs:
    return with_translator(envs, job.experiment.spec, job.experiment.config.pixels, job.folder.translator, device)


def _actor(job: RoleJob, store: StoreClient, connect: ConnectToShard, clock: Clock) -> Actor:
    experiment, config = job.experiment, job.experiment.config
    attributes = EnvAttributes(job.env_values)
    envs = make_envs(experiment.env_factory, experiment.spec, config.actors.envs, True, _first_env(job), attributes.add)
    envs = _translated(job, envs)
    return Actor(
        ActorId(config.env, job.index, job.incarnation),
        envs,
        experiment.spec.action,
        _agent(experiment),
        _router(job, envs.count),
        ChunkSender(job.index, job.incarnation, connect),
        store,
        seeded_rng(config.seed, "actor", job.incarnation),
        clock,
        experiment.stored_window.extras,
        attributes,
        experiment.agents,
    )


def _gateway(job: RoleJob, store: StoreClient, connect: ConnectToShard) -> Role:
    from volery.gateway.credentials import Credentials
    from volery.gateway.gateway import Gateway, RunTerms
    from volery.gateway.server import Server

    experiment, config = job.experiment, job.experiment.config
    policy = _policy_info(experiment).model_dump(mode="json", exclude={"observation"})
    terms = RunTerms(experiment.spec, config.pixels, policy, experiment.random_steps, config.replay.shards)
    agent, rng = _agent(experiment), seeded_rng(config.seed, "gateway", job.incarnation)
    server = Server(Address.parse(str(config.listen)), Credentials.read(job.folder.token, job.folder.certificate))
    return Gateway(job.incarnation, server, terms, agent, connect, store, rng)


def _router(job: RoleJob, envs: int) -> Router:
    replay = job.experiment.config.replay
    return make_router(replay.shards, job.index, job.experiment.needs.window, replay.capacity, envs)


def _trainer(job: RoleJob) -> Trainer:
    experiment, config = job.experiment, job.experiment.config
    trainer = Trainer(experiment.algorithm, config.algo, experiment.spec, config.learner, config.seed)
    if job.checkpoint:
        trainer.load(job.checkpoint / LEARNER_FILE)
    elif config.init_from:
        trainer.start_from(*read_initial(job.folder))
    if trainer.algorithm.policy.encoder.augment.is_random:
        trainer.show_first_batch = lambda *views: job.folder.augmentation.write(
            preview_png(config.algo.policy_spec(experiment.spec), *views)
        )
    backend = trainer.backend
    precision = "bf16" if backend.dtype == torch.bfloat16 else "fp32"
    logger.info("learner: on %s in %s, from update %s", backend.device, precision, f"{trainer.updates:,}")
    if backend.device.type == "cpu" and (command := os.environ.get("VOLERY_GPU_COMMAND")):
        logger.info("to use an NVIDIA GPU: %s", command)
    return trainer


def _learner(
    job: RoleJob,
    store: StoreClient,
    trainer: Trainer,
    source: BatchSource,
    send_weights: Callable[[], None] | None = None,
) -> Learner:
    experiment = job.experiment

    def encoded_policy() -> bytes:
        return encode_policy(_policy_info(experiment, trainer.updates), trainer.policy_weights())

    def save_checkpoint(name: str) -> Future[None]:
        files = {LEARNER_FILE: trainer.checkpoint(), POLICY_FILE: encoded_policy()}

        def write() -> None:
            for file, data in files.items():
                (job.folder.checkpoints / name / file).write(data)

        return start_call(write, saves_in_background(experiment, job.folder))

    if not (trainer.updates or (first := job.folder.policy(FIRST_POLICY)).exists()):
        first.write(encoded_policy())
    keeper = PolicyKeeper(
        experiment.config.checkpoint.policy_every,
        lambda position: experiment.regime.has_learned(position, job.checkpoint_steps, trainer.updates),
        lambda position: job.folder.policy(str(position)).write(encoded_policy()),
    )
    prefetcher = Prefetcher(source, experiment.config.algo, trainer.backend.device, batches_per_fetch(experiment))
    return Learner(
        job.incarnation, trainer, prefetcher, experiment.regime, store, save_checkpoint, send_weights, keeper
    )


def _distributed_learner(job: RoleJob, store: StoreClient, connect: ConnectToShard) -> Learner:
    def stored_steps() -> int:
        control = store.watch(CONTROL_KEY, ControlState)
        return control.env_steps if control else 0

    trainer = _trainer(job)
    source = shard_batch_source(job, connect, trainer, stored_steps)
    return _learner(job, store, trainer, source)


def _colocated(job: RoleJob, store: StoreClient, connect: ConnectToShard, clock: Clock) -> ColocatedLearner:
    experiment, config = job.experiment, job.experiment.config
    with contextlib.ExitStack() as opened:
        attributes = EnvAttributes(job.env_values)
        envs, evaluation_envs = _colocated_envs(job, resolve_device(config.learner.device), attributes)
        opened.callback(envs.close)
        trainer = _trainer(job)  # only now, as a simulator may seed torch's generator
        device, regime = trainer.backend.device, experiment.regime
        agent = TensorAgent(experiment.algorithm, config.algo, experiment.spec, device, config.learner.capture)
        rng = seeded_rng(config.seed, "actor", job.incarnation)
        collector = Collector(config.env, envs, experiment.spec.action, agent, rng)
        experience: Experience
        if experiment.has_replay:
            mirror = new_mirror(job, connect, mirror_device(experiment, device) or CPU)
            sender = ChunkSender(job.index, job.incarnation, connect)
            experience = LocalReplay(mirror, _router(job, envs.count), sender, envs.count, regime.slack_steps // 2)
            source = with_other_sources(job, mirror, mirror, connect, trainer.updates)
        else:
            experience = rollouts = DenseRollouts(
                experiment.spec, experiment.needs.window, regime.rollout_steps, envs.count
            )
            source = with_other_sources(job, rollouts, None, connect, trainer.updates)

        def send_weights() -> None:
            trainer.require_finite_policy()
            agent.copy_from(trainer.algorithm.policy)

        learner = _learner(job, store, trainer, source, send_weights)
        role = ColocatedLearner(
            job.incarnation, trainer, learner, collector, experience, regime, store, clock, attributes
        )
        if config.eval.every:
            shared_steps = experiment.evaluation_settings.max_steps if evaluation_envs else None
            build = partial(_evaluator, job, store, evaluation_envs or _evaluation_envs(job), device)
            role.add_evaluator(build, shared_steps)
        opened.pop_all()
    return role


def _colocated_envs(
    job: RoleJob, device: torch.device, attributes: EnvAttributes
) -> tuple[DeviceEnvs, BatchedEnvs | None]:
    """Returns the training environments and, for a tensor env, the same ones as evaluation uses them."""
    experiment, count = job.experiment, job.experiment.config.actors.envs
    factory, spec = experiment.env_factory, experiment.spec
    if not experiment.is_tensor_env:
        envs = make_envs(factory, spec, count, True, 1 + count, attributes.add)
        return UploadedEnvs(_translated(job, envs, device), device), None
    env, info = factory.make(count, index=SIMULATOR_INDEX), InfoReader(factory.info_keys, factory.reward_keys)
    assert isinstance(env, VectorEnv)
    attributes.add(env)
    for_evaluation = None
    if experiment.evaluates_in_training_envs:
        for_evaluation = _translated(job, as_envs(env, spec, InfoReader(factory.info_keys)), device)
    if TensorEnvAdapter.supports(env, spec) and not factory.pixels.translator:
        return TensorEnvAdapter(env, spec, info, device), for_evaluation
    return UploadedEnvs(_translated(job, as_envs(env, spec, info), device), device), for_evaluation


def _evaluation_envs(job: RoleJob) -> BatchedEnvs:
    experiment = job.experiment
    count = experiment.evaluation_envs(experiment.config.eval.episodes)
    return _translated(job, make_envs(experiment.eval_env_factory, experiment.spec, count, False, _first_env(job)))


def _evaluator(
    job: RoleJob, store: StoreClient, envs: BatchedEnvs, device: torch.device, latest_weights: LatestWeights
) -> Evaluator:
    experiment, agent = job.experiment, _agent(job.experiment, device)

    def new_evaluation(weights: Weights, seed: int) -> Evaluation:
        agent.load(weights.tensors)
        return Evaluation(experiment.evaluation_settings, envs, agent, experiment.config.eval.episodes, seed)

    best, first = (PolicyFile(job.folder.policy(which), _policy_info(experiment)) for which in ("best", FIRST_POLICY))
    save_images = partial(job.folder.evaluation_images.write, durable=False)
    film = EvaluationFilmer(job, agent, partial(_translated, job))
    return Evaluator(job.incarnation, envs, new_evaluation, best, store, latest_weights, save_images, first.read, film)
