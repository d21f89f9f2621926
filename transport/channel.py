"""The control channel, on ZeroMQ. Senders listen, and receivers dial them."""

import hashlib
import ipaddress
import math
from functools import lru_cache
from typing import Any

import zmq
from zmq.utils import z85

from kvcache import InvalidArgument, Unavailable
from kvcache.checks import integer, text
from transport.bell import Bell
from transport.messages import MAX_MESSAGE_BYTES

MIN_SECRET_BYTES = 16
MAX_QUEUED_MESSAGES = 10_000  # for each peer and direction; the protocol repeats what is dropped
_MAX_BATCH = 1024
_LINGER_MS = 200
_Socket = zmq.Socket[bytes]
# As plain numbers, since pyzmq's flags do their arithmetic in Python.
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        raise InvalidArgument(f"{host!r} is not an IP address") from None


def _join(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(maxsize=4)
def _key_pair(secret: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hashlib.scrypt(secret, salt=b"kvfence control channel", n=1 << 14, r=8, p=1, dklen=32))
    return zmq.curve_public(private), private


class ZmqChannel:
    """With a secret, every connection is encrypted, and both ends prove that they have the key derived from it."""

    def __init__(self, host: str = "127.0.0.1", port: int | None = None, secret: bytes | str | None = None) -> None:
        """`host` is this machine's address. It listens there if given a `port`, which is 0 for any."""
        self._local = is_loopback(text(host, "host"))
        if ipaddress.ip_address(host).is_unspecified:
            raise InvalidArgument(f"host must be the address at which peers reach this machine, not {host}")
        secret = secret.encode() if isinstance(secret, str) else secret
        if secret is None and not self._local:
            raise InvalidArgument(f"{host} is not loopback, so the workers need a shared secret")
        if secret is not None and not (isinstance(secret, bytes) and len(secret) >= MIN_SECRET_BYTES):
            raise InvalidArgument(f"a secret has at least {MIN_SECRET_BYTES} bytes: try `openssl rand -hex 32`")
        if port is not None:
            integer(port, "port", 0, 65535)
        self.address = ""
        self._keys = None if secret is None else _key_pair(secret)
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))  # the default is below MAX_RANKS
        self._poller = zmq.Poller()
        self.bell = Bell()  # ends a wait in `receive`
        self._poller.register(self.bell.fd, zmq.POLLIN)
        self._dialled: dict[str, _Socket] = {}
        self._names: dict[Any, str] = {}
        self._listener: _Socket | None = None
        self._gatekeeper: _Socket | None = None
        if port is not None:
            self._listen(host, port)

    def check_peer(self, peer: str) -> None:
        if peer in self._dialled:
            return
        host, _, port = peer.rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        numeric = port.isascii() and port.isdigit() and len(port) <= 5
        if not (numeric and 0 < int(port) < 65536 and peer == _join(host, int(port))):
            raise InvalidArgument(f"a prefill address is IP:PORT, as its `address` gives it, not {peer!r}")
        if not is_loopback(host) and self._local:
            raise InvalidArgument(f"{peer} is not loopback, so this worker needs its own address as host, and a secret")

    def send(self, peer: str, data: bytes) -> None:
        try:
            if self._listener is not None:
                self._listener.send(bytes.fromhex(peer), _NOW_AND_MORE)
                self._listener.send(data, _NOW)
            else:
                (self._dialled.get(peer) or self._dial(peer)).send(data, _NOW)
        except zmq.ZMQError:
            # The queue is full, sockets have run out, or ZeroMQ has given the connection up for good, as it does
            # after an oversize message or a failed handshake. The protocol sends again, and that dials afresh.
            self.forget(peer)

    def receive(self, wait_s: float = 0) -> list[tuple[str, bytes]]:
        messages: list[tuple[str, bytes]] = []
        while len(messages) < _MAX_BATCH and (ready := self._poller.poll(math.ceil(wait_s * 1000))):
            wait_s = 0
            for socket, _ in ready:
                if isinstance(socket, int):
                    self.bell.clear()
                    continue
                frames = socket.recv_multipart(_NOW)
                if self._gatekeeper is not None and socket is self._gatekeeper:
                    self._admit(socket, frames)
                else:
                    messages.append((frames[0].hex() if socket is self._listener else self._names[socket], frames[-1]))
        return messages

    def forget(self, peer: str) -> None:
        if (socket := self._dialled.pop(peer, None)) is not None:
            self._poller.unregister(socket)
            del self._names[socket]
            socket.close(linger=0)

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MS)
        self.bell.close()

    def _socket(self, kind: int, ipv6: bool = False) -> _Socket:
        socket = self._context.socket(kind)
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.sndhwm = socket.rcvhwm = MAX_QUEUED_MESSAGES
        socket.linger = 0
        socket.ipv6 = ipv6
        socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 30, 5
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _listen(self, host: str, port: int) -> None:
        self._listener = listener = self._socket(zmq.ROUTER, ":" in host)
        if self._keys is not None:
            # Without a handler at this address, ZeroMQ would admit any client key.
            self._gatekeeper = self._socket(zmq.REP)
            self._gatekeeper.bind("inproc://zeromq.zap.01")
            listener.curve_secretkey, listener.curve_server = self._keys[1], True
        try:
            listener.bind(f"tcp://{_join(host, port or '*')}")
        except zmq.ZMQError as error:
            self.close()
            raise Unavailable(f"cannot listen on {_join(host, port)}: {error.strerror}") from None
        self.address = _join(host, listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _dial(self, peer: str) -> _Socket:
        self.check_peer(peer)
        socket = self._socket(zmq.DEALER, "[" in peer)
        if self._keys is not None:
            socket.curve_serverkey = socket.curve_publickey = self._keys[0]
            socket.curve_secretkey = self._keys[1]
        self._dialled[peer], self._names[socket] = socket, peer
        socket.connect(f"tcp://{peer}")
        return socket

    def _admit(self, socket: _Socket, request: list[bytes]) -> None:
        """Answer a ZeroMQ Authentication Protocol request (RFC 27), whose last frame is the client's key."""
        known = self._keys is not None and request[-2:] == [b"CURVE", z85.decode(self._keys[0])]
        socket.send_multipart([request[0], request[1], b"200" if known else b"400", b"", b"", b""])
