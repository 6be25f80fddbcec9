"""Small folders of pictures."""

import numpy as np
from PIL import Image


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(picture, np.uint8)).save(path, **options)
    return path


def folder_of(path, pictures, suffix=".png"):
    for number, picture in enumerate(pictures):
        save(path / f"{number}{suffix}", picture)
    return path


def plain_colours(path, count=60, size=8):
    colours = np.random.default_rng(0).integers(0, 256, (count, 1, 1, 3))
    return folder_of(path, np.broadcast_to(colours, (count, size, size, 3)))


def squares(count=12, size=(16, 16), colour=(255, 255, 255), background=0, seed=0):
    """Each has one square at a random place."""
    rng, pictures = np.random.default_rng(seed), np.full((count, *size, 3), background, np.uint8)
    for picture in pictures:
        top, left = (rng.integers(side - 5) for side in size)
        picture[top : top + 6, left : left + 6] = colour
    return pictures


def painting_settings(images, **env_kwargs):
    """A painter that learns plain colours in seconds."""
    algo = {"channels": 8, "blocks": 1, "batch_size": 16, "warmup_steps": 64, "updates_per_step": 0.25, "tau": 0.05}
    algo |= {"renderer_updates": 500, "renderer_width": 64, "renderer_learning_rate": 5e-3, "reward": "l2"}
    return {
        "env": "volery:Paint-v0",
        "env_kwargs": {"images": str(images), "size": 8, "steps": 2, "strokes": 4, "held_out": 0.2} | env_kwargs,
        "algo": algo | {"policy_learning_rate": 5e-3},
        "actors": {"count": 1, "envs": 8},
        "replay": {"capacity": 1000},
        "eval": {"episodes": 12},
    }
