"""An environment of your own: a turret that must see its target, and read the wind from a sensor.

    volery check turret:Turret
    volery train sac --env turret:Turret --steps 4000 --info-keys miss --run-dir runs/turret

Neither half of the observation is enough. The best return is 0, and a policy that is blind to either gets -1.7 at best.
"""

import time
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIZE, SHOTS = 32, 20


class Turret(gym.Env):
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, render_mode: str | None = None, step_seconds: float = 0.02) -> None:
        """`step_seconds` stands for the work of a real simulator."""
        self.render_mode, self.step_seconds = render_mode, step_seconds
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8), wind=spaces.Box(-5, 5, (1,), np.float32)
        )
        # The shot's speed in m/s and its bearing in radians, in their own units: Volery rescales them.
        self.action_space = spaces.Box(np.float32([300, -0.1]), np.float32([500, 0.1]))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.shots, self.impact = 0, None
        self.target = self.np_random.uniform(-0.5, 0.5, 2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        time.sleep(self.step_seconds)
        self.impact = np.array([(action[0] - 400) / 100, action[1] / 0.1 + self.wind / 10])
        miss = float(np.linalg.norm(self.impact - self.target))
        self.shots += 1
        return self._observe(), -(miss**2), False, self.shots == SHOTS, {"miss": miss, "is_success": miss < 0.15}

    def render(self) -> np.ndarray:
        """The camera's view, larger, with the last shot in white."""
        image = self._draw(self.target, 8 * SIZE, 0.2, (255, 60, 0))
        return image if self.impact is None else np.maximum(image, self._draw(self.impact, 8 * SIZE, 0.04, (255,) * 3))

    def _observe(self) -> dict:
        self.wind = self.np_random.uniform(-5, 5)
        return {"camera": self._draw(self.target, SIZE, 0.2, (255, 60, 0)), "wind": np.float32([self.wind])}

    @staticmethod
    def _draw(centre: np.ndarray, size: int, radius: float, colour: tuple[int, ...]) -> np.ndarray:
        far, right = np.meshgrid(np.linspace(1, -1, size), np.linspace(-1, 1, size), indexing="ij")
        inside = np.hypot(far - centre[0], right - centre[1]) < radius
        return inside[..., None] * np.uint8(colour)
