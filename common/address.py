"""Network addresses, written as HOST:PORT."""

import ipaddress
from typing import NamedTuple, Self
from urllib.parse import urlsplit


class Address(NamedTuple):
    """A host, by its name or IP address, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and parts.port and parts.netloc == text.strip() and parts.username is None:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise ValueError("must be HOST:PORT with a port from 1 to 65535, such as 127.0.0.1:7400")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
