"""Translating an entry of RL Baselines3 Zoo into settings. Its strings of Python are parsed, and never evaluated."""

import ast
import contextlib
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter, ValidationError

from volery.actors.config import EnvKwargs
from volery.common.errors import UserError, did_you_mean
from volery.common.files import printable
from volery.config.keys import FlatSettings

_MAX_BYTES, _MAX_VALUES, _MAX_CODE = 1 << 20, 200_000, 2_000
_MAX_ROLLOUT = 1 << 24
_OFF_POLICY = {"buffer_size": 1_000_000, "learning_starts": 100, "train_freq": 1, "gradient_steps": 1, "n_steps": 1}
_TD3 = _OFF_POLICY | {"learning_rate": 1e-3, "batch_size": 256, "tau": 0.005, "net_arch": [400, 300]}
_SB3_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {"learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64, "n_epochs": 10, "gae_lambda": 0.95}
    | {"clip_range": 0.2, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5, "log_std_init": 0.0}
    | {"net_arch": [64, 64], "activation_fn": "nn.Tanh"},
    "sac": _OFF_POLICY
    | {"learning_rate": 3e-4, "batch_size": 256, "tau": 0.005, "ent_coef": "auto", "net_arch": [256, 256]},
    "td3": _TD3,
    "ddpg": _TD3,
    "dqn": _OFF_POLICY
    | {"learning_rate": 1e-4, "batch_size": 32, "train_freq": 4, "target_update_interval": 10_000}
    | {"exploration_fraction": 0.1, "exploration_final_eps": 0.05, "max_grad_norm": 10, "net_arch": [64, 64]},
}
"""An entry holds only what differs from Stable-Baselines3's defaults, which are not Volery's."""
_SHARED_DEFAULTS = {"gamma": 0.99, "n_envs": 1, "n_timesteps": 100_000, "normalize": False}
_ALWAYS: dict[str, FlatSettings] = {"dqn": {"algo.double": False, "algo.dueling": False}}
_REPLAY = {"buffer_size": "replay.capacity", "learning_starts": "algo.warmup_steps", "n_steps": "algo.n_step"}
_RENAMED = {
    "ppo": {"n_epochs": "algo.epochs", "gae_lambda": "algo.gae_lambda", "ent_coef": "algo.entropy_weight"}
    | {"vf_coef": "algo.value_weight", "max_grad_norm": "algo.max_gradient_norm"}
    | {"normalize_advantage": "algo.normalize_advantages"},
    "sac": _REPLAY | {"tau": "algo.tau"},
    "td3": _REPLAY
    | {"tau": "algo.tau", "policy_delay": "algo.policy_delay", "target_policy_noise": "algo.target_noise_std"}
    | {"target_noise_clip": "algo.target_noise_clip"},
    "ddpg": _REPLAY | {"tau": "algo.tau"},
    "dqn": _REPLAY
    | {"exploration_initial_eps": "algo.epsilon_start", "exploration_final_eps": "algo.epsilon_end"}
    | {"max_grad_norm": "algo.max_gradient_norm"},
}
_SHARED_RENAMED = {"gamma": "algo.discount", "batch_size": "algo.batch_size", "frame_stack": "pixels.stack"}
_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "ELU": "elu", "SiLU": "swish"}
_NOISES = {"normal": "gaussian", "ornstein-uhlenbeck": "ou"}
_PLAIN_POLICIES = "MlpPolicy", "MultiInputPolicy", "CnnPolicy"
_ATARI_WRAPPER = ["stable_baselines3.common.atari_wrappers.AtariWrapper"]


class ZooEntry(NamedTuple):
    settings: FlatSettings
    notes: list[str]
    """What could not be carried over, or only roughly."""


def read_zoo_entry(file: Path, algorithm: str, env: str) -> ZooEntry:
    if algorithm not in _SB3_DEFAULTS:
        raise UserError(f"--from-zoo translates {', '.join(_SB3_DEFAULTS)}, and not {algorithm}.")
    entries = _read(file)
    same_task = [name for name in entries if _unversioned(name) == _unversioned(env)]
    names = [env, *reversed(same_task), *["atari"] * ("ALE/" in env), "default"]
    if (name := next((name for name in names if isinstance(entries.get(name), dict)), None)) is None:
        raise UserError(f"{file} has no entry for {env}.{did_you_mean(env, entries)}")
    translation = _Translation(algorithm, entries[name], f"{name} in {file}")
    notes = [f"the entry {name} is used for {env}"] * (name != env) + translation.notes
    return ZooEntry(translation.settings, [printable(" ".join(note.split())) for note in notes])


