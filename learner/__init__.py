"""The update loop, and the algorithms, networks, losses and backend that it runs."""
