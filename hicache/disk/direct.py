"""Reads that pass the page cache by, so that several threads can keep a drive busy.

They land in a buffer of huge pages, and are copied from there. A pool's own memory need not be aligned, and is mostly
scattered in pieces of 4 KiB, for each of which a drive or hypervisor would need a descriptor.
"""

import os
import threading
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hicache.checksum import Pieces
from hicache.disk.files import Slots
from kvcache import CopyPlan
from kvcache.geometry import Offsets
from kvcache.host import PrivateMemory
from kvcache.native import execute

MAX_GAP_BYTES = 64 << 10  # reading through a gap this long costs about as much as another call
_BLOCK_BYTES = 4096


class DirectFile:
    """The file of `fd` again. Raises `OSError` if its file system has no direct I/O."""

    def __init__(self, fd: int, blocks: Pieces) -> None:
        self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
        self._blocks, self._thread = blocks, threading.local()
        self._in_page = blocks.sizes.cumsum() - blocks.sizes

    def fill(self, slots: Slots, offsets: Offsets) -> bool:
        """Read these ascending slots. After any error or short read, it leaves the pool alone and returns False."""
        size = self._blocks.page_bytes
        starts = slots * size
        breaks = (starts[1:] - starts[:-1] > size + MAX_GAP_BYTES).nonzero()[0] + 1
        spans, used = [], 0
        for first, stop in pairwise([0, *breaks.tolist(), len(slots)]):
            position = starts.item(first) // _BLOCK_BYTES * _BLOCK_BYTES
            needed = starts.item(stop - 1) + size - position
            starts[first:stop] += used - position  # from now on, where they are in the buffer
            spans.append((position, used, used + needed))
            used += needed + -needed % _BLOCK_BYTES
        try:
            buffer = self._buffer(used)
            for position, start, end in spans:
                if start + os.preadv(self._fd, [buffer[start : end + -end % _BLOCK_BYTES].data], position) < end:
                    return False
        except OSError:
            return False
        sources, lengths = starts[:, None] + self._in_page, np.tile(self._blocks.sizes, len(slots))
        execute(CopyPlan(sources.ravel(), offsets.ravel(), lengths), buffer, self._blocks.array)
        return True

    def close(self) -> None:
        os.close(self._fd)

    def _buffer(self, num_bytes: int) -> NDArray[np.uint8]:
        """The calling thread's own, with room to spare, since batches differ."""
        buffer: NDArray[np.uint8] | None = getattr(self._thread, "buffer", None)
        if buffer is None or len(buffer) < num_bytes:
            buffer = self._thread.buffer = PrivateMemory(2 * num_bytes).array
        return buffer
