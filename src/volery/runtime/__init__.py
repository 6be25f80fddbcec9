"""Building the roles, and running them: in turn in one process, or each in its own on Ray."""
