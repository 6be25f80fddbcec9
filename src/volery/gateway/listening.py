"""Opening the gateway's port."""

import socket

from volery.common.address import Address
from volery.common.errors import UserError


def listening_socket(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server(address, family=family)


def require_free(address: Address) -> None:
    try:
        listening_socket(address).close()
    except OSError as error:
        raise UserError(
            f"cannot listen on {address}: {error.strerror}.\nGive --listen an address of this machine with a free port."
        ) from error
