"""Writing a run's policy as ONNX, or as safetensors with a description."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import JsonValue, ValidationError

from volery.actors.images import DEFAULT_SIZE
from volery.actors.native_envs import ale_arguments
from volery.common.errors import RunFailed, UserError
from volery.common.locations import Location, storage_at, write_atomically
from volery.common.secrets import REDACTED, redact_text, redacted
from volery.common.spec import NO_LIMIT, Array, ArraySpec, Spec
from volery.common.storage import Readable
from volery.common.tensor_file import CHECKSUM_KEY
from volery.common.user_code import import_module
from volery.config.schema import Config
from volery.config.stored import stored_config
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.networks.encoders import Moments
from volery.learner.networks.exportable import ExportablePolicy
from volery.runs.downloaded import WithParts
from volery.runs.experiments import refuse_untrusted_config
from volery.runs.export_format import (
    ACTION,
    CHECKSUM_DIGITS,
    METADATA_KEY,
    NEXT_STATE,
    STATE,
    ExportDescription,
    ExportSource,
    TensorSpec,
    with_checksum,
)
from volery.runs.folder import RunFolder
from volery.runs.history import read_rows, scores_in
from volery.runs.loaded import LoadedPolicy
from volery.runs.manifest import Manifest
from volery.runs.outputs import output_path, refuse_if_irreplaceable
from volery.runs.policies import PolicyInfo, build_agent, encode_policy, holds_policy, open_policy, write_policy
from volery.runs.trust import policy_code_references

TOLERANCE = 1e-4
"""How far an exported policy's continuous actions may differ, as a share of the action range."""
_MAX_TIE_SHARE = 0.02  # of discrete actions, which may differ because rounding breaks ties
_TEST_BATCH_SIZES = 1, 3, 16


@with_torch_defaults
def export(folder: RunFolder, which: str, out: str, trust_code: bool = False) -> tuple[ExportDescription, list[str]]:
    """Returns the export's description, and lines that say what was done. It needs neither the environment nor Ray."""
    path = output_path(out, ".onnx", ".safetensors")
    info, tensors = open_policy(folder.path, which, trust_code)
    if not trust_code:
        refuse_untrusted_config(folder, {}, policy_code_references)
    policy = ExportablePolicy(build_agent(info, tensors).policy, info.spec).eval()
    parts = {str(key) for leaf in info.spec.observation.values() for key in leaf.path}
    algo = {key: value if str(value) in parts else redacted(value, key) for key, value in info.algo.items()}
    config = stored_config(folder.config)
    redacted_info = info.model_copy(update={"algo": algo, "source": _source(folder, config, which, info.updates)})
    description = _describe(redacted_info, policy, config)
    if path.suffix.lower() == ".safetensors":
        refuse_if_irreplaceable(description_file := path.with_suffix(".json"))
        _refuse_to_overwrite(path, holds_policy)
        _refuse_to_overwrite(description_file, _holds_description)
        if secrets := [f"algo.{key}" for key in algo if algo[key] != info.algo[key]]:
            try:
                _verify(
                    encode_policy(info, tensors),
                    encode_policy(redacted_info, tensors),
                    ".safetensors",
                    info.spec,
                    policy,
                )
            except (UserError, RunFailed) as error:
                raise UserError(
                    f"an export leaves out secrets, but the policy needs {' or '.join(secrets)}.\n"
                    "Export it as .onnx, which needs no settings."
                ) from error
        write_policy(path, redacted_info, tensors)
        write_atomically(description_file, description.model_dump_json(indent=1).encode())
        return description, [f"wrote {path}", f"wrote {description_file}"]
    model = _to_onnx(policy, description)
    comparison = _verify(encode_policy(info, tensors), model, ".onnx", info.spec, policy)
    write_atomically(path, model)
    return description, [f"wrote {path}", comparison]


