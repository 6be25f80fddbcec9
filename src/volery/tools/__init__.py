"""The tools around a run: checking an environment, evaluation, export, reports, sweeps and cluster jobs."""

ERROR_FD_VARIABLE = "VOLERY_ERROR_FD"
"""Names a file descriptor to which `volery` also writes its error message. A sweep sets it for each of its runs."""
