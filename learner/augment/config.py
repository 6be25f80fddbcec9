"""Parsing `algo.augment`, the list of augmentation operations, and the named recipes."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from volery.common.settings import as_list

AugmentEntry = dict[str, JsonValue]
"""An operation's `name`, and its arguments."""

_CONTRASTIVE_START: list[AugmentEntry] = [{"name": "resized-crop", "scale": [0.08, 1.0]}, {"name": "flip"}]
RECIPES: dict[str, list[AugmentEntry]] = {
    "none": [],
    "drq": [{"name": "shift"}],
    "spr": [{"name": "shift"}, {"name": "intensity"}],
    "byol-colour": [
        *_CONTRASTIVE_START,
        {"name": "colour-jitter", "p": 0.8},
        {"name": "greyscale"},
        {"name": "blur"},
        {"name": "solarise"},
    ],
    "byol-mono": [
        *_CONTRASTIVE_START,
        {"name": "intensity", "scale": 0.2, "p": 0.8},
        {"name": "blur"},
        {"name": "solarise"},
    ],
    "simclr": [
        *_CONTRASTIVE_START,
        {"name": "colour-jitter", "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2, "p": 0.8},
        {"name": "greyscale"},
        {"name": "blur"},
    ],
}
_BRITISH_SPELLINGS = {
    "byol-color": "byol-colour",
    "color-jitter": "colour-jitter",
    "grayscale": "greyscale",
    "normalize": "normalise",
    "solarize": "solarise",
}


def canonical_name(name: str) -> str:
    """Returns the name of an operation or recipe in lower case, with hyphens, and in British spelling."""
    name = name.strip().lower().replace("_", "-")
    return _BRITISH_SPELLINGS.get(name, name)


def _parse_entries(value: Any) -> Any:
    """Expands recipes into their operations, so that a stored config does not depend on a recipe's definition."""
    entries = []
    for item in as_list(value):
        item = item["name"] if isinstance(item, dict) and item.keys() == {"name"} else item
        if isinstance(item, str):
            entries += RECIPES.get(canonical_name(item), [{"name": item.strip()}])
        elif isinstance(item, dict) and isinstance(item.get("name"), str):
            if canonical_name(item["name"]) in RECIPES:
                raise ValueError(f"{item['name']} is a recipe, which takes no arguments; list its operations")
            entries.append({key.replace("-", "_"): argument for key, argument in item.items() if argument is not None})
        else:
            raise ValueError('must list names, or tables with a name, such as ["shift", {"name": "blur", "p": 0.5}]')
    return entries


AugmentList = Annotated[tuple[AugmentEntry, ...], Field(max_length=32), BeforeValidator(_parse_entries)]
