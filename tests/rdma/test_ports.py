"""Choosing addresses and pairing ports, with no device."""

import socket
from ipaddress import IPv6Address, ip_address
from types import SimpleNamespace

import pytest

from kvcache import InvalidArgument, Unavailable
from kvcache.host import HostMemory
from transport.links.rdma import Port, RdmaLink, find_ports, verbs
from transport.links.rdma.pairing import Reach, pair, route
from transport.links.rdma.ports import Gid, choose_gid

IB, ROCE = "InfiniBand", "RoCE v2"


def raw(address):
    return IPv6Address(address if ":" in address else f"::ffff:{address}").packed


def port(address, device="mlx5_0", kind=ROCE, rate_gbps=400, interface_index=1):
    return Port(device, 1, kind, raw(address), 3, 0, interface_index, 4096, 1 << 30, rate_gbps)


@pytest.mark.parametrize(
    ("table", "chosen"),
    [
        ([(None, "fe80::1"), (ROCE, "fe80::1"), (None, "192.0.2.1"), (ROCE, "192.0.2.1")], 3),
        ([(ROCE, "fe80::1"), (ROCE, "2001:db8::1"), (ROCE, "192.0.2.1"), (ROCE, "192.0.2.2")], 2),
        ([(ROCE, "fe80::1"), (ROCE, "169.254.3.4"), (ROCE, "2001:db8::1")], 2),
        ([(None, "fe80::1"), (ROCE, "fe80::1")], 1),
        ([(IB, "fe80::1"), (IB, "2001:db8::2")], 0),
        ([(None, "192.0.2.1"), (IB, "fe80::"), (ROCE, "::")], None),
        ([], None),
    ],
)
def test_the_gid_is_roce_v2_and_the_most_routable(table, chosen):
    gid = choose_gid(Gid(n, kind, raw(address), 0) for n, (kind, address) in enumerate(table))
    assert (gid and gid.position) == chosen


def same_24(local, target):
    return Reach.SAME_SUBNET if local.address.packed[:3] == target.packed[:3] else None


def routed(local, target):
    return same_24(local, target) or Reach.ROUTED


def test_rails_are_paired_by_subnet_whatever_their_order():
    ours, theirs = [port("192.0.2.1"), port("198.51.100.1")], [port("198.51.100.2"), port("192.0.2.2")]
    assert pair(ours, theirs, same_24) == pair(ours, theirs, routed) == [(0, 1), (1, 0)]


def test_other_subnets_are_paired_only_if_routed_and_then_by_name():
    ours = [port("192.0.2.1", "a"), port("192.0.2.2", "b")]
    theirs = [port("203.0.113.1", "b"), port("203.0.113.2", "a"), port("203.0.113.3", "c")]
    assert pair(ours, theirs, same_24) == []
    assert pair(ours, theirs, routed) == [(0, 1), (1, 0)]


def test_infiniband_pairs_within_a_subnet_and_never_with_roce():
    ours = [port("fe80:0:0:1::1", kind=IB), port("fe80::1", kind=IB)]
    assert pair(ours, [port("fe80::2"), port("fe80::2", kind=IB)], routed) == [(1, 1)]


def test_a_slow_management_port_is_left_out_of_the_stripe():
    ours, theirs = ([port(f"192.0.2.{n}", rate_gbps=25), port(f"198.51.100.{n}")] for n in (1, 2))
    assert pair(ours, theirs, routed) == [(1, 1)]
    assert pair(ours[:1], theirs, same_24) == [(0, 0)]


def test_link_local_ports_are_a_last_resort():
    ours, theirs = ([port(f"fe80::{n}"), port(f"192.0.2.{n}", rate_gbps=100)] for n in (1, 2))
    assert pair(ours, theirs, same_24) == [(1, 1)]
    assert pair(ours[:1], theirs, same_24) == [(0, 0)]


def test_routes_come_from_the_kernel():
    loopback = port("127.0.0.1", interface_index=socket.if_nametoindex("lo"))
    if (reach := route(loopback, ip_address("127.0.0.2"))) is Reach.UNKNOWN:
        pytest.skip("this sandbox has no netlink")
    assert reach is Reach.SAME_SUBNET
    assert route(loopback, ip_address("192.0.2.1")) is None


@pytest.mark.parametrize("devices", ["mlx5_0", [], [""], ["mlx5_0:one"], ["a:1:2:3"], [0]])
def test_a_malformed_list_of_devices_is_refused(devices):
    with pytest.raises(InvalidArgument):
        find_ports(devices)


@pytest.mark.parametrize("traffic_class", [-1, 256, "106"])
def test_a_bad_traffic_class_is_refused(traffic_class):
    with pytest.raises(InvalidArgument):
        RdmaLink(HostMemory(1), traffic_class=traffic_class)


class FakeContext:
    """A device whose ports are down, InfiniBand, and RoCE."""

    def __init__(self, name):
        self.name = name

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        pass

    def query_device(self):
        return SimpleNamespace(phys_port_cnt=3)

    def query_port(self, number):
        return SimpleNamespace(state=1 if number == 1 else 4, gid_tbl_len=4, lid=number, active_mtu=3, max_msg_sz=8192)

    def query_gid_table(self, size):
        rows = [(1, 0, 0, "fe80::1"), (2, 0, 0, "fe80::2"), (3, 0, 1, "::ffff:c000:201")]
        rows += [(3, 1, 2, "::ffff:c000:201"), (3, 2, 2, "::ffff:c000:202")]
        return [
            SimpleNamespace(port_num=number, gid_index=index, gid_type=kind, gid_str=text.__str__, ndev_ifindex=0)
            for number, index, kind, text in rows
        ]


@pytest.fixture
def devices(monkeypatch):
    devices = [SimpleNamespace(name=b"nic", transport_type=0), SimpleNamespace(name=b"iwarp", transport_type=1)]
    constants = {"IBV_TRANSPORT_IB": 0, "IBV_PORT_ACTIVE": 4, "IBV_GID_TYPE_IB": 0, "IBV_GID_TYPE_ROCE_V2": 2}
    fake = SimpleNamespace(get_device_list=lambda: devices, Context=FakeContext, PyverbsError=OSError, **constants)
    monkeypatch.setattr(verbs, "load", lambda: fake)
    return devices


def test_only_active_ports_of_devices_with_reliable_connections_are_found(devices):
    found = [(p.device, p.number, p.kind, p.gid_index, p.lid, p.mtu_bytes) for p in find_ports()]
    assert found == [("nic", 2, IB, 0, 2, 1024), ("nic", 3, ROCE, 1, 3, 1024)]
    assert [str(p.address) for p in find_ports(["nic:3:2"])] == ["192.0.2.2"]
    for name in ("nic:1", "nic:3:0", "iwarp"):
        with pytest.raises(Unavailable, match="This machine has: nic:2:0"):
            find_ports([name])


def test_with_no_port_the_link_says_what_to_install(devices):
    devices.clear()
    with pytest.raises(Unavailable, match=r"no active.*ibverbs-providers"):
        RdmaLink(HostMemory(1))
