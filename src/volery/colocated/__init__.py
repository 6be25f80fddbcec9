"""The colocated layout: an actor in the learner's process, whose steps stay on the learner's device."""
