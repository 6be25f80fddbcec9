"""How long to pause between two looks at the store."""

import time

HEARTBEAT_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 0.15
_SHORTEST_SECONDS = 0.001


class Patience:
    """A share of the usual wait. A look costs a millisecond of CPU, so slow runs look seldom, fast ones often."""

    def __init__(self, longest_seconds: float, in_rounds: bool = False) -> None:
        """In rounds the roles take turns, so the whole run stands still for as long as one of them looks late."""
        self._longest = longest_seconds
        self._looks = 16 if in_rounds else 4
        self._usual = 0.0
        self._since: float | None = None

    def rewarded(self) -> None:
        if self._since is not None:
            self._usual = (self._usual + min(time.monotonic() - self._since, self._looks * self._longest)) / 2
            self._since = None

    def pause(self) -> float:
        if self._since is None:
            self._since = time.monotonic()
        waited = time.monotonic() - self._since
        return min(self._longest, max(_SHORTEST_SECONDS, max(self._usual, waited) / self._looks))
