"""Decides which of this machine's ports writes to which of the peer's. No packet is sent to find out."""

import socket
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address

from transport.links.rdma.ports import Port

# From linux/netlink.h and linux/rtnetlink.h.
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTM_F_FIB_MATCH = 24, 26, 1, 0x2000
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_GATEWAY, _RTA_MULTIPATH = 1, 2, 4, 5, 9
_HEADER, _ROUTE, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=BBB5xI"), struct.Struct("=HH")


class Reach(IntEnum):
    """Better is lower."""

    SAME_PORT = 0
    SAME_SUBNET = 1
    ROUTED = 2
    UNKNOWN = 3


def route(local: Port, target: IPv4Address | IPv6Address) -> Reach | None:
    """What `ip route get fibmatch TARGET from ADDRESS oif INTERFACE` says."""
    family, bits = socket.AF_INET if target.version == 4 else socket.AF_INET6, target.max_prefixlen
    request = _ROUTE.pack(family, bits, bits, _RTM_F_FIB_MATCH)
    interface = struct.pack("=I", local.interface_index)
    for kind, value in ((_RTA_DST, target.packed), (_RTA_SRC, local.address.packed), (_RTA_OIF, interface)):
        request += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0) + request)
            reply = kernel.recv(65536, socket.MSG_DONTWAIT)  # the kernel answers inside the send
    except OSError:
        return Reach.UNKNOWN
    if _HEADER.unpack_from(reply)[1] != _RTM_NEWROUTE:
        return None
    position = _HEADER.size + _ROUTE.size
    while position < len(reply):
        size, kind = _ATTRIBUTE.unpack_from(reply, position)
        if kind in (_RTA_GATEWAY, _RTA_MULTIPATH):
            return Reach.ROUTED
        position += (size + 3) & ~3
    return Reach.SAME_SUBNET


Router = Callable[[Port, IPv4Address | IPv6Address], Reach | None]


def pair(ours: Sequence[Port], theirs: Sequence[Port], router: Router = route) -> list[tuple[int, int]]:
    """Positions in `ours` and `theirs`, each used at most once."""
    candidates = [
        # A plan is striped evenly, so the slowest rail sets the pace. Among equals, ports with the same name
        # are the likeliest to be cabled to the same fabric.
        (reach is Reach.UNKNOWN, -min(a.rate_gbps, b.rate_gbps), reach, a.device != b.device, i, j)
        for i, a in enumerate(ours)
        for j, b in enumerate(theirs)
        if (reach := _reach(a, b, router)) is not None
    ]
    candidates.sort()
    pairs: dict[int, int] = {}
    for candidate in candidates:
        i, j = candidate[-2:]
        if candidate[:2] == candidates[0][:2] and i not in pairs and j not in pairs.values():
            pairs[i] = j
    return sorted(pairs.items())


def _reach(a: Port, b: Port, router: Router) -> Reach | None:
    if a.kind != b.kind:
        return None
    if a.gid == b.gid:
        return Reach.SAME_PORT
    if a.kind == "InfiniBand":
        return Reach.SAME_SUBNET if a.gid[:8] == b.gid[:8] else None
    if (a.address.version, a.address.is_link_local) != (b.address.version, b.address.is_link_local):
        return None
    # Every interface has a route to the link-local addresses, whatever it is plugged into.
    return Reach.UNKNOWN if a.address.is_link_local else router(a, b.address)
