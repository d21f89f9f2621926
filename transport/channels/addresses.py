"""Control addresses: IP:PORT, with an IPv6 address in brackets."""

import ipaddress
from functools import lru_cache

from kvcache import InvalidArgument


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        raise InvalidArgument(f"{host!r} is not an IP address") from None


def join(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(maxsize=4096)
def parse(peer: str, only_loopback: bool) -> tuple[str, int]:
    """The host and port of a listener that may be dialled."""
    host, _, port = peer.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    numeric = port.isascii() and port.isdigit() and len(port) <= 5
    if not (numeric and 0 < int(port) < 65536 and peer == join(host, int(port))):
        raise InvalidArgument(f"a prefill address is IP:PORT, as its `address` gives it, not {peer!r}")
    if not is_loopback(host) and only_loopback:
        raise InvalidArgument(f"{peer} is not loopback, so this worker needs its own address as host, and a secret")
    return host, int(port)