def _verify(original: bytes, exported: bytes, suffix: str, spec: Spec, policy: ExportablePolicy) -> str:
    """Loads both as a user would, and compares them. The original is a copy, as a live run replaces its file."""
    with tempfile.TemporaryDirectory() as scratch:
        files = {Path(scratch, "original.safetensors"): original, Path(scratch, f"exported{suffix}"): exported}
        for file, data in files.items():
            file.write_bytes(data)
        expected, actual = (LoadedPolicy(file, trust_code=True) for file in files)
        return _compare(expected, actual, spec, policy.policy.encoder.statistics())


def _refuse_to_overwrite(path: Location, is_export: Callable[[Readable], bool]) -> None:
    if (file := storage_at(path)).exists() and not is_export(file):
        raise UserError(f"the export would overwrite {path}, which is something else. Choose another --out.")


def _holds_description(file: Readable) -> bool:
    try:
        return bool(ExportDescription.model_validate_json(file.read_bytes()))
    except (OSError, ValidationError):
        return False


def _source(folder: RunFolder, config: Config, which: str, updates: int) -> ExportSource:
    score = next((x for x in reversed(scores_in(read_rows(WithParts(folder.metrics)))) if x.updates == updates), None)
    saved = [each.env_steps for each in Manifest.read(folder).checkpoints if each.updates == updates]
    steps = int(which) if which.isdecimal() else saved[-1] if saved else score.env_steps if score else None
    mean, episodes = (score.mean, score.episodes) if score else (None, None)
    own = config.eval.model_dump(mode="json", include={"env", "max_episode_steps", "epsilon"})
    own["env_kwargs"] = dict.fromkeys(config.eval.env_kwargs, REDACTED)
    return ExportSource(
        run=redact_text(folder.path.name),
        seed=config.seed,
        env_steps=steps,
        score=mean,
        episodes=episodes,
        evaluation={key: value for key, value in own.items() if value},
    )


def _describe(info: PolicyInfo, policy: ExportablePolicy, config: Config) -> ExportDescription:
    action = info.spec.action
    leaves = [
        TensorSpec(name=name, shape=leaf.raw_shape, dtype=leaf.raw_dtype or leaf.dtype)
        for name, leaf in info.spec.observation.items()
    ]

    def state(prefix: str) -> Iterator[TensorSpec]:
        for name, value in policy.state.items():
            yield TensorSpec(name=prefix + name, shape=tuple(value.shape[1:]), dtype=value.numpy().dtype.name)

    return ExportDescription(
        algorithm=info.algorithm,
        updates=info.updates,
        inputs=(*leaves, *state(STATE)),
        outputs=(TensorSpec(name=ACTION, shape=action.shape, dtype=action.dtype), *state(NEXT_STATE)),
        outside=_external_preprocessing(config),
        spec=info.spec,
        algo=info.algo,
        observation=info.observation | {"atari": config.atari.model_dump(mode="json")},
        source=info.source,
    )


def _external_preprocessing(config: Config) -> dict[str, JsonValue]:
    """What is done to observations and actions outside the policy, which its caller must repeat."""
    pixels = config.pixels
    found: dict[str, JsonValue] = {"env": config.env, "env_kwargs": dict.fromkeys(config.env_kwargs, REDACTED)}
    found |= {"wrappers": redacted(list(config.wrappers)), "action_repeat": pixels.action_repeat}
    if pixels.render:
        size = pixels.size or DEFAULT_SIZE
        found["observation"] = f"render() in rgb_array mode; MuJoCo is made with a width and height of {size}"
    if pixels.translator:
        direction = "in reverse" if pixels.reverse_translator else "forwards"
        found["translator"] = (
            f"In training, frames went {direction} through the run's translator.safetensors. This export does not "
            "hold it, and takes frames that have the translated look."
        )
    if config.env.rpartition(":")[2].startswith("ALE/"):
        found["action_repeat"] = 1
        found["observation"] = (
            "One frame from ale_py.vector_env.AtariVectorEnv, made with the arguments under ale and the run's "
            "env_kwargs. It repeats each action, takes the brighter of the last two frames, and resizes by area."
        )
        found["ale"] = ale_arguments(pixels, config.atari)
    return found