class _Translation:
    """Takes each key out of the entry as it is carried over. What remains is listed."""

    def __init__(self, algorithm: str, entry: dict[Any, Any], origin: str) -> None:
        self.settings, self.notes, self._origin = dict(_ALWAYS.get(algorithm, {})), list[str](), origin
        self._rest = _SHARED_DEFAULTS | _SB3_DEFAULTS[algorithm] | entry
        if isinstance(policy := _parsed(self._rest.get("policy_kwargs")), dict):
            self._rest |= policy
            del self._rest["policy_kwargs"]
        for name, key in (_SHARED_RENAMED | _RENAMED[algorithm]).items():
            if name in self._rest:
                self.settings[key] = self._rest.pop(name)
        self.settings["steps"], envs = int(self._number("n_timesteps")), int(self._number("n_envs"))
        self.settings |= {"actors.count": (count := 1 if envs % 2 else 2), "actors.envs": envs // count}
        self._learning_rate(algorithm in ("ppo", "dqn"))
        self._networks()
        self._normalization("algo.normalize_returns" if algorithm == "ppo" else "algo.normalize_rewards")
        own: dict[str, Callable[[int], None]] = {"ppo": self._ppo, "sac": self._sac, "dqn": self._dqn}
        own.get(algorithm, self._td3)(envs)
        if isinstance(kwargs := _parsed(self._rest.get("env_kwargs")), dict):
            with contextlib.suppress(ValidationError):
                self.settings["env_kwargs"], self._rest["env_kwargs"] = (
                    TypeAdapter(EnvKwargs).validate_python(kwargs),
                    None,
                )
        self.notes += [
            f"not carried over: {name}: {value!r:.200}"
            for name, value in self._rest.items()
            if not (value is None or value is False or value in (*_PLAIN_POLICIES, _ATARI_WRAPPER))
            or name == "ortho_init"
        ]

    def _number(self, name: str, value: Any = None) -> float:
        value = self._rest.pop(name) if value is None else value
        try:
            if math.isfinite(number := float(value)):  # to YAML, 1e5 is text
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise UserError(printable(f"{name} of {self._origin} is {value!r:.100}, but must be a number."))

    def _scheduled(self, name: str) -> tuple[float, bool]:
        """The initial value, and whether it falls linearly to zero."""
        text = str(self._rest.pop(name))
        return self._number(name, text.removeprefix("lin_")), text.startswith("lin_")

    def _learning_rate(self, has_one: bool) -> None:
        rate, falls = self._scheduled("learning_rate")
        keys = ["algo.learning_rate"] if has_one else ["algo.policy_learning_rate", "algo.critic_learning_rate"]
        self.settings |= dict.fromkeys(keys, rate) | {"algo.learning_rate_schedule": "linear" if falls else "constant"}

    def _networks(self) -> None:
        given = self._rest["net_arch"]
        tables = [part for part in (given if isinstance(given, list) else [given]) if isinstance(part, dict)]
        shapes = [shape for table in tables for shape in table.values()] or [given]
        if all(isinstance(shape, list) and shape and all(isinstance(x, int) for x in shape) for shape in shapes):
            widths = [width for shape in shapes for width in shape]
            width, depth = round(sum(widths) / len(widths)), max(map(len, shapes))
            self.settings |= {"algo.width": width, "algo.depth": depth}
            if any(shape != [width] * depth for shape in shapes) or (tables and given not in (tables, tables[0])):
                self.notes.append(f"net_arch {given} becomes {depth} layers of {width}, as all are equally wide")
            del self._rest["net_arch"]
        if activation := _ACTIVATIONS.get(str(self._rest.get("activation_fn")).rpartition(".")[2]):
            self.settings["algo.activation"] = activation
            del self._rest["activation_fn"]

    def _normalization(self, reward_key: str) -> None:
        if isinstance(given := _parsed(self._rest["normalize"]), bool | dict):
            parts = given if isinstance(given, dict) else dict.fromkeys(["norm_obs", "norm_reward"], given)
            self.settings["algo.normalize_observations"] = parts.pop("norm_obs", True)
            self.settings[reward_key] = parts.pop("norm_reward", True)
            self._rest |= {"normalize": parts or None}

    def _ppo(self, envs: int) -> None:
        rollout = self.settings["algo.round_steps"] = int(self._number("n_steps")) * envs
        batch = max(1, int(self._number("batch_size", self.settings["algo.batch_size"])))
        if 0 < rollout <= _MAX_ROLLOUT and rollout % batch:  # SB3 makes its last minibatch shorter
            size = rollout // next(count for count in range(-(-rollout // batch), rollout + 1) if rollout % count == 0)
            self.settings["algo.batch_size"] = size
            self.notes.append(f"batch_size {batch} becomes {size}, as it must divide the rollout's {rollout} steps")
        self.settings["algo.initial_std"] = math.exp(min(self._number("log_std_init"), 10))
        self.settings["algo.ratio_clip"], falls = self._scheduled("clip_range")
        self.notes += ["not carried over: the schedule of clip_range, which stays at its initial value"] * falls

    def _update_ratio(self, envs: int) -> tuple[float, float]:
        """Sets and returns the updates per step. Also returns how many SB3 makes in a row."""
        match self._rest.pop("train_freq"):
            case [_, "episode"]:
                interval = math.nan
            case [every, "step"] | every:
                interval = self._number("train_freq", every) * envs
        in_a_row = self._number("gradient_steps")
        ratio = in_a_row / interval if in_a_row > 0 and interval > 0 else 1.0
        if in_a_row > 0 and not interval > 0:
            self.notes.append("not carried over: gradient_steps for each episode; there is one update for each step")
        self.settings["algo.updates_per_step"] = ratio
        return ratio, in_a_row if in_a_row > 0 else interval if interval > 0 else 1

    def _sac(self, envs: int) -> None:
        self._update_ratio(envs)
        is_learned = (given := str(self._rest.pop("ent_coef"))).startswith("auto")
        temperature = self._number("ent_coef", (given.removeprefix("auto").lstrip("_") if is_learned else given) or 1)
        self.settings |= {"algo.learn_temperature": is_learned, "algo.temperature": temperature}
        if (entropy := self._rest.pop("target_entropy", "auto")) != "auto":
            self.settings["algo.target_entropy"] = self._number("target_entropy", entropy)

    def _td3(self, envs: int) -> None:
        self._update_ratio(envs)
        if (noise := _NOISES.get(str(self._rest.get("noise_type")))) and "noise_std" in self._rest:
            del self._rest["noise_type"]
            step = 0.1 if noise == "ou" else 1  # the square root of SB3's time step, which also scales theta
            self.settings |= {"algo.noise": noise, "algo.noise_std": step * self._number("noise_std")}
            self.settings |= {"algo.ou_theta": 0.15 * step**2} if noise == "ou" else {}
        else:
            self.notes.append("the entry has no exploration noise, so Volery's default is used")

    def _dqn(self, envs: int) -> None:
        ratio, in_a_row = self._update_ratio(envs)
        interval = max(ratio * self._number("target_update_interval"), in_a_row)  # no copy is made between those
        self.settings["algo.target_interval"] = max(1, round(interval))
        self.settings["algo.epsilon_steps"] = max(
            1, round(self._number("exploration_fraction") * self.settings["steps"])
        )


def _parsed(value: Any) -> Any:
    """Reads literals, `dict(...)` and dotted names, the last as text. Anything else stays the string that it is."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
                return {each.arg: read(each.value) for each in keywords}
            case ast.Dict(keys, values):
                return {ast.literal_eval(key or ""): read(value) for key, value in zip(keys, values, strict=True)}
            case ast.List(items) | ast.Tuple(items):
                return list(map(read, items))
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                return ast.literal_eval(node)
        return ast.unparse(node)

    try:
        is_code = isinstance(value, str) and len(value) <= _MAX_CODE
        return read(ast.parse(value.strip(), mode="eval").body) if is_code else value
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return value


def _unversioned(name: str) -> str:
    return re.sub(r"-v\d+$", "", name.rpartition(":")[2])


def _read(file: Path) -> dict[str, Any]:
    @functools.cache
    def size(node: yaml.Node) -> int:
        """With aliases expanded."""
        if isinstance(node, yaml.ScalarNode):
            return 1
        parts = node.value if isinstance(node, yaml.SequenceNode) else [x for pair in node.value for x in pair]
        return 1 + sum(map(size, parts))

    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES or ((root := yaml.compose(data, yaml.SafeLoader)) and size(root) > _MAX_VALUES):
            raise UserError(f"{file} is too large: the limits are 1 MB and {_MAX_VALUES:,} values.")
        entries = yaml.safe_load(data)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    except RecursionError as error:
        raise UserError(f"{file} is nested too deeply.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(printable(f"{file} is not a YAML file of the zoo: {' '.join(str(error).split())}")) from error
    if not isinstance(entries, dict):
        raise UserError(f"{file} must have an entry for each environment, as the zoo's files do.")
    return {str(name): entry for name, entry in entries.items()}
