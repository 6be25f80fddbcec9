"""PettingZoo's parallel envs, in which every agent is a stream of its own, and all share one policy."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from volery.actors.info import InfoReader
from volery.actors.masks import check_masks, with_final_mask
from volery.actors.step_result import InvalidStep, StepResult, empty_result, validate_obs, validate_reward
from volery.common.errors import UserError
from volery.common.metrics import SUCCESS_KEY
from volery.common.spec import MASK_COLUMN, Array, Columns, Spec


def is_pettingzoo(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # which such an env has imported
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)


class ParallelAgents(gym.Env[Any, Any]):
    """A parallel env with the spaces of one agent. `reset` and `step` take and return dicts by agent."""

    def __init__(self, env: Any, name: str) -> None:
        if isinstance(env, sys.modules["pettingzoo"].AECEnv):
            raise UserError(f"the agents of {name} take turns, which is not supported. Name its parallel_env instead.")
        if not (agents := list(getattr(env, "possible_agents", ()))):
            raise UserError(f"{name} has no possible_agents. List there every agent that may appear.")
        for kind in "observation", "action":
            first, *others = spaces = [getattr(env, f"{kind}_space")(agent) for agent in agents]
            if any(space != first for space in others):
                other, space = next(pair for pair in zip(agents, spaces, strict=True) if pair[1] != first)
                raise UserError(
                    f"all agents of {name} would share one policy, but their {kind} spaces differ: {agents[0]} has "
                    f"{first}, and {other} has {space}.\nMake them equal, as SuperSuit's padding wrappers do."
                )
            setattr(self, f"{kind}_space", first)
        self.parallel, self.agents, self.metadata = env, agents, getattr(env, "metadata", {})
        self.infos: Mapping[Any, Any] = {}
        """The latest step's info, by agent."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.parallel.reset(seed=seed)[0], {}

    def step(self, action: Any) -> Any:
        *results, self.infos = self.parallel.step(action)
        return *results, {key: value for info in self.infos.values() for key, value in (info or {}).items()}

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()


def agent_count(env: Any) -> int | None:
    """None unless it is a PettingZoo env."""
    return len(env.unwrapped.agents) if isinstance(env.unwrapped, ParallelAgents) else None


