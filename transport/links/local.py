"""For links within one machine: mapping a peer's memory, and proof that a peer has stopped writing.

A mapping cannot be taken away from another process. So the proof is that the sender has said in shared
memory that it is finished, or that the kernel says its process has exited.
"""

import mmap
import os
import re
import select
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from kvcache import CopyPlan, Fence, InvalidState, all_of
from kvcache.fence import PolledFence, stopped_fence
from kvcache.host import HostMemory
from kvcache.linux import pidfd_open
from transport.errors import LinkError
from transport.link import Extents, Writer
from transport.links.wire import pack, unpack


class MemoryName(msgspec.Struct, array_like=True):
    pid: int
    fd: int
    name: str


def describe(memory: HostMemory) -> bytes:
    return pack(MemoryName(os.getpid(), memory.fd, memory.name))


class PeerMemory:
    """A `HostMemory` of another process of the same user, mapped here."""

    gpu = None

    def __init__(self, description: bytes) -> None:
        where = unpack(description, MemoryName)
        if not re.fullmatch("kvfence-[0-9a-f]{32}", where.name):
            raise LinkError("the peer named memory that is not a kvfence pool")
        try:
            # The pidfd comes first. Finding the random name afterwards shows that it is of the right process.
            pidfd = pidfd_open(where.pid)
            weakref.finalize(self, os.close, pidfd)
            path_fd = os.open(f"/proc/{where.pid}/fd/{where.fd}", os.O_PATH)  # opens nothing until it is checked
            try:
                if os.readlink(f"/proc/self/fd/{path_fd}") != f"/memfd:{where.name} (deleted)":
                    raise FileNotFoundError("that descriptor is another file")
                with open(f"/proc/self/fd/{path_fd}", "r+b") as file:
                    self.array = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            finally:
                os.close(path_fd)
        except (OSError, OverflowError, ValueError) as error:
            raise LinkError(f"the peer is not a process of this user, machine and PID namespace ({error})") from None
        self.pid = where.pid
        self.address: int = self.array.ctypes.data
        self._exit = select.poll()
        self._exit.register(pidfd, select.POLLIN)

    def exited(self) -> bool:
        """A pidfd becomes readable only when the process's last thread has gone."""
        return any(events & select.POLLIN for _, events in self._exit.poll(0))


class Beacon:
    """The sender's flag for one session."""

    def __init__(self) -> None:
        self._memory = HostMemory(1)
        self.description = describe(self._memory)

    def mark_finished(self) -> None:
        """Only once every write has landed and none can start."""
        self._memory.array[0] = 1


class LocalInbound:
    """A session's receiving end, and each of its windows: there is nothing to set up for one grant."""

    ticket = b""

    def __init__(self, beacon: bytes, exit_is_proof: bool = True) -> None:
        self._exit_is_proof = exit_is_proof
        self._beacon = PeerMemory(beacon)
        if len(self._beacon.array) != 1:  # the first byte of a pool would pass for the flag
            raise LinkError("the peer named memory that is not a beacon")

    @property
    def broken(self) -> bool:
        return bool(self._beacon.array[0]) or self._beacon.exited()

    def open(self, extents: Callable[[], Extents]) -> "LocalInbound":
        return self

    def answer(self, dial: bytes) -> None:
        pass

    def landed(self) -> Fence:
        return stopped_fence()

    def revoke(self) -> Fence:
        return PolledFence(lambda: bool(self._beacon.array[0]) or (self._exit_is_proof and self._beacon.exited()))

    def close(self) -> None:
        pass


class LocalOutbound(ABC):
    """A session's sending end."""

    def __init__(self, peer: PeerMemory) -> None:
        self._peer = peer
        self._beacon = Beacon()
        self.description = self._beacon.description
        self.closed = False
        self.on_close: Callable[[LocalOutbound], object] = lambda outbound: None

    @property
    def broken(self) -> bool:
        return self.closed or self._peer.exited()

    @abstractmethod
    def _copy(self, plan: CopyPlan) -> Fence: ...

    @abstractmethod
    def _drain(self, beacon: Beacon) -> None:
        """Mark the beacon once every copy has stopped. Do not wait for that here."""

    def dial(self, ticket: bytes) -> None:
        return None

    def open(self, ticket: bytes) -> Writer:
        if ticket != LocalInbound.ticket:
            raise LinkError("the peer sent a malformed ticket")
        return _Writer(self)

    def write(self, plan: CopyPlan) -> Fence:
        if self.closed:  # the receiver takes the beacon to mean that no write can start
            return stopped_fence(LinkError("this session is closed"))
        return self._copy(plan)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.on_close(self)
            self._drain(self._beacon)


class _Writer:
    def __init__(self, outbound: LocalOutbound) -> None:
        self._outbound = outbound
        self._writes: list[Fence] = []

    def write(self, plan: CopyPlan) -> Fence:
        self._writes.append(self._outbound.write(plan))
        return self._writes[-1]

    def finish(self) -> Fence:
        return all_of(self._writes)

    def close(self) -> None:
        pass


Out = TypeVar("Out", bound=LocalOutbound)


class Sessions:
    """A link's sending ends. Closing the link closes them, or their receivers would wait for this process to exit."""

    def __init__(self) -> None:
        self._open: list[LocalOutbound] = []
        self.closed = False

    def start(self, connect: Callable[[], Out]) -> Out:
        if self.closed:
            raise InvalidState("this link is closed")
        outbound = connect()
        outbound.on_close = self._open.remove
        self._open.append(outbound)
        return outbound

    def close(self) -> None:
        self.closed = True
        for outbound in list(self._open):
            outbound.close()
