"""A program that owns its loop, as a robot's controller does. Here the robot is Pendulum, at 50 Hz.

volery train sac --listen 127.0.0.1:7400 --steps 10000 --run-dir runs/robot
python robot_loop.py 127.0.0.1:7400 runs/robot/token
"""

import sys
import time
from pathlib import Path

import gymnasium as gym

import volery

PERIOD_SECONDS = 1 / 50


def control(robot: gym.Env, address: str, token: str) -> None:
    with volery.connect(address, token, robot.observation_space, robot.action_space) as agent:
        while not agent.finished:
            observation, _ = robot.reset()
            action, episode_return, due = agent.reset(observation), 0.0, time.monotonic()
            while action is not None:
                time.sleep(max(0.0, (due := due + PERIOD_SECONDS) - time.monotonic()))
                observation, reward, terminated, truncated, _ = robot.step(action)
                action = agent.step(observation, reward, terminated, truncated)
                episode_return += float(reward)
            print(f"step {agent.steps}: return {episode_return:.0f}", flush=True)


if __name__ == "__main__":
    control(gym.make("Pendulum-v1"), sys.argv[1], Path(sys.argv[2]).read_text())