class MultiAgentEnvs:
    """Parallel envs as `BatchedEnvs`, with a row for each possible agent of each. An absent agent takes no steps.

    A result's `per_env` has a row for each env, whose reward is the sum over its agents.
    """

    def __init__(self, envs: Sequence[Any], spec: Spec, info: InfoReader | None = None) -> None:
        self._envs, self._spec, self._info = envs, spec, info or InfoReader()
        self._agents = len(envs[0].unwrapped.agents)
        self.count = len(envs) * self._agents
        self._rows = [
            {agent: index * self._agents + number for number, agent in enumerate(env.unwrapped.agents)}
            for index, env in enumerate(envs)
        ]
        self._playing: list[list[Any]] = [[] for _ in envs]
        self._obs = empty_result(spec, self.count).obs
        if MASK_COLUMN in self._obs:  # the policy also acts for absent agents
            self._obs[MASK_COLUMN][:] = 1

    def reset(self, seeds: list[int]) -> StepResult:
        result, per_env = self._empty_results()
        for index, seed in zip(range(len(self._envs)), seeds, strict=False):
            self._reset(index, result, per_env, seed)
        return self._completed(result, per_env)

    def step(self, actions: Array) -> StepResult:
        (result, per_env), actions = self._empty_results(), actions.copy()
        for index in range(len(self._envs)):
            try:
                if self._playing[index]:
                    self._step(index, actions, result, per_env)
            except InvalidStep as problem:
                self._drop(index, result, per_env, str(problem))
            if not self._playing[index]:
                self._reset(index, result, per_env)
        return self._completed(result, per_env)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for env in self._envs:
                stack.callback(env.close)

    def _step(self, index: int, actions: Array, result: StepResult, per_env: StepResult) -> None:
        env, rows, playing = self._envs[index], self._rows[index], self._playing[index]
        obs, rewards, terminated, truncated, _ = env.step({agent: actions[rows[agent]][()] for agent in playing})
        remaining, ended = self._present(index), set()
        for agent in playing:
            row, has_left = rows[agent], agent not in remaining
            result.stepped[row], result.reward[row] = True, validate_reward(rewards.get(agent, 0.0))
            result.truncated[row] = bool(truncated.get(agent))
            result.terminated[row] = bool(terminated.get(agent)) or (has_left and not result.truncated[row])
            if result.terminated[row] or result.truncated[row]:
                ended.add(agent)
            if agent not in ended:
                self._write(agent, obs, row, result.final_obs, self._obs)
            elif agent in obs:
                self._write(agent, {agent: with_final_mask(self._spec, obs[agent])}, row, result.final_obs)
            elif not result.terminated[row]:
                raise InvalidStep(f"{agent} was truncated without a final observation")
            self._read_info(env.unwrapped.infos.get(agent), row, result)
        if ended.issuperset(remaining):
            remaining = []
        self._begin([agent for agent in remaining if agent in ended or agent not in playing], obs, index, result)
        self._playing[index] = remaining
        per_env.stepped[index], per_env.terminated[index] = True, not remaining

    def _reset(self, index: int, result: StepResult, per_env: StepResult, seed: int | None = None) -> None:
        obs = self._envs[index].reset(seed=seed)[0]
        if not (agents := self._present(index)):
            raise UserError("the environment has no agents after a reset.")
        try:
            self._begin(agents, obs, index, result)
            self._playing[index], per_env.is_first[index] = agents, True
        except InvalidStep as problem:
            self._drop(index, result, per_env, f"{problem} after a reset")

    def _present(self, index: int) -> list[Any]:
        agents = list(self._envs[index].unwrapped.parallel.agents)
        if unknown := [agent for agent in agents if agent not in self._rows[index]]:
            raise UserError(f"the agent {unknown[0]} has appeared, but is not in the environment's possible_agents.")
        return agents

    def _begin(self, agents: list[Any], obs: Mapping[Any, Any], index: int, result: StepResult) -> None:
        for agent in agents:
            self._write(agent, obs, self._rows[index][agent], self._obs)
        result.is_first[[self._rows[index][agent] for agent in agents]] = True

    def _write(self, agent: Any, obs: Mapping[Any, Any], row: int, *into: Columns) -> None:
        if agent not in obs:
            raise InvalidStep(f"{agent} is among the agents, but has no observation")
        for name, value in validate_obs(self._spec, obs[agent]).items():
            for columns in into:
                columns[name][row] = value

    def _read_info(self, info: Any, row: int, result: StepResult) -> None:
        try:
            numbers = self._info.read(info) if info else {}
        except ValueError as error:
            raise InvalidStep(str(error)) from error
        for key, number in numbers.items():
            result.info.setdefault(key, np.full(self.count, np.nan))[row] = number

    def _drop(self, index: int, result: StepResult, per_env: StepResult, problem: str) -> None:
        """An invalid value ends the episode of all the env's agents."""
        rows = list(self._rows[index].values())
        if not per_env.stepped[index]:
            result.stepped[rows] = result.terminated[rows] = result.truncated[rows] = False
        result.problems[rows[0]] = per_env.problems[index] = problem
        self._playing[index] = []

    def _empty_results(self) -> tuple[StepResult, StepResult]:
        result = empty_result(self._spec, self.count)
        result.final_obs = {name: column.copy() for name, column in self._obs.items()}
        return result, empty_result(self._spec.without(self._spec.observation), len(self._envs))

    def _completed(self, result: StepResult, per_env: StepResult) -> StepResult:
        result.obs, result.per_env = {name: column.copy() for name, column in self._obs.items()}, per_env
        per_env.reward = (result.reward * result.stepped).reshape(-1, self._agents).sum(axis=1)
        per_env.final_obs = {name: column[:: self._agents] for name, column in result.final_obs.items()}
        for key, values in result.info.items():
            by_env = np.ma.masked_invalid(values).reshape(-1, self._agents)
            per_env.info[key] = (by_env.min(axis=1) if key == SUCCESS_KEY else by_env.mean(axis=1)).filled(np.nan)
        return check_masks(self._spec, result)
