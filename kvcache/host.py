"""The host device: memory that another process can map, and streams that are real threads."""

import logging
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Self

import numpy as np

from kvcache.device import Memory
from kvcache.errors import InvalidArgument, InvalidState, RankLost
from kvcache.fence import Fence
from kvcache.geometry import Geometry, Offsets
from kvcache.linux import memfd_create
from kvcache.native import checksum, execute, require
from kvcache.plan import CopyPlan

log = logging.getLogger("kvfence")

_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14  # which a Python built for an old C library lacks


class HostMemory:
    """An anonymous file: private to its user, and gone with the last process that maps it."""

    gpu = None

    def __init__(self, num_bytes: int) -> None:
        self.name = f"kvfence-{secrets.token_hex(16)}"
        self.fd = memfd_create(self.name)
        weakref.finalize(self, os.close, self.fd)
        os.fchmod(self.fd, 0o600)
        os.ftruncate(self.fd, num_bytes)
        self.array = np.frombuffer(mmap.mmap(self.fd, num_bytes), np.uint8)
        self.address: int = self.array.ctypes.data


class PrivateMemory:
    """For this process alone, which lets it have huge pages: scattered copies then miss the TLB far less."""

    gpu = None

    def __init__(self, num_bytes: int) -> None:
        whole = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        with suppress(OSError):  # the kernel may have none
            whole.madvise(_MADV_HUGEPAGE)
        array = np.frombuffer(whole, np.uint8)
        self.array = array[-array.ctypes.data % _HUGE_PAGE_BYTES :][:num_bytes]
        self.address: int = self.array.ctypes.data


class _HostEvent(Fence):
    __slots__ = ()


_Work = tuple[Callable[[], object], _HostEvent, bool]


class HostStream:
    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._last = _HostEvent()
        self._last.succeed()
        self.thread = threading.Thread(target=_run, args=(self._queue,), name=f"kvfence-{name}", daemon=True)
        self.thread.start()
        self._stop = weakref.finalize(self, self._queue.put, None)

    def launch(self, kernel: Callable[[], object]) -> Fence:
        return self._queue_work(kernel, is_kernel=True)

    def copy(self, plan: CopyPlan, src: Memory, dst: Memory) -> Fence:
        return self._queue_work(partial(execute, plan, src.array, dst.array), is_kernel=False)

    def copy_each(self, plans: Sequence[CopyPlan], src: Memory, dst: Memory) -> list[Fence]:
        return [self.copy(plan, src, dst) for plan in plans]

    def checksum(self, memory: Memory, offsets: Offsets, lengths: Offsets, out: list[int]) -> Fence:
        return self._queue_work(lambda: out.append(checksum(memory.array, offsets, lengths)), is_kernel=False)

    def record(self) -> Fence:
        return self._last

    def wait(self, event: Fence) -> None:
        if not isinstance(event, _HostEvent):
            raise InvalidArgument("a stream can wait only for an event recorded on its own device")
        if event.pending:
            self.launch(event.wait)

    def close(self) -> None:
        """Finish the queued work, and end the thread."""
        self._stop()
        self.thread.join()

    def _queue_work(self, work: Callable[[], object], is_kernel: bool) -> Fence:
        if not self._stop.alive:
            raise InvalidState("this stream is closed")
        self._last = event = _HostEvent()
        self._queue.put((work, event, is_kernel))
        return event


def _run(queue: SimpleQueue[_Work | None]) -> None:
    kernel_error = None
    while (item := queue.get()) is not None:
        work, event, is_kernel = item
        error = kernel_error
        try:
            work()
        except BaseException as raised:
            if not isinstance(raised, RankLost):  # the scheduler's next call raises that
                log.exception("work on stream %s failed", threading.current_thread().name)
            error = error or raised
            if is_kernel:
                kernel_error = error
        del item, work  # an idle stream must not keep a pool alive
        if error is None:
            event.succeed()
        else:
            event.fail(error)


class HostDevice:
    def __init__(self) -> None:
        require()
        self.compute = HostStream("compute")
        self.load = HostStream("load")
        self.write_back = HostStream("write-back")

    def allocate(self, geometry: Geometry) -> HostMemory:
        return HostMemory(geometry.num_bytes)

    def allocate_host(self, geometry: Geometry) -> PrivateMemory:
        return PrivateMemory(geometry.num_bytes)

    def order_caller(self, arrays: bool = False) -> None:
        """CPU tensor operations run on the thread that calls them, so that thread has to wait."""
        if threading.current_thread() is self.compute.thread:
            raise InvalidState("a kernel cannot call the cache; KVCache.launch passes it its array")
        self.compute.record().wait()

    def close(self) -> None:
        for stream in (self.compute, self.load, self.write_back):
            stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
