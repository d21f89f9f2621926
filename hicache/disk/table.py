"""A file of keyed records, mirrored in memory, in order of use. One holds the index of pages, and one the salts."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice, repeat
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hicache.checksum import num_leading
from hicache.disk.changes import announce, announce_all
from hicache.disk.files import Slots, read_at, runs, shrink, write_at

# 64 bytes, so that no record straddles a sector. All zeros is a free slot.
RECORD = np.dtype(
    [
        ("key", "V32"),
        ("stamp", "<u8"),  # higher is more recently used
        ("checksum", "<u4"),
        ("parent", "<u4"),  # one more than the slot of the page before this one, or 0
        ("salt", "V16"),
    ]
)
Records = NDArray[np.void]
Valid = Callable[[Records], list[bool]]
Allocate = Callable[[int, int], None]  # backs new slots in another file, given the first and their number
MAX_UNORDERED = 1 << 16  # lookups wait while `_reorder` goes through them
_ABSURD_STAMP = 1 << 62
_PIN = np.int32(1)  # `ufunc.at` is many times slower if it has to cast


class Room(NamedTuple):
    missing: NDArray[np.intp]  # the position of each key that got a slot
    slots: Slots
    no_space: OSError | None  # why the files could not grow, in which case old records made room


class Index(Protocol):
    """What reading pages needs of a `Table`."""

    def reading(self, keys: Sequence[bytes]) -> AbstractContextManager[tuple[Slots, Records]]: ...

    def forget(self, keys: Sequence[bytes]) -> None: ...


class Table:
    """`_lock` guards the memory, and is never held across I/O.

    `_writing` makes writers of the file take turns, so that an old record cannot land on top of a newer one.
    Lookups and reads never take it.
    """

    def __init__(self, fd: int, changes_fd: int | None, capacity: int, valid: Valid | None = None) -> None:
        self._fd, self._changes_fd = fd, changes_fd
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._records = np.zeros(capacity, RECORD)
        self._pins = np.zeros(capacity, np.int32)
        self._live = np.zeros(capacity, np.bool_)
        self._dirty: set[int] = set()
        self._touched: list[int] = []  # since `_reorder`, so their stamps are above `_ordered`

        num_bytes = shrink(fd, self._records.nbytes)
        if changes_fd is not None:
            announce_all(changes_fd, capacity)
        read_at(fd, [self._records.view(np.uint8)[:num_bytes].data], 0)
        self._size = -(-num_bytes // RECORD.itemsize)
        self._slots = self._load(valid)  # the least recently used comes first
        self._free: list[int] = np.flatnonzero(~self._live[: self._size])[::-1].tolist()
        self._clock = self._ordered = int(self._records["stamp"][: self._size].max(initial=0))

    def _load(self, valid: Valid | None) -> OrderedDict[bytes, int]:
        records = self._records[: self._size]
        records["stamp"][records["stamp"] >= _ABSURD_STAMP] = 1
        used = np.flatnonzero(records.view(np.uint64).reshape(-1, RECORD.itemsize // 8).any(axis=1))
        kept = used if valid is None else used[np.array(valid(records[used]), np.bool_)]
        kept = kept[np.argsort(records["stamp"][kept], kind="stable")]
        keys, slots = records["key"][kept].tolist(), kept.tolist()
        found = OrderedDict(zip(keys, slots, strict=True))
        if len(found) < len(keys):  # of two records under one key, nothing says which is in force
            for key in {key for key, slot in zip(keys, slots, strict=True) if found[key] != slot}:
                del found[key]
            slots = list(found.values())
        self._live[slots] = True
        self._erase(used[~self._live[used]].tolist())
        return found

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        with self._lock:
            return [key in self._slots for key in keys]

    def salt(self, key: bytes) -> bytes | None:
        """Its record now counts as used."""
        with self._lock:
            if (slot := self._slots.get(key)) is None:
                return None
            _, stamp, _, _, salt = self._records.item(slot)
            if stamp != self._clock:
                self._touch(np.array([slot]))
            return bytes(salt)

    @contextmanager
    def reading(self, keys: Sequence[bytes]) -> Iterator[tuple[Slots, Records]]:
        """The leading keys that are here. Their slots go to no one else until the block ends."""
        with self._lock:
            found = self._find(keys)
            slots = found[: num_leading(found >= 0)]
            self._touch(slots)
            records = self._records.take(slots)
            np.add.at(self._pins, slots, _PIN)
        try:
            yield slots, records
        finally:
            self._unpin(slots)

    @contextmanager
    def writing(self, keys: Sequence[bytes], allocate: Allocate | None = None) -> Iterator[Room]:
        """Empty slots for the first missing keys. Those that are not added by the end of the block are free again."""
        with self._writing:
            no_space = self._grow(keys, allocate)
            with self._lock:
                found = self._find(keys[: self._size])
                held, missing = found[found >= 0], np.flatnonzero(found < 0)
                np.add.at(self._pins, held, _PIN)
                self._reorder()
                unpinned = (key for key, slot in self._slots.items() if not self._pins[slot])
                self._forget(list(islice(unpinned, max(len(missing) - len(self._free), 0))))
                taken = np.array(sorted(self._free.pop() for _ in missing[: len(self._free)]), np.int64)
                self._pins[taken] += 1
        try:
            yield Room(missing[: len(taken)], taken, no_space)
        finally:
            self._unpin(np.concatenate([held, taken]))

    def add(self, prefix: Sequence[bytes], slots: Slots, records: Records) -> int:
        """Fill slots from `writing`, and count `prefix` as used. Returns how many no other writer added first."""
        with self._lock:
            pairs = zip(records["key"].tolist(), slots.tolist(), strict=True)
            won = np.array([self._slots.setdefault(key, slot) == slot for key, slot in pairs], np.bool_)
            self._records[slots[won]] = records[won]
            self._live[slots[won]] = True
            self._link(prefix)
            return int(won.sum())

    def link(self, prefix: Sequence[bytes]) -> None:
        with self._lock:
            self._link(prefix)

    def forget(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._forget(keys)

    def flush(self, durably: bool = False) -> None:
        """Write every record that differs from the file's. After an `OSError`, the next call tries them again."""
        with self._writing:
            with self._lock:
                self._reorder()
                slots = np.fromiter(self._dirty, np.int64)
                records, self._dirty = self._records[slots], set()
            try:
                for run in runs(slots):
                    write_at(self._fd, [records[run].view(np.uint8).data], int(slots[run[0]]) * RECORD.itemsize)
                if self._changes_fd is not None:
                    announce(self._changes_fd, slots)
                if durably:
                    slots = np.arange(self._size)  # a failed sync may have dropped any earlier write as well
                    os.fdatasync(self._fd)
            except BaseException:
                with self._lock:
                    self._dirty.update(slots.tolist())
                raise

    def _grow(self, keys: Sequence[bytes], allocate: Allocate | None) -> OSError | None:
        """Space is allocated before its slot exists, so on a full disk the old slots can still be rewritten."""
        with self._lock:
            first = self._size
            count = min(sum(key not in self._slots for key in keys) - len(self._free), len(self._records) - first)
        if count > 0:
            try:
                if allocate is not None:
                    allocate(first, count)
                os.posix_fallocate(self._fd, first * RECORD.itemsize, count * RECORD.itemsize)
            except OSError as error:
                return error
            with self._lock:
                self._free += range(first, first + count)
                self._size += count
        return None

    def _find(self, keys: Sequence[bytes]) -> Slots:
        return np.fromiter(map(self._slots.get, keys, repeat(-1)), np.int64, len(keys))

    def _link(self, prefix: Sequence[bytes]) -> None:
        found = self._find(prefix)
        chain = found[found >= 0]
        self._records["parent"][chain[1:]] = chain[:-1] + 1
        self._touch(chain)

    def _touch(self, chain: Slots) -> None:
        """Make a chain the newest, and the pages before it newer still, so that a prefix outlives its suffix."""
        if not len(chain):
            return
        stamps, parents = self._records["stamp"], self._records["parent"]
        before = [int(chain[0])]
        # A true parent is newer than its child. Requiring that also ends the walk if the links are damaged.
        while 0 <= (parent := int(parents[before[-1]]) - 1) < self._size and stamps[parent] > stamps[before[-1]]:
            before.append(parent)
        order = np.concatenate([chain[:0:-1], before])
        self._touched += order[stamps[order] <= self._ordered].tolist()
        stamps[order] = np.arange(len(order)) + self._clock + 1
        self._clock += len(order)
        if len(self._touched) > MAX_UNORDERED:
            self._reorder()

    def _reorder(self) -> None:
        """Bring `_dirty` and the order of `_slots` up to date with the stamps. Only a writer needs them."""
        if not self._touched:
            return
        self._dirty.update(self._touched)
        slots, self._touched, self._ordered = np.array(self._touched), [], self._clock
        slots = slots[self._live[slots]]
        for key in self._records["key"][slots[self._records["stamp"][slots].argsort()]].tolist():
            self._slots.move_to_end(key)

    def _forget(self, keys: Sequence[bytes]) -> None:
        slots = [self._slots.pop(key) for key in keys if key in self._slots]
        self._erase(slots)
        self._free += [slot for slot in slots if not self._pins[slot]]

    def _erase(self, slots: list[int]) -> None:
        self._records[slots] = np.zeros(1, RECORD)
        self._live[slots] = False
        self._dirty.update(slots)

    def _unpin(self, slots: Slots) -> None:
        with self._lock:
            np.subtract.at(self._pins, slots, _PIN)
            self._free += set(slots[(self._pins[slots] == 0) & ~self._live[slots]].tolist())
