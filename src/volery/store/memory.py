"""The embedded store. Under Ray it is hosted in an actor of its own."""

from collections.abc import Mapping, Sequence


class MemoryStore:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def exchange(self, reads: Sequence[str], writes: Mapping[str, bytes | None]) -> list[bytes | None]:
        found = [self._values.get(key) for key in reads]
        for key, value in writes.items():
            if value is None:
                self._values.pop(key, None)
            else:
                self._values[key] = value
        return found

    def close(self) -> None:
        self._values.clear()
