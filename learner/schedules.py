"""Values that change with the run's env steps."""


def linear(start: float, end: float, steps: int, env_steps: float) -> float:
    """From `start` to `end` over `steps`, and `end` from then on."""
    left = 1 - env_steps / steps if env_steps < steps else 0.0
    return end + left * (start - end)
