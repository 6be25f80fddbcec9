"""Single environments, stepped in a loop."""

import contextlib
from typing import Any

from volery.actors.info import InfoReader
from volery.actors.masks import check_masks, with_final_mask
from volery.actors.outcome import BadNumber, Outcome, blank, checked_flags, checked_info, checked_obs, checked_reward
from volery.actors.rounding import RoundingCheck
from volery.actors.source import Env
from volery.common.errors import UserError
from volery.common.spec import Array, Spec

_OLD_API = (
    "the environment has the old Gym API.\n"
    "It needs reset(self, *, seed=None, options=None), which returns (observation, info), and a step() that returns\n"
    "(observation, reward, terminated, truncated, info)."
)


class EnvList:
    """An environment that gives a bad number is reset, and the others go on undisturbed."""

    def __init__(self, envs: list[Env], spec: Spec, info: InfoReader | None = None) -> None:
        self._info, self._rounding = info or InfoReader(), RoundingCheck(spec)
        self.count = len(envs)
        self._envs = envs
        self._spec = spec
        self._unreset: set[int] = set()  # those whose last reset gave a bad observation

    def reset(self, seeds: list[int]) -> Outcome:
        outcome = blank(self._spec, self.count)
        for index, seed in enumerate(seeds):
            self._reset(index, outcome, seed)
        return check_masks(self._spec, outcome)

    def step(self, actions: Array) -> Outcome:
        outcome = blank(self._spec, self.count)
        for index, env in enumerate(self._envs):
            if index in self._unreset:
                continue
            # A copy, so that an environment which changes its action in place does not change what is stored.
            result: tuple[Any, ...] = env.step(actions[index].copy())
            if len(result) == 4:
                raise UserError(_OLD_API)
            observation, reward, terminated, truncated, info = result
            if terminated or truncated:
                observation = with_final_mask(self._spec, observation)
            try:
                if terminated or truncated:
                    checked_flags("terminated", terminated)
                    checked_flags("truncated", truncated)
                outcome.reward[index] = checked_reward(reward)
                for name, value in checked_obs(self._spec, observation).items():
                    outcome.reached[name][index] = value
                outcome.info += checked_info(self._info.of_one(info, index)) if info else ()
            except BadNumber as problem:
                outcome.problems[index] = str(problem)
            else:
                self._rounding.add(observation)
                outcome.stepped[index] = True
                outcome.terminated[index], outcome.truncated[index] = bool(terminated), bool(truncated)
        over = (outcome.terminated | outcome.truncated | ~outcome.stepped).nonzero()[0]
        if len(over):
            outcome.obs = {name: value.copy() for name, value in outcome.reached.items()}
            for index in over.tolist():
                self._reset(index, outcome)
        return check_masks(self._spec, outcome)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # one that raises must not leave the others open
            for env in reversed(self._envs):
                stack.callback(env.close)

    def _reset(self, index: int, outcome: Outcome, seed: int | None = None) -> None:
        try:
            result = self._envs[index].reset(seed=seed)
        except TypeError as error:
            if str(error).endswith(("keyword argument 'seed'", "keyword argument 'options'")):
                raise UserError(_OLD_API) from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(_OLD_API)
        try:
            for name, value in checked_obs(self._spec, result[0]).items():
                outcome.obs[name][index] = value
        except BadNumber as problem:
            outcome.problems[index] = f"{problem} after a reset"
            self._unreset.add(index)
        else:
            outcome.began[index] = True
            self._unreset.discard(index)
