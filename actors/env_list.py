"""Single environments, stepped in a loop."""

from collections.abc import Sequence
from typing import Any

from volery.actors import info as infos
from volery.actors.outcome import BadNumber, Outcome, blank, checked_obs, checked_reward
from volery.actors.source import Env
from volery.common.episode import SUCCESS_KEY
from volery.common.errors import UserError
from volery.common.spec import Array, Spec

_OLD_API = (
    "the environment has the old Gym API.\n"
    "It needs reset(self, *, seed=None, options=None), which returns (observation, info), and a step() that returns\n"
    "(observation, reward, terminated, truncated, info)."
)


class EnvList:
    """An environment that gives a bad number is reset, and the others go on undisturbed."""

    def __init__(self, envs: list[Env], spec: Spec, info_keys: Sequence[str] = ()) -> None:
        self._info_keys = tuple({SUCCESS_KEY, *info_keys})
        self.count = len(envs)
        self._envs = envs
        self._spec = spec
        self._unreset: set[int] = set()  # those whose last reset gave a bad observation

    def reset(self, seeds: list[int]) -> Outcome:
        outcome = blank(self._spec, self.count)
        for index, seed in enumerate(seeds):
            self._reset(index, outcome, seed)
        return outcome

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
            try:
                outcome.reward[index] = checked_reward(reward)
                for name, value in checked_obs(self._spec, observation).items():
                    outcome.reached[name][index] = value
            except BadNumber as problem:
                outcome.problems[index] = str(problem)
            else:
                outcome.stepped[index] = True
                outcome.terminated[index], outcome.truncated[index] = terminated, truncated
                outcome.info += infos.of_one(info, self._info_keys, index)
        over = (outcome.terminated | outcome.truncated | ~outcome.stepped).nonzero()[0]
        if len(over):
            outcome.obs = {name: value.copy() for name, value in outcome.reached.items()}
            for index in over.tolist():
                self._reset(index, outcome)
        return outcome

    def close(self) -> None:
        for env in self._envs:
            env.close()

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
