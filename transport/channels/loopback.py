"""The control channel of workers that have no secret, and so share a machine: each message follows its length on TCP.

The caller's thread does the I/O. Passing a message through ZeroMQ's threads takes longer than copying a page.
"""

import contextlib
import itertools
import select
import socket
import struct
from dataclasses import dataclass, field

from kvcache import Unavailable
from transport.bell import Bell
from transport.channels import addresses
from transport.messages import MAX_MESSAGE_BYTES

MAX_UNSENT_BYTES = MAX_MESSAGE_BYTES  # for each peer, beyond one message; the protocol repeats what is dropped
_LENGTH = struct.Struct(">I")  # ZeroMQ's greeting reads as far too long, so a peer with a secret is turned away
_READ_BYTES = 1 << 20
_MAX_ROUNDS = 64  # of reading, in one `receive`


@dataclass(slots=True)
class _Connection:
    peer: str
    socket: socket.socket
    unread: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    awaits_room: bool = False


class LoopbackChannel:
    def __init__(self, host: str = "127.0.0.1", port: int | None = None) -> None:
        """It listens on `host` if given a `port`, which is 0 for any."""
        self.address = ""
        self.bell = Bell()  # ends a wait in `receive`
        self._epoll = select.epoll()
        self._epoll.register(self.bell.fd, select.EPOLLIN)
        self._by_peer: dict[str, _Connection] = {}
        self._by_fd: dict[int, _Connection] = {}
        self._names = map(str, itertools.count(1))
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._listener: socket.socket | None = None
        if port is not None:
            try:
                self._listener = socket.create_server((host, port), family=_family(host), backlog=socket.SOMAXCONN)
            except OSError as error:
                self.close()
                raise Unavailable(f"cannot listen on {addresses.join(host, port)}: {error.strerror}") from None
            self._listener.setblocking(False)
            self._epoll.register(self._listener, select.EPOLLIN)
            self.address = addresses.join(host, self._listener.getsockname()[1])

    def check_peer(self, peer: str) -> None:
        addresses.parse(peer, only_loopback=True)

    def send(self, peer: str, data: bytes) -> None:
        if peer not in self._by_peer and self._listener is None:
            self._dial(peer)
        if (connection := self._by_peer.get(peer)) is not None and len(connection.unsent) <= MAX_UNSENT_BYTES:
            connection.unsent += _LENGTH.pack(len(data)) + data
            self._flush(connection)

    def receive(self, wait_s: float = 0) -> list[tuple[str, bytes]]:
        messages: list[tuple[str, bytes]] = []
        for _ in range(_MAX_ROUNDS):
            if not (ready := self._epoll.poll(wait_s)):
                break
            wait_s = 0
            for fd, events in ready:
                if (connection := self._by_fd.get(fd)) is not None:
                    if events & select.EPOLLOUT:
                        self._flush(connection)
                    if events != select.EPOLLOUT and not self._read(connection, messages):
                        self.forget(connection.peer)
                elif fd == self.bell.fd:
                    self.bell.clear()
                elif self._listener is not None:
                    with contextlib.suppress(OSError):  # such as having no descriptor left; the peer goes on asking
                        self._add(next(self._names), self._listener.accept()[0])
        return messages

    def forget(self, peer: str) -> None:
        if (connection := self._by_peer.pop(peer, None)) is not None:
            del self._by_fd[connection.socket.fileno()]
            self._epoll.unregister(connection.socket)
            connection.socket.close()

    def close(self) -> None:
        for peer in list(self._by_peer):
            self.forget(peer)
        if self._listener is not None:
            self._listener.close()
        self._epoll.close()
        self.bell.close()

    def _dial(self, peer: str) -> None:
        host, port = addresses.parse(peer, only_loopback=True)
        with contextlib.suppress(OSError):  # the protocol sends again, and that dials afresh
            self._add(peer, socket.socket(_family(host))).connect_ex((host, port))

    def _add(self, peer: str, link: socket.socket) -> socket.socket:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._epoll.register(link, select.EPOLLIN)
        self._by_peer[peer] = self._by_fd[link.fileno()] = _Connection(peer, link)
        return link

    def _flush(self, connection: _Connection) -> None:
        try:
            del connection.unsent[: connection.socket.send(connection.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # the peer's last messages may be waiting, so it is `receive` that drops the connection
            connection.unsent.clear()
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_WR)  # part of a message may have gone, so none can follow
        if connection.awaits_room != bool(connection.unsent):
            connection.awaits_room = not connection.awaits_room
            self._epoll.modify(connection.socket, select.EPOLLIN | (select.EPOLLOUT if connection.unsent else 0))

    def _read(self, connection: _Connection, messages: list[tuple[str, bytes]]) -> bool:
        """Whether the connection is of any more use."""
        try:
            num_bytes = connection.socket.recv_into(self._buffer)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        unread = connection.unread
        unread += self._buffer[:num_bytes]
        while len(unread) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(unread)
            if length > MAX_MESSAGE_BYTES:
                return False
            if len(unread) < (end := _LENGTH.size + length):
                break
            messages.append((connection.peer, bytes(unread[_LENGTH.size : end])))
            del unread[:end]
        return num_bytes > 0


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
