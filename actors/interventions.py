"""Interventions: steps in which the environment took another action than the policy's, and says which in its info.

The action travels with the info's other numbers, one for each of its elements.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from volery.common.spec import Array, ArraySpec, Columns, as_array, validate_action

_ELEMENT = "executed action/{}"
IS_INTERVENTION = _ELEMENT.format(0)
"""The number that a step has only if it was an intervention. It is infinite if the action is invalid."""


@dataclass(frozen=True)
class InterventionKey:
    """Reads the executed action from `info[key]`. Where that is missing or None, the policy's action was taken."""

    key: str
    action: ArraySpec

    def read(self, info: Any) -> dict[str, float]:
        """Raises ValueError for an invalid action."""
        if not isinstance(info, Mapping) or info.get(self.key) is None:
            return {}
        action = validate_action(self.action, info[self.key], f"info[{self.key!r}]")
        return {_ELEMENT.format(index): x for index, x in enumerate(action.ravel().astype(float).tolist())}

    def read_vector(self, info: Any, envs: Array) -> Columns:
        """Gymnasium marks the envs that have `key` in `_key`. The others get NaN."""
        if not isinstance(info, Mapping) or info.get(self.key) is None:
            return {}
        columns = {_ELEMENT.format(index): np.full(len(envs), np.nan) for index in range(self.action.size)}
        for env in np.flatnonzero(envs & as_array(info.get(f"_{self.key}", True))).tolist():
            try:
                numbers = self.read({self.key: info[self.key][env]})
            except (ValueError, TypeError, IndexError):
                numbers = {IS_INTERVENTION: np.inf}
            for name, number in numbers.items():
                columns[name][env] = number
        return columns


def executed_actions(info: Columns, chosen: Array) -> tuple[Array, Array]:
    """The actions that the envs took, and where those are not the `chosen` ones."""
    actions, intervened = chosen.copy(), np.isfinite(info[IS_INTERVENTION])
    elements = [info[_ELEMENT.format(index)][intervened] for index in range(chosen[0].size)]
    actions[intervened] = np.stack(elements, axis=1).reshape(-1, *chosen.shape[1:])
    return actions, intervened
