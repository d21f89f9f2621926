"""Finds this machine's active RDMA ports, and chooses an address for each."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from kvcache import InvalidArgument, Unavailable
from transport.links.rdma import verbs

log = logging.getLogger("kvfence")

Kind = Literal["InfiniBand", "RoCE v2"]


class Port(msgspec.Struct, frozen=True, array_like=True):
    """An active port. Peers exchange these, so the limits are checked."""

    device: Annotated[str, Meta(max_length=64)]
    number: int
    kind: Kind
    gid: Annotated[bytes, Meta(min_length=16, max_length=16)]
    gid_index: int
    lid: Annotated[int, Meta(ge=0, le=0xFFFF)]
    interface_index: int  # of the network interface that has the address, or 0 on InfiniBand
    mtu_bytes: Literal[256, 512, 1024, 2048, 4096]
    max_message_bytes: Annotated[int, Meta(ge=4096)]
    rate_gbps: float  # 0 if unknown

    @property
    def address(self) -> IPv4Address | IPv6Address:
        return _address(self.gid)

    def __str__(self) -> str:
        return f"{self.device}:{self.number}:{self.gid_index} ({self.kind}, {self.address}, {self.rate_gbps:g} Gbit/s)"


class Gid(NamedTuple):
    position: int
    kind: Kind | None  # None for RoCE v1, which is not used
    raw: bytes
    interface_index: int


def find_ports(devices: Sequence[str] | None = None) -> list[Port]:
    """Every usable port, or those named as `DEVICE`, `DEVICE:PORT` or `DEVICE:PORT:GID_INDEX`.

    Raises `Unavailable` if pyverbs is missing, or if a name matches no usable port.
    """
    if devices is None:
        return list(_scan())
    if isinstance(devices, str) or not devices:
        raise InvalidArgument("devices must be a list of at least one name, such as ['mlx5_0'], or None for all")
    found: dict[tuple[str, int], Port] = {}
    for name, wanted in [(name, _parse(name)) for name in devices]:
        if not (ports := list(_scan(*wanted))):
            usable = ", ".join(map(str, _scan())) or "none"
            raise Unavailable(f"{name!r} is not an active InfiniBand or RoCE v2 port. This machine has: {usable}")
        found |= {(port.device, port.number): port for port in ports}
    return list(found.values())


def choose_gid(table: Iterable[Gid]) -> Gid | None:
    """On RoCE, an address that someone configured comes before a link-local one, and IPv4 before IPv6."""

    def rank(gid: Gid) -> tuple[bool, int, int]:
        address = _address(gid.raw)
        if gid.kind == "InfiniBand":
            return False, 0, gid.position
        return address.is_link_local, address.version, gid.position

    return min((gid for gid in table if gid.kind and any(gid.raw[8:])), key=rank, default=None)


def _address(gid: bytes) -> IPv4Address | IPv6Address:
    return IPv6Address(gid).ipv4_mapped or IPv6Address(gid)


def _parse(name: object) -> tuple[str, int | None, int | None]:
    match = re.fullmatch(r"([^:\s]+)(?::([0-9]{1,3})(?::([0-9]{1,5}))?)?", name) if isinstance(name, str) else None
    if match is None:
        raise InvalidArgument(f"expected DEVICE, DEVICE:PORT or DEVICE:PORT:GID_INDEX, not {name!r}")
    return match[1], int(match[2]) if match[2] else None, int(match[3]) if match[3] else None


def _scan(name: str | None = None, number: int | None = None, gid_index: int | None = None) -> Iterator[Port]:
    v = verbs.load()
    try:
        devices = v.get_device_list()
    except v.PyverbsError:  # the kernel has no RDMA support loaded
        return
    # iWARP cannot connect without the connection manager, and EFA has no RC.
    names = [device.name.decode() for device in devices if device.transport_type == v.IBV_TRANSPORT_IB]
    for device in sorted(names):
        if name in (None, device):
            try:
                with v.Context(name=device) as context:
                    ports = list(_active_ports(context, gid_index))
            except v.PyverbsError as error:
                log.warning("cannot use the RDMA device %s: %s", device, error)
            else:
                yield from (port for port in ports if number in (None, port.number))


def _active_ports(context: Any, gid_index: int | None) -> Iterator[Port]:
    v = verbs.load()
    kinds: dict[int, Kind] = {v.IBV_GID_TYPE_IB: "InfiniBand", v.IBV_GID_TYPE_ROCE_V2: "RoCE v2"}
    ports = {number: context.query_port(number) for number in range(1, context.query_device().phys_port_cnt + 1)}
    entries = context.query_gid_table(sum(port.gid_tbl_len for port in ports.values()))
    for number, port in ports.items():
        gid = choose_gid(
            Gid(entry.gid_index, kinds.get(entry.gid_type), IPv6Address(entry.gid_str()).packed, entry.ndev_ifindex)
            for entry in entries
            if entry.port_num == number and gid_index in (None, entry.gid_index)
        )
        if port.state == v.IBV_PORT_ACTIVE and gid and gid.kind:
            yield Port(
                device=context.name,
                number=number,
                kind=gid.kind,
                gid=gid.raw,
                gid_index=gid.position,
                lid=port.lid,
                interface_index=gid.interface_index,
                mtu_bytes=128 << port.active_mtu,
                max_message_bytes=port.max_msg_sz,
                rate_gbps=_rate_gbps(context.name, number),
            )


def _rate_gbps(device: str, number: int) -> float:
    try:
        return float(Path(f"/sys/class/infiniband/{device}/ports/{number}/rate").read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return 0.0
