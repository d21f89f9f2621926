"""The live sequences of a cache, and the calls that act on many of them at once: all or nothing."""

from collections.abc import Callable, Iterable

import numpy as np

from kvcache.checks import Integers, integers
from kvcache.errors import InvalidArgument, InvalidType
from kvcache.key import TOKEN_BYTES
from kvcache.ledger import PAGE_ID, Pages, Run
from kvcache.rows import Rows, Vector
from kvcache.sequence import Sequence

_NO_ROWS: Vector = np.empty(0, np.int64)


class Batches:
    def __init__(self, page_size: int, allocate: Callable[[int, int], Run], notice: Callable[[], None]) -> None:
        """`allocate` takes a number of pages and the longest sequence's length, and may raise `OutOfPages`."""
        self.live: set[Sequence] = set()
        self.rows = Rows(page_size)
        self._page_size, self._allocate, self._notice = page_size, allocate, notice
        self._batch: list[Sequence] = []  # of the last step, since the next is usually the same
        self._batch_rows = _NO_ROWS

    def reserve(self, seqs: Iterable[Sequence], lengths: Integers) -> Vector:
        batch, stops = self.checked(seqs), integers(lengths, "lengths").tolist()
        if len(batch) != len(stops) or min(stops, default=0) < 0:
            raise InvalidArgument("lengths must hold one non-negative length for each sequence")
        self._notice()
        starts = [seq.reserved_tokens for seq in batch]
        self.grow(batch, stops)
        # Plain ranges, one for each page, since most reservations are a few tokens in one page.
        size, firsts, counts = self._page_size, [], []
        for seq, start, stop in zip(batch, starts, stops, strict=True):
            ids = seq._chain.ids
            while start < stop:
                count = min(stop - start, size - start % size)
                firsts.append(ids[start // size] * size + start % size)
                counts.append(count)
                start += count
        runs = np.array(counts, np.int64)
        slots: Vector = (np.array(firsts, np.int64) - runs.cumsum() + runs).repeat(runs)
        return slots + np.arange(len(slots))

    def step(self, seqs: Iterable[Sequence], tokens: Integers) -> Vector:
        batch, new = _listed(seqs), integers(tokens, "tokens")
        if len(batch) != len(new):
            raise InvalidArgument(f"{len(new)} tokens for {len(batch)} sequences")
        if batch != self._batch:
            self._set_batch(batch)
        self._notice()
        rows = self.rows
        if unaimed := [batch[place] for place in rows.unaimed(self._batch_rows)]:
            lengths, size = [len(seq._live().key.data) // TOKEN_BYTES + 1 for seq in unaimed], self._page_size
            self.grow(unaimed, lengths)
            for seq, length in zip(unaimed, lengths, strict=True):
                rows.aim(seq._row, seq._chain.ids[(length - 1) // size], (length - 1) % size)
        return rows.push(self._batch_rows, new)

    def block_table(self, seqs: Iterable[Sequence]) -> Pages:
        runs = [seq._chain.ids for seq in self.checked(seqs, distinct=False)]
        width = max(map(len, runs), default=0)
        table = np.zeros((len(runs), width), PAGE_ID)
        cells, start = table.ravel().data, 0
        for run in runs:
            cells[start : start + len(run)] = run
            start += width
        return table

    def grow(self, batch: list[Sequence], lengths: list[int]) -> None:
        size, short, needed = self._page_size, [], 0
        for seq, length in zip(batch, lengths, strict=True):
            if (count := -(-length // size) - len(seq._chain.ids)) > 0:
                short.append((seq._chain, needed, needed + count))
                needed += count
        if needed:
            pages = self._allocate(needed, max(lengths))
            for chain, start, stop in short:
                chain.ids += pages[start:stop]
        for seq, length in zip(batch, lengths, strict=True):
            if length > seq._num_reserved:
                seq._num_reserved = length

    def checked(self, seqs: Iterable[Sequence], distinct: bool = True) -> list[Sequence]:
        batch = _listed(seqs)
        try:
            all_live = self.live.issuperset(batch)
        except TypeError:  # a member is not even hashable
            all_live = False
        if not all_live:
            stray = next(seq for seq in batch if not isinstance(seq, Sequence) or seq not in self.live)
            if not isinstance(stray, Sequence):
                raise InvalidType(f"expected a Sequence, not {type(stray).__name__}")
            stray._live()
            raise InvalidArgument("this sequence belongs to another cache")
        if distinct and len(set(batch)) != len(batch):
            raise InvalidArgument("a sequence is in the batch twice")
        return batch

    def forget(self, seq: Sequence) -> None:
        self.live.remove(seq)
        if seq._row >= 0:
            self.rows.remove(seq._row)
            self._batch, self._batch_rows = [], _NO_ROWS

    def _set_batch(self, batch: list[Sequence]) -> None:
        batch = list(self.checked(batch))  # the caller may change its own list
        rows = [seq._row if seq._row >= 0 else self._add_row(seq) for seq in batch]
        self._batch, self._batch_rows = batch, integers(rows, "rows")

    def _add_row(self, seq: Sequence) -> int:
        seq._row = self.rows.add()
        return seq._row


def _listed(seqs: Iterable[Sequence]) -> list[Sequence]:
    if isinstance(seqs, list):
        return seqs
    try:
        members = iter(seqs)
    except TypeError:
        raise InvalidType(f"expected a list of sequences, not {type(seqs).__name__}") from None
    return list(members)
