"""The TCP link's sending end: for each session, one thread sends frames and another reads the verdicts.

A small write to an idle session is sent by its caller, as far as the socket takes it without waiting.
"""

import errno
import os
import secrets
import socket
import threading
from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache import CopyPlan, Fence, InvalidArgument, all_of, native
from transport.errors import LinkError
from transport.links import tcp_frames as frames
from transport.links.tcp_frames import Verdict

MAX_PENDING_WRITES = 1 << 16
MAX_DIRECT_BYTES = 512 << 10  # sending this much takes the caller about as long as handing it to the thread does
_MAX_DIRECT_FRAGMENTS = 256
_SYN_RETRIES = 3  # an address that does not answer fails after about 15 s


class TcpWriter:
    def __init__(self, outbound: "TcpOutbound", ticket: bytes) -> None:
        self._outbound = outbound
        self._fences: list[Fence] = []
        self.ticket = ticket
        self.error: Exception | None = None  # once set, no more of this writer's frames are sent

    def write(self, plan: CopyPlan) -> Fence:
        write = _Write(self, plan)
        self._fences.append(write.fence)
        self._outbound.submit(write)
        return write.fence

    def finish(self) -> Fence:
        return all_of(self._fences)

    def close(self) -> None:
        pass


@dataclass(slots=True)
class _Write:
    writer: TcpWriter
    plan: CopyPlan
    fence: Fence = field(default_factory=Fence)
    error: Exception | None = None
    # One for each unanswered frame, and one for the sending thread. A refusal can arrive while that thread
    # still reads the source, so a verdict alone never stops the fence.
    holds: int = 1
    rest: bytes | None = None  # what the caller left of a frame that it began to send

    def spoil(self, error: Exception) -> None:
        self.error = self.error or error
        self.writer.error = self.writer.error or error


class TcpOutbound:
    def __init__(self, source: NDArray[np.uint8], family: int, address: tuple[Any, ...], token: bytes) -> None:
        self.description = secrets.token_bytes(frames.KEY_BYTES)
        self._greeting = frames.GREETING.pack(frames.MAGIC, token, self.description)
        self._source, self._source_view = source, source.data
        self._greeted = False
        self._peer = f"{address[0]} port {address[1]}"
        self._queue: SimpleQueue[_Write | None] = SimpleQueue()
        self._unanswered: deque[_Write] = deque()
        self._lock = threading.Lock()
        self._num_pending = 0
        self._error: LinkError | None = None
        self._socket = _start_connecting(family, address)
        self.thread = threading.Thread(target=self._run, name="kvfence-tcp-send", daemon=True)
        self.thread.start()

    @property
    def broken(self) -> bool:
        return self._error is not None

    def dial(self, ticket: bytes) -> None:
        return None

    def open(self, ticket: bytes) -> TcpWriter:
        return TcpWriter(self, frames.checked_key(ticket, "ticket"))

    def close(self) -> None:
        self._end("this side closed it")

    def submit(self, write: _Write) -> None:
        with self._lock:
            if self._error is None and self._num_pending < MAX_PENDING_WRITES:
                self._num_pending += 1
                if not (self._num_pending == 1 and self._greeted and self._send_directly(write)):
                    self._queue.put(write)
                return
        error = self._error or LinkError(f"{MAX_PENDING_WRITES} writes are already waiting for {self._peer}")
        write.spoil(error)
        write.fence.fail(error)

    def _send_directly(self, write: _Write) -> bool:
        """True if nothing is left for the sending thread. The lock keeps the socket open, and any verdict back."""
        plan, source = write.plan, self._source_view
        if write.writer.error or not 0 < len(plan.src) == len(plan.dst) == len(plan.length) <= _MAX_DIRECT_FRAGMENTS:
            return False
        starts, lengths = plan.src.tolist(), plan.length.tolist()
        if (num_bytes := sum(lengths)) > MAX_DIRECT_BYTES or min(starts) < 0 or min(lengths) <= 0:
            return False
        vectors = [source[start : start + length] for start, length in zip(starts, lengths, strict=True)]
        if sum(map(len, vectors)) != num_bytes:  # out of bounds, which the thread reports
            return False
        head = frames.encode_head(write.writer.ticket, plan, num_bytes)
        self._unanswered.append(write)
        try:
            sent = self._socket.sendmsg([head, *vectors], (), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:  # if it lasts, the thread meets it too
            sent = 0
        if sent < len(head) + num_bytes:
            write.rest = b"".join([head, *vectors])[sent:]
            write.holds += 1
        return write.rest is None

    def _end(self, reason: object) -> LinkError:
        with self._lock:
            if self._error is None:
                self._error = LinkError(f"no TCP connection to {self._peer}: {reason}")
                frames.hang_up(self._socket)  # only here, so never after `_run` has closed it
                self._queue.put(None)  # behind every write, since `submit` takes no more
            return self._error

    def _release(self, write: _Write) -> None:
        with self._lock:
            write.holds -= 1
            if write.holds:
                return
            self._num_pending -= 1
        if write.error is None:
            write.fence.succeed()
        else:
            write.fence.fail(write.error)

    def _run(self) -> None:
        reader = threading.Thread(target=self._read_verdicts, name="kvfence-tcp-verdicts", daemon=True)
        try:
            self._socket.sendall(self._greeting, socket.MSG_NOSIGNAL)  # waits for the connection to open
            reader.start()
            self._greeted = True
        except (OSError, RuntimeError) as error:
            self._end(error)
        while (write := self._queue.get()) is not None:
            try:
                self._send(write)
            except Exception as error:  # part of a frame may have gone, so nothing can follow it
                write.spoil(self._end(error))
            self._release(write)
        if reader.is_alive():
            reader.join()
        self._socket.close()
        for write in self._unanswered:
            write.spoil(self._end("it ended"))
            self._release(write)
        self._unanswered.clear()

    def _send(self, write: _Write) -> None:
        if write.rest is not None:
            self._socket.sendall(write.rest, socket.MSG_NOSIGNAL)
            return
        plan, writer = write.plan, write.writer
        try:
            native.measure(self._source, plan.src, plan.length)
            if plan.dst.shape != plan.src.shape:
                raise InvalidArgument("a plan needs as many destinations as sources")
        except InvalidArgument as error:
            write.spoil(error)
            return
        for frame, num_bytes in frames.split(plan):
            if stop := writer.error or self._error:
                write.spoil(stop)
                return
            with self._lock:
                write.holds += 1
            self._unanswered.append(write)  # before the frame goes, and so before its verdict comes
            head = frames.encode_head(writer.ticket, frame, num_bytes)
            native.send(self._socket.fileno(), head, self._source, frame.src, frame.length)

    def _read_verdicts(self) -> None:
        try:
            while verdicts := self._socket.recv(4096):
                for verdict in map(Verdict, verdicts):
                    write = self._unanswered.popleft()
                    if verdict is not Verdict.APPLIED:
                        why = verdict.name.lower().replace("_", " ")
                        write.spoil(LinkError(f"the receiver refused a write: {why}"))
                    self._release(write)
            self._end("the receiver closed it")
        except (ValueError, IndexError):
            self._end("the receiver sent a malformed verdict")
        except OSError as error:
            self._end(error)


def _start_connecting(family: int, address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, _SYN_RETRIES)
        connection.setblocking(False)
        if (code := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        frames.tune(connection)
    except OSError:
        connection.close()
        raise
    return connection
