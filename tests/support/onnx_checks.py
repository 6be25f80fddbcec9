"""An ONNX export against the policy that it came from."""

import json

import numpy as np
import onnxruntime
from users_envs import PER_KEY, Everything

import volery
from volery.cli.main import main
from volery.config.keys import fields
from volery.learner.algorithms import find_algorithm

_FLAT = {"latent_size": 16, "transition": "gru", "jumps": 1}
CASES = {
    "sac": ("box", {"normalize_observations": True, "layer_norm": True}),
    "ddpg": ("scalar", {"noise": "ou"}),
    "td3": ("box", {"network": "keypoints:Keypoints", "points": 2}),
    "drqv2": ("box", {"per_key": {"eyes/right": {"augment": "crop,normalise", "encoder": "impala"}}}),
    "dqn": ("several", {}),
    "spr": ("discrete", _FLAT),
    "soft_q:SoftQ": ("binary", {}),
    "ppo": ("several", {"round_steps": 16, "memory_units": 4, "sequence_steps": 2, "epochs": 1}),
    "appo": ("box", {"round_steps": 16, "epochs": 1}),
    "reinforce": ("box", {"round_steps": 16}),
}
"""The action space and the settings for each algorithm."""


def trained(folder, algorithm, env="users_envs:Everything", algo=None, **settings):
    usual = {"warmup_steps": 30, "batch_size": 4, "updates_per_step": 0.5}
    known = fields(find_algorithm(algorithm).Config)
    algo = {key: value for key, value in usual.items() if f"algo.{key}" in known} | (algo or {})
    algo |= {} if ":" in algorithm else {"width": 16}
    settings = {"eval": {"every": 0}, "replay": {"capacity": 100}} | settings
    return volery.train(algorithm, env, run_dir=folder, steps=36, runtime="inline", algo=algo, **settings)


def check_export(algorithm, parts, folder):
    """Train on those parts of the `Everything` observation, then evaluate, export and compare actions."""
    actions, algo = CASES[algorithm]
    per_key = {key: value for key, value in PER_KEY.items() if key in parts}
    pixels = {"per_key": per_key, "action_repeat": 1, "smallest_image": 8}
    settings = {"env_kwargs": {"actions": actions, "parts": parts}, "pixels": pixels}
    run, out = folder / "my rün", folder / "out" / "pölicy 1.onnx"
    trained(run, algorithm, algo=algo, **settings)
    assert main(["eval", str(run), "--episodes", "1"]) == 0
    assert main(["export", str(run), "--out", str(out)]) == 0
    assert list(out.parent.iterdir()) == [out]
    assert str(volery.__path__[0]).encode() not in out.read_bytes()

    session, env = onnxruntime.InferenceSession(out.read_bytes()), Everything(actions, parts)
    policies, names = [volery.load_policy(path) for path in (run, out)], [each.name for each in session.get_outputs()]
    ports = json.loads(session.get_modelmeta().custom_metadata_map["volery"])["inputs"]
    for episode in range(2):
        feed = {port["name"]: np.zeros((1, *port["shape"]), port["dtype"]) for port in ports}
        obs, _ = env.reset(seed=episode)
        for policy in policies:
            policy.reset()
        for _ in range(5):
            raw = {f"obs/{key}": obs[key] for key in obs.keys() - {"arm", "eyes"}}
            raw |= {f"obs/arm/{i}": part for i, part in enumerate(obs.get("arm", ()))}
            raw |= {f"obs/eyes/{key}": image for key, image in obs.get("eyes", {}).items()}
            outputs = dict(
                zip(names, session.run(None, feed | {k: np.asarray(v)[None] for k, v in raw.items()}), strict=True)
            )
            action = outputs.pop("action")[0, ...]
            feed = {name.removeprefix("next_"): value for name, value in outputs.items()}
            span = env.action_space.high - env.action_space.low if action.dtype.kind == "f" else 1
            for policy in policies:
                assert np.all(np.abs(policy.act(obs) - action) <= 1e-5 * span)
            obs, *_ = env.step(action)
