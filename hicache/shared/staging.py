"""The only memory that Mooncake is given. An error does not prove that a transfer stopped, so it spends a buffer."""

import logging
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hicache.store import StoreError

log = logging.getLogger("kvfence")


class Buffer:
    def __init__(self, num_bytes: int) -> None:
        self.array = np.frombuffer(mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE), np.uint8)
        self.registered = False


_spent: list[Buffer] = []  # outlives every tier: once unmapped, the address would go to something else


class Staging:
    def __init__(self, num_buffers: int, buffer_bytes: int) -> None:
        self.num_buffers, self.buffer_bytes = num_buffers, buffer_bytes
        self.num_spent = 0
        self._num_lent = 0
        self._idle: list[Buffer] = []
        self._lock = threading.Lock()

    @contextmanager
    def buffer(self) -> Iterator[Buffer]:
        """Mapped when first needed. If the block raises, the buffer is never reused or unmapped."""
        with self._lock:
            if self.num_spent + self._num_lent == self.num_buffers:
                raise StoreError(self._shortage())
            try:
                buffer = self._idle.pop() if self._idle else Buffer(self.buffer_bytes)
            except OSError as error:
                raise StoreError(f"the shared tier could not map a staging buffer: {error}") from None
            self._num_lent += 1
        try:
            yield buffer
        except BaseException:
            with self._lock:
                _spent.append(buffer)
                self._num_lent -= 1
                self.num_spent += 1
            log.log(logging.ERROR if self.num_spent == self.num_buffers else logging.WARNING, self._shortage())
            raise
        with self._lock:
            self._num_lent -= 1
            self._idle.append(buffer)

    def _shortage(self) -> str:
        return (
            f"failed transfers have spent {self.num_spent} of the shared tier's {self.num_buffers} staging buffers; "
            "with none left it misses until the process restarts"
        )
