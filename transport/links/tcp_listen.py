"""The TCP link's listener. One thread reads every greeting, and only an accepted session gets a thread of its own."""

import hmac
import logging
import secrets
import select
import socket
import threading
import time
from typing import Any

from transport.errors import LinkError
from transport.links import tcp_frames as frames
from transport.links.tcp_receive import TcpInbound

log = logging.getLogger("kvfence")

MAX_STRANGERS = 64  # connections that have yet to show the token
MAX_UNCLAIMED = 256  # connections that have, and whose session has yet to be accepted
MAX_SESSIONS = 1024
GREETING_TIMEOUT_S = 10.0
_ACCEPT_RETRY_S = 0.1


class Listener:
    def __init__(self, family: socket.AddressFamily, address: tuple[Any, ...]) -> None:
        self.token = secrets.token_bytes(frames.KEY_BYTES)
        self._socket = socket.create_server(address, family=family, backlog=MAX_SESSIONS)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._closing = threading.Event()
        self._lock = threading.Lock()
        # All three are oldest first.
        self._sessions: dict[bytes, TcpInbound] = {}
        self._unclaimed: dict[bytes, socket.socket] = {}
        self._strangers: dict[int, tuple[socket.socket, bytearray, float]] = {}
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._thread = threading.Thread(target=self._run, name="kvfence-tcp-listen", daemon=True)
        self._thread.start()

    def expect(self, key: bytes, inbound: TcpInbound) -> None:
        """The session's connection may have come already, or may come later."""
        with self._lock:
            if key in self._sessions:
                raise LinkError("this TCP session has been accepted before")
            # An ended session is kept until its place is needed, so that its late connection is turned away.
            if len(self._sessions) >= MAX_SESSIONS:
                ended = next((old for old, session in self._sessions.items() if _has_ended(session)), None)
                if ended is None:
                    raise LinkError(f"the TCP link already receives from {MAX_SESSIONS} sessions")
                del self._sessions[ended]
            self._sessions[key] = inbound
            if (connection := self._unclaimed.pop(key, None)) is not None:
                inbound.attach(connection)

    def close(self) -> None:
        self._closing.set()
        frames.hang_up(self._socket)
        self._thread.join()
        self._socket.close()
        for connection in (*self._unclaimed.values(), *(stranger[0] for stranger in self._strangers.values())):
            connection.close()
        for session in self._sessions.values():
            session.close()
        for session in self._sessions.values():
            if session.thread is not None:
                session.thread.join()

    def _run(self) -> None:
        while not self._closing.is_set():
            ready = {fd for fd, _ in self._poll.poll(1000 if self._strangers else None)}
            for fd, (_, _, deadline) in list(self._strangers.items()):
                if fd in ready:
                    self._read_greeting(fd)
                elif time.monotonic() > deadline:
                    self._forget(fd).close()
            if self._socket.fileno() in ready:
                self._accept()  # one at a time, so that a flood cannot push out a greeting that has arrived

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # such as having no descriptor left
            log.debug("the TCP link could not accept a connection: %s", error)
            self._closing.wait(_ACCEPT_RETRY_S)
            return
        if len(self._strangers) >= MAX_STRANGERS:
            self._forget(next(iter(self._strangers))).close()
        connection.setblocking(False)
        self._strangers[connection.fileno()] = connection, bytearray(), time.monotonic() + GREETING_TIMEOUT_S
        self._poll.register(connection, select.POLLIN)

    def _read_greeting(self, fd: int) -> None:
        connection, greeting, _ = self._strangers[fd]
        try:
            more = connection.recv(frames.GREETING.size - len(greeting))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        greeting += more
        if more and len(greeting) < frames.GREETING.size:
            return
        self._forget(fd)
        if more:
            magic, token, key = frames.GREETING.unpack(greeting)
            if magic == frames.MAGIC and hmac.compare_digest(token, self.token):
                self._admit(key, connection)
                return
        connection.close()

    def _admit(self, key: bytes, connection: socket.socket) -> None:
        with self._lock:
            if key in self._sessions:
                self._sessions[key].attach(connection)
            elif self._unclaimed.setdefault(key, connection) is not connection:
                connection.close()
            elif len(self._unclaimed) > MAX_UNCLAIMED:
                self._unclaimed.pop(next(iter(self._unclaimed))).close()

    def _forget(self, fd: int) -> socket.socket:
        self._poll.unregister(fd)
        return self._strangers.pop(fd)[0]


def _has_ended(session: TcpInbound) -> bool:
    return session.broken and not (session.thread is not None and session.thread.is_alive())
