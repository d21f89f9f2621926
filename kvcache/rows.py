"""Decoding sequences as rows of arrays, so that a step costs a few NumPy calls for the whole batch."""

import numpy as np
from numpy.typing import NDArray

from kvcache.key import TOKEN_BYTES, Key

Vector = NDArray[np.int64]


class Rows:
    """A row takes tokens without Python until it reaches its limit, the end of its page.

    The tokens wait in the row, and `flush` moves them to the sequence's key when anyone looks at it.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._spare: list[int] = []
        self._staged = np.zeros((0, page_size), np.int64)
        self._cursors = np.zeros((3, 0), np.int64)
        self._grow()

    def add(self, length: int) -> int:
        if not self._spare:
            self._grow()
        row = self._spare.pop()
        self.reset(row, length)
        return row

    def remove(self, row: int) -> None:
        self._spare.append(row)

    def reset(self, row: int, length: int) -> None:
        """The sequence has changed, so the row must be aimed before its next token."""
        self._length_at[row] = length
        self._limit_at[row] = 0

    def unaimed(self, rows: Vector) -> list[int]:
        """The places in `rows` of those that need `aim`."""
        places: list[int] = (self._length.take(rows) >= self._limit.take(rows)).nonzero()[0].tolist()
        return places

    def aim(self, row: int, page: int) -> None:
        """The row's next tokens go to `page`."""
        size = self._page_size
        start = self._length_at[row] // size * size
        self._limit_at[row] = start + size
        self._shift_at[row] = page * size - start

    def push(self, rows: Vector, tokens: Vector) -> Vector:
        """Add a token to each row, and return the slots."""
        positions = self._length.take(rows)
        self._staged[rows, positions % self._page_size] = tokens
        self._length[rows] = positions + 1
        return positions + self._shift.take(rows)

    def flush(self, row: int, key: Key) -> int:
        """Move the waiting tokens to `key`. Returns its new length, or 0 if none were waiting."""
        known, length = len(key.data) // TOKEN_BYTES, self._length_at[row]
        if known == length:
            return 0
        start = row * self._page_size + known % self._page_size
        key.data += self._staged_at[start : start + length - known]
        return length

    def _grow(self) -> None:
        old = len(self._staged)
        extra = max(old, 16)
        self._spare += range(old + extra - 1, old - 1, -1)
        self._staged = np.pad(self._staged, ((0, extra), (0, 0)))
        self._cursors = np.pad(self._cursors, ((0, 0), (0, extra)))
        self._length, self._limit, self._shift = self._cursors
        # One element of a memoryview is several times quicker to reach than one of an array.
        self._length_at, self._limit_at, self._shift_at = (cursor.data for cursor in self._cursors)
        self._staged_at = self._staged.ravel().data