def _to_onnx(policy: ExportablePolicy, description: ExportDescription) -> bytes:
    for name in "onnx", "onnxscript", "onnxruntime":
        import_module(name, "an export to ONNX")
    example = tuple(torch.from_numpy(np.zeros((2, *tensor.shape), tensor.dtype)) for tensor in description.inputs)
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                torch.export.export(policy, example, dynamic_shapes=(tuple({0: batch} for _ in example),)),
                input_names=[tensor.name for tensor in description.inputs],
                output_names=[tensor.name for tensor in description.outputs],
                verbose=False,
            )
    except Exception as error:  # the tracer raises many types
        cause = str(error.__cause__ or error).strip()[:600]
        raise RunFailed(
            f"the policy of {description.algorithm} cannot be written as ONNX: {cause}\n"
            "Acting must take the batch size from x.shape[0], never from len(x). It may not branch on a tensor's\n"
            "values, or use a Kornia class that algo.augment names itself. A .safetensors export has no such limits."
        ) from error
    model = program.model_proto
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in model.graph.node:  # stack traces, with this machine's paths
        node.ClearField("metadata_props")
    model.metadata_props.add(key=METADATA_KEY, value=description.model_dump_json())
    last = type(model)()  # protobuf joins messages that follow one another
    last.metadata_props.add(key=CHECKSUM_KEY, value="0" * CHECKSUM_DIGITS)
    return with_checksum(model.SerializeToString() + last.SerializeToString())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the ONNX exporter, whose messages concern only its own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _compare(expected: LoadedPolicy, actual: LoadedPolicy, spec: Spec, statistics: dict[str, Moments]) -> str:
    """Compares actions on random episodes at several batch sizes. Returns a summary, or raises RunFailed.

    Inputs are drawn around the encoder's `statistics`, as far from them every input would be clipped to the same value.
    """
    rng, differences = np.random.default_rng(0), []
    for count in _TEST_BATCH_SIZES:
        expected.reset()
        actual.reset()
        for _ in range(spec.stack + 4):
            observation = _nested(
                {
                    leaf.path: _random_input(leaf, count, rng, statistics.get(name))
                    for name, leaf in spec.observation.items()
                }
            )
            first, second = (policy.act(observation).reshape(count, -1).astype(float) for policy in (expected, actual))
            differences.append(np.abs(first - second))
    span = np.subtract(spec.action.high, spec.action.low)
    span = np.where((span > 0) & (span < NO_LIMIT), span, 1)
    errors = (np.concatenate(differences) / span).max(axis=1)
    if spec.action.discrete:
        agrees, found = np.mean(errors > 0) <= _MAX_TIE_SHARE, f"{np.count_nonzero(errors)} actions differ"
    else:
        agrees, found = errors.max() <= TOLERANCE, f"actions differ by at most {errors.max():.0e} of their range"
    summary = f"onnxruntime against torch, on {len(errors)} observations: {found}"
    if not agrees:
        raise RunFailed(f"the export is wrong, and was not written. In {summary}.")
    return summary


def _random_input(leaf: ArraySpec, count: int, rng: np.random.Generator, statistics: Moments | None) -> Array:
    shape, dtype = (count, *leaf.raw_shape), np.dtype(leaf.raw_dtype or leaf.dtype)
    if leaf.discrete:
        return leaf.draw(count, rng)
    if leaf.picture:
        return rng.uniform(leaf.picture.black, leaf.picture.white, shape).astype(dtype)
    if dtype.kind != "f":
        return rng.integers(2, size=shape).astype(dtype)
    mean, deviation = (each[-leaf.size :].numpy().reshape(leaf.shape) for each in statistics) if statistics else (0, 1)
    return np.asarray(mean + deviation * rng.standard_normal(shape), dtype)


def _nested(by_path: dict[tuple[str | int, ...], Array]) -> Any:
    if () in by_path:
        return by_path[()]
    return {key: _nested({path[1:]: v for path, v in by_path.items() if path[0] == key}) for key, *_ in by_path}
