"""The TCP link's receiving end: for each session, one thread checks frames against grants and applies them.

That thread is the only writer of the pool. It names the window that it is about to fill under the session's
lock, and a revocation takes the window away under the same lock. So either the thread never starts, or the
revocation finds it, interrupts it, and succeeds when the thread is back from the receive call.
"""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvcache import Fence, InvalidArgument, native
from kvcache.fence import stopped_fence
from kvcache.geometry import Offsets
from transport.errors import BadMessage, LinkError
from transport.link import Extents
from transport.links import tcp_frames as frames
from transport.links.tcp_frames import Verdict

log = logging.getLogger("kvfence")
_SCRATCH_BYTES = 1 << 18


class TcpWindow:
    def __init__(self, inbound: "TcpInbound", extents: Callable[[], Extents]) -> None:
        self._inbound = inbound
        self._extents = extents
        self.ticket = secrets.token_bytes(frames.KEY_BYTES)
        self.revocation: Fence | None = None
        self.incomplete = False  # a frame was refused or cut short

    def answer(self, dial: bytes) -> None:
        pass

    def landed(self) -> Fence:
        """Each frame was applied before its verdict. The grant ends here, so that a late one changes nothing."""
        self.close()
        return stopped_fence(
            LinkError("the sender finished, but not all its bytes landed") if self.incomplete else None
        )

    def revoke(self) -> Fence:
        return self._inbound.revoke(self)

    def close(self) -> None:
        # This waits only if the sender is wrongly in mid-frame, and then for one system call that never sleeps.
        if (revocation := self.revoke()).pending:
            revocation.wait()

    def covers(self, offsets: Offsets, lengths: Offsets) -> bool:
        """Only for fragments that are known to lie within the pool."""
        run_starts, run_ends = self._runs
        starts, ends = _sorted_edges(offsets, lengths)
        return bool((ends <= run_ends[run_starts.searchsorted(starts, "right")]).all())

    @cached_property
    def _runs(self) -> tuple[Offsets, Offsets]:
        """Where each run of granted bytes starts, and where it ends. The ends follow a zero, for "before any run"."""
        try:
            starts, ends = _sorted_edges(*self._extents())
        except Exception:
            log.exception("a grant's extents could not be found, so it allows nothing")
            starts = ends = np.zeros(0, np.int64)
        gap = starts[1:] > ends[:-1]
        return np.concatenate((starts[:1], starts[1:][gap])), np.concatenate(([0], ends[:-1][gap], ends[-1:]))


class TcpInbound:
    def __init__(self, pool: NDArray[np.uint8]) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._windows: dict[bytes, TcpWindow] = {}
        self._filling: TcpWindow | None = None
        self._socket: socket.socket | None = None
        self._interrupt = -1
        self.thread: threading.Thread | None = None
        self.broken = False

    def open(self, extents: Callable[[], Extents]) -> TcpWindow:
        window = TcpWindow(self, extents)
        with self._lock:
            self._windows[window.ticket] = window
        return window

    def close(self) -> None:
        with self._lock:
            self.broken = True
            self._windows.clear()
            if self._socket is not None:
                frames.hang_up(self._socket)
                self._socket = None

    def revoke(self, window: TcpWindow) -> Fence:
        with self._lock:
            if window.revocation is not None:
                return window.revocation
            self._windows.pop(window.ticket, None)
            window.revocation = Fence()
            if self._filling is window:
                os.eventfd_write(self._interrupt, 1)
            else:
                window.revocation.succeed()
            return window.revocation

    def attach(self, connection: socket.socket) -> None:
        """Take over a connection that has greeted this session. A session has only one, ever."""
        with self._lock:
            if not self.broken and self.thread is None:
                thread = threading.Thread(target=self._run, args=(connection,), name="kvfence-tcp-receive", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    self.broken = True
                else:
                    self._socket, self.thread = connection, thread
                    return
        connection.close()

    def _run(self, connection: socket.socket) -> None:
        try:
            frames.tune(connection)
            self._interrupt = os.eventfd(0)
            while not self.broken:
                self._receive_frame(connection)
        except BadMessage as error:
            log.warning("closing a TCP connection: %s", error)
        except OSError as error:
            log.debug("a TCP connection ended: %s", error)
        finally:
            self.close()  # after which no other thread uses either descriptor
            connection.close()
            if self._interrupt >= 0:
                os.close(self._interrupt)

    def _receive_frame(self, connection: socket.socket) -> None:
        magic, ticket, count, num_bytes = frames.HEADER.unpack(_read(connection, frames.HEADER.size))
        if magic != frames.MAGIC or count > frames.MAX_FRAME_FRAGMENTS or num_bytes > frames.MAX_FRAME_BYTES:
            raise BadMessage("a frame's header is malformed or over the size limit")
        table = np.frombuffer(_read(connection, 16 * count), "<i8")
        offsets, lengths = table[:count], table[count:]
        received = 0
        if (window := self._windows.get(ticket)) is None:
            verdict = Verdict.GRANT_ENDED
        elif self._fits(offsets, lengths, num_bytes) and window.covers(offsets, lengths):
            received = self._fill(connection, window, offsets, lengths, num_bytes)
            verdict = Verdict.APPLIED if received == num_bytes else Verdict.GRANT_ENDED
        else:
            window.incomplete = True
            verdict = Verdict.OUTSIDE_THE_GRANT
        # The verdict goes ahead of the draining, so that the sender can drop the writer's other frames.
        connection.sendall(bytes([verdict]), socket.MSG_NOSIGNAL)
        for left in range(num_bytes - received, 0, -_SCRATCH_BYTES):
            _read(connection, min(left, _SCRATCH_BYTES))

    def _fits(self, offsets: Offsets, lengths: Offsets, num_bytes: int) -> bool:
        try:
            return native.measure(self._pool, offsets, lengths) == num_bytes
        except InvalidArgument:
            return False

    def _fill(
        self, connection: socket.socket, window: TcpWindow, offsets: Offsets, lengths: Offsets, num_bytes: int
    ) -> int:
        with self._lock:
            if window.ticket not in self._windows:
                return 0
            self._filling = window
        received = 0
        try:
            received = native.receive(connection.fileno(), self._interrupt, self._pool, offsets, lengths)
        finally:
            window.incomplete |= received < num_bytes
            with self._lock:
                self._filling = None
                revocation = window.revocation
            if revocation is not None:
                os.eventfd_read(self._interrupt)  # or it would stop the next frame, which is another window's
                revocation.succeed()
        return received


def _sorted_edges(offsets: Offsets, lengths: Offsets) -> tuple[Offsets, Offsets]:
    """Sorted apart, they cover the same bytes: a byte is covered if more extents have started by then than ended."""
    return np.sort(offsets), np.sort(offsets + lengths)


def _read(connection: socket.socket, num_bytes: int) -> bytes:
    data = b""
    while len(data) < num_bytes:
        if not (more := connection.recv(num_bytes - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("the sender closed it")
        data += more
    return data
