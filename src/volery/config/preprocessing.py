"""Describing how the network receives each part of an observation."""

from volery.common.spec import MASK_COLUMN, ArraySpec, Spec


def describe_preprocessing(spec: Spec, is_standardized: bool) -> list[str]:
    """One line for each part of the observation, saying how the network receives it."""
    stacked = f", in stacks of {spec.stack}"
    return [
        f"{name}: {_preprocessing(name, leaf, is_standardized)}{stacked * bool(spec.stack > 1 or leaf.picture)}"
        for name, leaf in spec.observation.items()
    ]


def _preprocessing(name: str, leaf: ArraySpec, is_standardized: bool) -> str:
    shape = "x".join(map(str, leaf.shape)) or "1"
    if leaf.picture:
        return f"{shape} {leaf.kind} image"
    if name == MASK_COLUMN:
        return f"the mask of {leaf.size} actions"
    if leaf.discrete:
        return f"{shape} categor{'y' if leaf.size == 1 else 'ies'}, one-hot"
    summary = f"{shape} {leaf.raw_dtype or leaf.dtype} number{'s' * (leaf.size > 1)}"
    steps = [f"stored as {leaf.dtype}"] * bool(leaf.raw_dtype) + ["flattened"] * (len(leaf.shape) > 1)
    scaling = "standardised" if is_standardized else "divided by 255" if leaf.dtype == "uint8" else "not standardised"
    return ", ".join([summary, *steps, scaling])
