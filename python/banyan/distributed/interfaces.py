"""The network interface that gloo listens on. Left to itself, it takes the one that the host's name leads to."""

import contextlib
import os
import socket
from collections.abc import Iterator

import psutil

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def interface_with(address: str) -> str | None:
    wanted = "127.0.0.1" if address.startswith("127.") else address.partition("%")[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == wanted for entry in entries):
            return name
    return None


def address_towards(host: str, port: int) -> str:
    """This machine's own, on the route to `host`. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


@contextlib.contextmanager
def gloo_on(interface: str | None) -> Iterator[None]:
    """Holds for the groups that are made inside the block, unless the operator has chosen an interface."""
    if interface is None or _GLOO_INTERFACE in os.environ:
        yield
        return
    os.environ[_GLOO_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[_GLOO_INTERFACE]
