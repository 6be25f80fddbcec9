"""The Python client, for a program that owns its loop. It imports neither Ray nor the learner's packages."""
