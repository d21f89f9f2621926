"""The TCP link: vectored I/O from pool to pool, and a receiver that refuses any byte outside a live grant.

The bytes, the token and the tickets travel unencrypted.
"""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any

import numpy as np

from kvcache import InvalidArgument, InvalidState, Memory, Unavailable, native
from transport.errors import LinkError
from transport.links.tcp_frames import Endpoint, checked_key
from transport.links.tcp_listen import Listener
from transport.links.tcp_receive import TcpInbound
from transport.links.tcp_send import TcpOutbound
from transport.links.wire import pack, unpack


class TcpLink:
    """A receiver listens on `host`, and tells senders to connect to it. A sender makes no use of it."""

    name = "tcp"
    revocable = True

    def __init__(self, memory: Memory, host: str = "127.0.0.1") -> None:
        if memory.gpu is not None or not isinstance(memory.array, np.ndarray):
            raise Unavailable("the tcp link needs a pool in host memory; a GPU's pool needs rdma or cuda-ipc")
        if not hasattr(os, "eventfd"):
            raise Unavailable("the tcp link needs Linux; the simulator runs anywhere")
        native.require()
        try:
            self._family, self._address = _resolve(host, 0)
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"the tcp link cannot use the host {host!r}: {error}") from None
        self._pool = memory.array
        self._listener: Listener | None = None
        self._outbounds: list[TcpOutbound] = []
        self._closed = False

    def describe(self) -> bytes:
        self._check_open()
        if self._listener is None:
            try:
                self._listener = Listener(self._family, self._address)
            except OSError as error:
                raise Unavailable(f"the tcp link cannot listen on {self._address[0]}: {error}") from None
        return pack(Endpoint(self._address[0], self._listener.port, self._listener.token, _network()))

    def connect(self, description: bytes) -> TcpOutbound:
        """Only starts to connect. If that fails later, the session is `broken` and its writes fail."""
        self._check_open()
        peer = unpack(description, Endpoint)
        try:
            # Only a number parses, so no name is looked up on this thread.
            if ipaddress.ip_address(peer.address).is_loopback and peer.network != _network():
                raise ValueError("that is another machine's or container's loopback; give the receiver a `host`")
            outbound = TcpOutbound(self._pool, *_resolve(peer.address, peer.port), peer.token)
        except (OSError, ValueError) as error:
            raise LinkError(f"cannot connect to {peer.address!r} port {peer.port}: {error}") from None
        self._outbounds = [*(other for other in self._outbounds if other.thread.is_alive()), outbound]
        return outbound

    def accept(self, description: bytes) -> TcpInbound:
        self._check_open()
        key = checked_key(description, "session key")
        if self._listener is None:
            raise LinkError("no peer can have connected, since this tcp link has not been described")
        inbound = TcpInbound(self._pool)
        self._listener.expect(key, inbound)
        return inbound

    def close(self) -> None:
        self._closed = True
        for outbound in self._outbounds:
            outbound.close()
        if self._listener is not None:
            self._listener.close()
        for outbound in self._outbounds:
            outbound.thread.join()

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidState("this link is closed")


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if ipaddress.ip_address(address[0]).is_unspecified:
        raise ValueError("a wildcard tells a sender nothing; name the one address at which the receiver is reached")
    return family, address


def _network() -> str:
    """Names this machine's network namespace."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        return ""
