"""Files made of equal slots: vectored reads and writes of runs of them."""

import os
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
MAX_VECTORS = 1024  # IOV_MAX


def runs(slots: Slots) -> Iterator[NDArray[np.intp]]:
    """For each run of neighbouring slots, their positions in `slots`, in the file's order."""
    if len(slots):
        order = np.argsort(slots)
        breaks = np.flatnonzero(np.diff(slots[order]) != 1) + 1
        for start, stop in pairwise([0, *breaks.tolist(), len(slots)]):
            yield order[start:stop]


def read_at(fd: int, views: list[memoryview], position: int) -> int:
    """Returns the number of bytes read, which is short only where the file ends."""
    return _move(os.preadv, fd, views, position)


def write_at(fd: int, views: list[memoryview], position: int) -> None:
    if _move(os.pwritev, fd, views, position) < sum(map(len, views)):
        raise OSError("the disk accepted no more bytes")


def shrink(fd: int, max_bytes: int) -> int:
    """Returns the file's size afterwards."""
    size = os.fstat(fd).st_size
    if size > max_bytes:
        os.ftruncate(fd, max_bytes)
    return min(size, max_bytes)


def _move(call: Callable[[int, list[memoryview], int], int], fd: int, views: list[memoryview], position: int) -> int:
    moved, total = 0, sum(map(len, views))
    while views and (step := call(fd, views[:MAX_VECTORS], position + moved)):
        moved += step
        if moved == total:
            break
        whole = 0
        while step >= len(views[whole]):
            step -= len(views[whole])
            whole += 1
        views = [views[whole][step:], *views[whole + 1 :]]
    return moved
