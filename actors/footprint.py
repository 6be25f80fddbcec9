"""The memory that an environment takes."""

from volery.actors.timing import EnvFootprint as EnvFootprint
from volery.actors.timing import measure_footprint as measure_footprint
