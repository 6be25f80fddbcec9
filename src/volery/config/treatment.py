"""Saying how a run treats each part of the observation."""

from volery.common import masks
from volery.common.spec import Field, Spec


def treatments(spec: Spec, is_standardized: bool) -> list[str]:
    stacked = f", in stacks of {spec.stack}"
    return [
        f"{name}: {_treatment(name, leaf, is_standardized)}{stacked * bool(spec.stack > 1 or leaf.picture)}"
        for name, leaf in spec.observation.items()
    ]


def _treatment(name: str, leaf: Field, is_standardized: bool) -> str:
    shape = "x".join(map(str, leaf.shape)) or "1"
    if leaf.picture:
        return f"{shape} {leaf.kind} image"
    if name == masks.COLUMN:
        return f"the mask of {leaf.size} actions"
    if leaf.discrete:
        return f"{shape} categor{'y' if leaf.size == 1 else 'ies'}, one-hot"
    kind = f"{shape} {leaf.raw_dtype or leaf.dtype} number{'s' * (leaf.size > 1)}"
    steps = [f"stored as {leaf.dtype}"] * bool(leaf.raw_dtype) + ["flattened"] * (len(leaf.shape) > 1)
    scaled = "standardised" if is_standardized else "divided by 255" if leaf.dtype == "uint8" else "not standardised"
    return ", ".join([kind, *steps, scaled])
