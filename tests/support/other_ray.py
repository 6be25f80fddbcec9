"""Another release of Ray than the installed one, and the network in which it may be started."""

import os
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest
from processes import SUPPORT, require_namespaces, require_program

ADDRESS = "192.0.2.2"
# It looks as if it led somewhere: an address and a default route, and nothing behind.
_LURE = (
    f"ip link set lo up && ip link add lure type veth peer name nowhere && ip addr add {ADDRESS}/24 dev lure && "
    'ip link set lure up && ip link set nowhere up && ip route add default via 192.0.2.1 && exec "$@"'
)


class OtherRay(NamedTuple):
    folder: Path
    version: str

    @property
    def environment(self):
        return {"PYTHONPATH": os.pathsep.join(map(str, [self.folder, SUPPORT]))}


def other_ray():
    """The oldest supported release, which `make test` installs, or the one in the folder VOLERY_OTHER_RAY."""
    folder = Path(os.environ.get("VOLERY_OTHER_RAY", Path(sys.prefix, "oldest-ray"))).resolve()
    for found in metadata.distributions(name="ray", path=[str(folder)]):
        return OtherRay(folder, found.version)
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{folder} has no Ray: run `make test`")


def own_network(*options):
    """The start of a command that runs in a network from which nothing leads out. `options` are for `unshare`."""
    require_namespaces("--net")
    require_program("ip")
    return "unshare", "--map-root-user", "--net", *options, "sh", "-c", _LURE, "sh"
