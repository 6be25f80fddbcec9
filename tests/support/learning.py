"""Trainers and fixed batches for tests of the learner."""

import numpy as np
import torch
from gymnasium import spaces

from volery.actors.config import PixelsConfig
from volery.actors.spaces import spec_from_spaces
from volery.common.spec import ArraySpec, Spec
from volery.learner.algorithms import ALGORITHMS, find_algorithm
from volery.learner.batch import Batch
from volery.learner.on_policy import OnPolicyConfig
from volery.learner.trainer import LearnerConfig, Trainer

SPEC = Spec(
    observation={"obs": ArraySpec(shape=(5,), dtype="float32")},
    action=ArraySpec(shape=(2,), dtype="float32", low=(300.0, -0.1), high=(500.0, 0.1)),
    action_space="Box",
)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
CHOICE = spaces.Discrete(3, start=-1)
LEVERS = spaces.Box(np.float32(SPEC.action.low), np.float32(SPEC.action.high))


def image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def spec_of(observation, action=CHOICE, **pixels):
    return spec_from_spaces(observation, action, PixelsConfig(**{"smallest_image": 8} | pixels))


_CAMERA_AND_VECTOR = spaces.Dict(camera=image_space(12, 12, 3), joints=spaces.Box(-9, 9, (2,)), gear=spaces.Discrete(2))
_EASEL = spaces.Dict(canvas=image_space(8, 8, 3), target=image_space(8, 8, 3), step=spaces.Discrete(4))
_ROUND = {"round_steps": 32, "batch_size": 16, "epochs": 2}
CASES = {name: (name, SPEC, {}) for name in ALGORITHMS} | {
    "ppo": ("ppo", SPEC, _ROUND),
    "ppo-memory": ("ppo", spec_of(spaces.Box(-9, 9, (5,))), _ROUND | {"memory_units": 4, "sequence_steps": 4}),
    "appo": ("appo", SPEC, _ROUND),
    "appo-memory": ("appo", spec_of(spaces.Box(-9, 9, (5,))), _ROUND | {"memory_units": 4, "sequence_steps": 4}),
    "reinforce": ("reinforce", SPEC, {"round_steps": 32, "baseline_steps": 2}),
    "dqn": ("dqn", spec_of(spaces.Box(-9, 9, (5,))), {"target_interval": 3}),
    "drqv2": ("drqv2", spec_of(image_space(16, 16, 3), LEVERS, stack=2), {"noise_steps": 2100}),
    "spr": ("spr", spec_of(image_space(12, 12), stack=2), {"jumps": 2}),
    "paint": (
        "paint",
        spec_of(_EASEL, spaces.Box(0, 1, (2, 13)), stack=1),
        {"channels": 4, "blocks": 1, "renderer_width": 8},
    ),
    "sac-pixels": ("sac", spec_of(_CAMERA_AND_VECTOR, LEVERS, stack=2), {}),
    "sac-privileged": ("sac", spec_of(_CAMERA_AND_VECTOR, LEVERS), {"privileged": "camera,gear"}),
    "sac-ensemble": ("sac", SPEC, {"critics": 4, "layer_norm": True}),
    "td3-atoms": ("td3", SPEC, {"critic_atoms": 11}),
    "ppo-privileged": (
        "ppo",
        spec_of(_CAMERA_AND_VECTOR, LEVERS),
        _ROUND | {"privileged": "camera", "target_kl": 0.01},
    ),
    "rainbow": ("dqn", spec_of(image_space(12, 12)), {"noisy": True, "categorical": True, "target_interval": 3}),
}
"""Every registered algorithm on an observation that suits it, and some again on another."""
WITH_TD_ERRORS = [
    name for name in CASES if not name.startswith(("ppo", "appo", "reinforce", "bc", "gail", "airl", "paint"))
]
"""Those that learn from a batch's rewards and weights."""

AS_PUBLISHED = {"normalize_observations": False, "normalize_rewards": False}
EVERYTHING_ON = {
    "layer_norm": True,
    "normalize_observations": True,
    "learning_rate_schedule": "linear",
    "activation": "swish",
    "depth": 3,
}


