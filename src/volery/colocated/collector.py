"""The actor's part of the colocated role: it steps the environments, a trajectory at a time."""

import numpy as np

from volery.actors.episodes import TrainingEpisodes
from volery.colocated.envs import DeviceEnvs, Observed
from volery.colocated.experience import Trajectory
from volery.common.agent import Explore
from volery.common.spec import MASK_COLUMN, Array, ArraySpec, random_actions
from volery.learner.agent import TensorAgent
from volery.learner.batch import TensorDict
from volery.learner.device_memory import upload


class Collector:
    """Acts in environments with tensors. Only `take` reads from the device."""

    def __init__(
        self, env_id: str, envs: DeviceEnvs, action: ArraySpec, agent: TensorAgent, rng: np.random.Generator
    ) -> None:
        self.envs, self.agent = envs, agent
        self.episodes = TrainingEpisodes(f"the colocated actor: {env_id}", envs.count)
        self._action_spec, self._rng = action, rng
        self._trajectory = Trajectory()
        self.untaken_steps = 0
        """At most this many steps have been taken since `take` was last called."""
        self.interrupt()

    def interrupt(self) -> None:
        """Call it when something else has used the environments. The next step resets them."""
        self._latest: Observed | None = None
        self.calls_since_reset = 0
        self.has_ended = np.zeros(self.envs.count, bool)
        """The envs that have finished an episode since then."""

    def step(self, env_steps: int, at_random: bool) -> None:
        if self._latest is None:
            self._record(self.envs.reset(int(self._rng.integers(2**31 - self.envs.count))), {})
        assert self._latest is not None
        _, is_first, obs = self._latest
        if at_random:
            self.agent.observe(obs, is_first)
            action, extras = upload(self._random_actions(obs), is_first.device), TensorDict()
        else:
            action, extras = self.agent.act(obs, is_first, Explore(self._rng, env_steps, 0))
        self._record(self.envs.step(action), extras | {"action": action})
        self.calls_since_reset += 1
        self.untaken_steps += self.envs.count

    def take(self) -> Trajectory:
        trajectory, self._trajectory = self._trajectory, Trajectory()
        trajectory.results, self.untaken_steps = self.envs.read_results(), 0
        for result in trajectory.results:
            self.episodes.record(result)
            self.has_ended |= result.terminated | result.truncated
        return trajectory

    def _random_actions(self, obs: TensorDict) -> Array:
        if MASK_COLUMN in obs:
            return random_actions(self._action_spec, {MASK_COLUMN: obs[MASK_COLUMN].numpy(force=True)}, self._rng)
        return self._action_spec.draw(self.envs.count, self._rng)

    def _record(self, observed: Observed, chosen: TensorDict) -> None:
        self._latest = observed
        self._trajectory.observed.append(observed)
        self._trajectory.chosen.append(chosen)
