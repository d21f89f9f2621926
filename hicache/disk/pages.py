"""The pages of a folder. Slot n of the data file holds the page that record n of the index names."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hicache.checksum import Pieces, num_leading, page_checksums
from hicache.disk.direct import MAX_GAP_BYTES, DirectFile
from hicache.disk.files import Slots, read_at, runs, shrink, write_at
from hicache.disk.table import RECORD, Index, Table
from hicache.store import StoreError
from kvcache.geometry import Offsets
from kvcache.linux import in_page_cache

log = logging.getLogger("kvfence")

MIN_BATCH_BYTES, MAX_BATCH_BYTES = 2 << 20, 8 << 20
MIN_DIRECT_BYTES = 256 << 10  # in one read
MAX_DIRECT_PAGE_BYTES = 32 << 20  # each thread keeps a buffer for a whole page
_MAX_THREADS = 8  # with the caller's
_WHOLE, _DAMAGED, _ERROR = range(3)
_Result = TypeVar("_Result")


class PageReader:
    """Without `direct`, every read goes through the page cache, where other readers of the file find it too."""

    def __init__(self, fd: int, table: Index, blocks: Pieces, direct: bool) -> None:
        self._fd, self._blocks, self._page_bytes = fd, blocks, blocks.page_bytes
        self.table = table
        self._unreadable: set[bytes] = set()  # in the last read that met an I/O error
        self._helpers = ThreadPoolExecutor(_MAX_THREADS - 1, "kvfence-disk")
        self._direct: DirectFile | None = None
        if direct and blocks.page_bytes <= MAX_DIRECT_PAGE_BYTES:
            with suppress(OSError):
                self._direct = DirectFile(fd, blocks)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # or asking the page cache would start a read-ahead

    def read(self, keys: Sequence[bytes], offsets: Offsets) -> tuple[int, str | None]:
        with self.table.reading(keys) as (slots, records):
            if not len(slots):
                return 0, "absent" if keys else None
            state = self._read(keys, slots, offsets, records["checksum"])
            self._forget_bad(keys, state)
        count = num_leading(state == _WHOLE)
        if count == len(slots):
            return count, None if count == len(keys) else "absent"
        return count, "damaged" if state[count] == _DAMAGED else "error"

    def close(self) -> None:
        self._helpers.shutdown()
        if self._direct is not None:
            self._direct.close()

    def _read(
        self, keys: Sequence[bytes], slots: Slots, offsets: Offsets, expected: NDArray[np.uint32]
    ) -> NDArray[np.int64]:
        """Each page's state. Threads take batches in the file's order, and check each while it is in their cache."""
        state, order = np.full(len(slots), _ERROR), slots.argsort(kind="stable")
        slots, offsets, blocks = slots[order], offsets[order], self._blocks
        batches = _batches(slots, self._page_bytes)
        direct, in_turn, num_threads = None, False, len(os.sched_getaffinity(0))
        if self._direct is None or len(slots) * self._page_bytes < MIN_DIRECT_BYTES:
            in_turn, num_threads = True, 2  # two reads at once would defeat the read-ahead
        elif not self._cached(slots):
            direct, num_threads = self._direct, _MAX_THREADS
        turn = threading.Lock() if in_turn else nullcontext()

        def take_batches() -> None:
            with suppress(Empty):
                while True:
                    with turn:
                        batch = batches.get_nowait()
                        if in_turn:
                            self._advise(slots[batch.stop if batch.start else 0 : 2 * batch.stop - batch.start])
                        landed = self._fill(slots[batch], offsets[batch], direct)
                    pages = order[batch]
                    found = page_checksums(
                        [keys[n] for n in pages.tolist()], blocks.array, offsets[batch], blocks.sizes
                    )
                    state[pages] = np.where((landed == _WHOLE) & (found != expected[pages]), _DAMAGED, landed)

        self._on_threads(take_batches, min(num_threads, batches.qsize(), _MAX_THREADS))
        return state

    def _on_threads(self, work: Callable[[], None], count: int) -> None:
        """This thread is one of them. However it ends, the others have stopped, since they touch the pool."""
        helpers: list[Future[None]] = []
        try:
            for _ in range(count - 1):
                helpers.append(self._submit(work))
            work()
        finally:
            started = wait([helper for helper in helpers if not helper.cancel()]).done
        for helper in started:
            helper.result()

    def _submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        """An executor that cannot start a thread raises but keeps the work, which must not touch the pool later."""
        accepted: Future[None] = Future()

        def once_accepted() -> _Result:
            accepted.result()
            return work()

        try:
            future = self._helpers.submit(once_accepted)
            accepted.set_result(None)
        except RuntimeError as error:
            raise StoreError(f"the disk tier cannot use its threads: {error}") from error
        finally:
            accepted.cancel()
        return future

    def _forget_bad(self, keys: Sequence[bytes], state: NDArray[np.int64]) -> None:
        """One I/O error may pass. After two in a row the page goes, or a bad sector would block its prefix for good."""
        damaged, unreadable = ({keys[n] for n in np.flatnonzero(state == bad).tolist()} for bad in (_DAMAGED, _ERROR))
        earlier = self._unreadable
        self.table.forget([*damaged, *unreadable & earlier])
        if unreadable or not earlier.isdisjoint(keys):
            self._unreadable = unreadable - earlier

    def _cached(self, slots: Slots) -> bool:
        """A guess from one byte. It is chosen at random, because asking brings its block into the page cache."""
        n, offset = divmod(secrets.randbelow(len(slots) * self._page_bytes), self._page_bytes)
        return in_page_cache(self._fd, int(slots[n]) * self._page_bytes + offset)

    def _fill(self, slots: Slots, offsets: Offsets, direct: DirectFile | None) -> NDArray[np.int64]:
        """Each page's state before its check. A direct read can fail in a gap, so only the page cache finds fault."""
        state = np.full(len(slots), _WHOLE)
        if direct is None or not direct.fill(slots, offsets):
            for run, views, position in self._extents(slots, offsets):
                try:
                    state[run[read_at(self._fd, views, position) // self._page_bytes :]] = _DAMAGED
                except OSError as error:
                    log.warning("the disk tier could not read %d pages: %s", len(run), error)
                    state[run] = _ERROR
        return state

    def _extents(self, slots: Slots, offsets: Offsets) -> Iterator[tuple[Slots, list[memoryview], int]]:
        memory, ends = self._blocks.array.data, offsets + self._blocks.sizes
        for run in runs(slots):
            spans = zip(offsets[run].ravel().tolist(), ends[run].ravel().tolist(), strict=True)
            yield run, [memory[start:end] for start, end in spans], int(slots[run[0]]) * self._page_bytes

    def _advise(self, slots: Slots) -> None:
        """Start reading scattered slots. The kernel reads ahead along a single run by itself, at less cost."""
        found = list(runs(slots))
        for run in found if len(found) > 1 else ():
            start, length = int(slots[run[0]]) * self._page_bytes, len(run) * self._page_bytes
            with suppress(OSError):
                os.posix_fadvise(self._fd, start, length, os.POSIX_FADV_WILLNEED)


class PageFile(PageReader):
    table: Table

    def __init__(self, fd: int, table: Table, capacity: int, blocks: Pieces, direct: bool) -> None:
        shrink(fd, capacity * blocks.page_bytes)  # after the index, so that no record outlives its slot
        super().__init__(fd, table, blocks, direct)

    def write(self, keys: Sequence[bytes], offsets: Offsets) -> int:
        """The file's record of a slot is erased before its page is touched, and written once the page is whole.

        So a killed process leaves no record of a torn page. Nothing is synced: a power cut can, and checksums catch it.
        """
        with self.table.writing(keys, self._allocate) as (missing, slots, no_space):
            self.table.flush()
            new_keys, offsets = [keys[n] for n in missing], offsets[missing]
            records = np.zeros(len(slots), RECORD)
            records["key"] = new_keys
            check = self._submit(lambda: page_checksums(new_keys, self._blocks.array, offsets, self._blocks.sizes))
            try:
                for _, views, position in self._extents(slots, offsets):
                    write_at(self._fd, views, position)
            finally:
                records["checksum"] = check.result()  # it reads the pool
            count = self.table.add(keys, slots, records)
            self.table.flush()
            if no_space is not None and not all(self.table.contains(keys)):
                raise no_space
        return count

    def _allocate(self, first: int, count: int) -> None:
        os.posix_fallocate(self._fd, first * self._page_bytes, count * self._page_bytes)


def _batches(slots: Slots, page_bytes: int) -> SimpleQueue[slice]:
    """Cuts ascending slots into about equal work. A gap counts too, so that scattered pages go to more threads."""
    gaps = np.minimum((slots[1:] - slots[:-1] - 1) * page_bytes, MAX_GAP_BYTES)
    before = np.append(0, gaps + page_bytes).cumsum()
    numbers = before // min(max(before[-1] // (2 * _MAX_THREADS), MIN_BATCH_BYTES), MAX_BATCH_BYTES)
    batches: SimpleQueue[slice] = SimpleQueue()
    for start, stop in pairwise([0, *((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist(), len(slots)]):
        batches.put(slice(start, stop))
    return batches