def make_trainer(case, precision="fp32", device="cpu", seed=0, capture=True, spec=None, **settings):
    name, usual_spec, usual = CASES.get(case, (None, SPEC, {}))
    algorithm = find_algorithm(name) if name else case
    absent = {"width", *EVERYTHING_ON} - algorithm.Config.model_fields.keys()  # the painter has no MLP
    config = algorithm.Config(**{key: x for key, x in ({"width": 64} | usual | settings).items() if key not in absent})
    learner = LearnerConfig(device=device, precision=precision, capture=capture)
    trainer = Trainer(algorithm, config, spec or usual_spec, learner, seed)
    trainer.spec, trainer.config = spec or usual_spec, config
    return trainer


def fixed_batch(number, size=32, device="cpu", spec=SPEC, sequence=0):
    """The columns that replay gives, filled with noise."""
    rng = np.random.default_rng(number)

    def drawn(field, *axes):
        if field.low:
            return field.draw(size * int(np.prod(axes)), rng).reshape(size, *axes, *field.shape)
        shape = (size, *axes, *field.shape)
        return (
            rng.integers(256, size=shape, dtype=np.uint8) if field.picture else rng.standard_normal(shape, np.float32)
        )

    stack = (spec.stack,) if spec.stack > 1 else ()
    columns = {
        f"{which}{name}": drawn(leaf, *stack) for name, leaf in spec.observation.items() for which in ("", "next_")
    }
    columns |= {
        "action": drawn(spec.action),
        "reward": rng.standard_normal(size, np.float32),
        "discount": np.float32(0.9) * (rng.random(size) > 0.2),
        "weight": 0.5 + rng.random(size, np.float32) / 2,
    }
    if sequence:
        mask = np.arange(sequence) < rng.integers(1, sequence + 3, (size, 1))
        columns |= {f"sequence_{name}": drawn(leaf, spec.stack + sequence) for name, leaf in spec.observation.items()}
        columns |= {
            "sequence_action": drawn(spec.action, sequence),
            "sequence_reward": rng.standard_normal((size, sequence), np.float32) * mask,
            "sequence_terminated": np.zeros((size, sequence), bool),
            "sequence_mask": mask,
        }
        columns["sequence_action"][:, 0] = columns["action"]
    return Batch({name: torch.from_numpy(column).to(device) for name, column in columns.items()})


def batch_for(trainer, number, device=None, size=None):
    algorithm, spec = trainer.algorithm, trainer.spec
    needs, device = algorithm.needs(trainer.config, spec), device or trainer.backend.device
    is_on_policy = isinstance(trainer.config, OnPolicyConfig)
    size = size or (trainer.config.round_steps if is_on_policy else 8 if spec.images else 32)
    columns = fixed_batch(number, size, device, spec, needs.window.sequence).columns
    if needs.demonstrations == "paired":
        columns |= {f"demo_{name}": x for name, x in fixed_batch(number + 1000, size, device, spec).columns.items()}
    if is_on_policy:
        rng = np.random.default_rng(number)
        extras = {
            name: rng.uniform(0, 1.5, (size, *x.shape)).astype(x.dtype) for name, x in needs.window.extras.items()
        }
        extras |= {"log_prob": extras["log_prob"] - 2, "continues": rng.random(size) > 0.3}
        columns |= {name: torch.from_numpy(x).to(device) for name, x in extras.items()}
    return Batch(columns)


def train(trainer, numbers, total=100):
    for number in numbers:
        if not trainer.is_prepared:
            trainer.prepare()
        trainer.update(batch_for(trainer, number), number / total)
    return state_of(trainer)


def state_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.algorithm.state_dict().items()}


class on_the_cpu_s_generator(torch.overrides.TorchFunctionMode):
    """Draws a device's random numbers on the CPU, so that a seed means the same numbers on both."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.rand_like, torch.randn_like):
            return function(torch.empty(args[0].shape, dtype=args[0].dtype)).to(args[0].device)
        if function in (torch.rand, torch.randn, torch.randint):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "cpu")
        return function(*args, **kwargs)
