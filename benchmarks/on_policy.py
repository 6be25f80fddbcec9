"""PPO's steps per second on HalfCheetah-v5: 8 environments, 2x64 tanh networks, 10 epochs of 32 batches of 64."""

import peers
from commands import service
from figures import Comparison

ENV, ENVS, ROUND_STEPS, SECONDS = "HalfCheetah-v5", 8, 2_048, 15


def against_baselines(rounds: int) -> list[Comparison]:
    """Both normalise observations and returns. The peer gets one thread or two, whichever is faster."""
    found = Comparison("PPO from end to end", "steps/s")
    flags = "--actors.count", 2, "--actors.envs", ENVS // 2, "--eval.every", 0, "--learner.device", "cpu"
    for _ in range(rounds):
        with service("ppo", "--env", ENV, *flags) as run:
            run.wait_for(lambda status: status["updates"] > 2)
            found.add("Volery, through Ray", run.rate("env_steps", SECONDS))
        result = peers.run("sbx", "run_ppo.py", env=ENV, envs=ENVS, round_steps=ROUND_STEPS, rounds=4)
        found.add(f"Stable-Baselines3 {result['version']}", result["rate"])
    return [found]
