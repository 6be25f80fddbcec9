"""Environments whose frames go through a translator before anything else sees them."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from volery.actors.config import PixelsConfig
from volery.actors.step_result import BatchedEnvs, StepResult
from volery.common.spec import Array, Spec, keys_to_columns

TranslateFrames = Callable[[Array, bool], Array]
"""Translates stored frames, [envs, planes, height, width], given whether they are in colour."""


def translated_columns(pixels: PixelsConfig, spec: Spec) -> list[str]:
    """Every colour or grey image, unless `per_key` says otherwise. Depth is never translated."""
    per_key = keys_to_columns(pixels.per_key, spec.observation, "pixels.per_key")
    pictures = [name for name, leaf in spec.images.items() if leaf.dtype == "uint8"]
    return [name for name in pictures if name not in per_key or per_key[name].translate is not False]


class TranslatedEnvs:
    """Translates each image of all environments in one call, final observations included."""

    def __init__(self, envs: BatchedEnvs, spec: Spec, columns: Collection[str], translate: TranslateFrames) -> None:
        self.count, self._envs, self._translate = envs.count, envs, translate
        self._is_colour = {name: spec.observation[name].colour for name in columns}

    def reset(self, seeds: list[int]) -> StepResult:
        return self._translated(self._envs.reset(seeds))

    def step(self, actions: Array) -> StepResult:
        return self._translated(self._envs.step(actions))

    def close(self) -> None:
        self._envs.close()

    def _translated(self, result: StepResult) -> StepResult:
        obs, final_obs = dict(result.obs), dict(result.final_obs)
        for name, is_colour in self._is_colour.items():
            differs = (obs[name] != final_obs[name]).reshape(self.count, -1).any(axis=1)
            translated = self._translate(np.concatenate([obs[name], final_obs[name][differs]]), is_colour)
            obs[name], final_obs[name] = translated[: self.count], translated[: self.count].copy()
            final_obs[name][differs] = translated[self.count :]
        return replace(result, obs=obs, final_obs=final_obs)
