"""Where pages lie in host memory, and the checksum that the disk and shared tiers keep for each."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hicache.store import KEY_BYTES
from kvcache import InvalidArgument, Pool
from kvcache.checks import integers
from kvcache.geometry import Offsets
from kvcache.ledger import Pages
from kvcache.native import checksums, require

Checksums = NDArray[np.uint32]


def page_checksums(keys: Sequence[bytes], memory: NDArray[np.uint8], offsets: Offsets, sizes: Offsets) -> Checksums:
    """For each page, zlib's CRC-32 of its key, continued from the CRC32C of its bytes. Stored pages depend on this.

    `offsets` has a row for each page. If that has several pieces, the CRC32C of each but the first follows the key.
    Covering the key makes a whole page that lies under another key fail too.
    """
    crcs = checksums(memory, offsets.ravel(), np.tile(sizes, len(offsets))).reshape(offsets.shape)
    if len(sizes) > 1:
        keys = [key + rest.tobytes() for key, rest in zip(keys, crcs[:, 1:].astype("<u4"), strict=True)]
    return np.fromiter(map(zlib.crc32, keys, crcs[:, 0].tolist()), np.uint32, len(offsets))


def num_leading(flags: Sequence[bool] | NDArray[np.bool_]) -> int:
    count = bytes(flags).find(0)
    return len(flags) if count < 0 else count


def check_keys(keys: Sequence[bytes]) -> None:
    if not (set(map(type, keys)) <= {bytes} and set(map(len, keys)) <= {KEY_BYTES}):
        raise InvalidArgument(f"a store's keys and names are {KEY_BYTES} bytes each")


class Pieces:
    """Piece n of page p is the `sizes[n]` bytes of `array` at `bases[n] + p * strides[n]`, for p up to `last_page`.

    A store keeps a page's pieces end to end. Its checksum depends on `sizes`, so the store's owner must too.
    """

    def __init__(self, array: NDArray[np.uint8], bases: Offsets, strides: Offsets, sizes: Offsets, last_page: int):
        require()
        self.array, self.sizes, self.page_bytes = array, sizes, int(sizes.sum())
        self._bases, self._strides, self._last_page = bases, strides, last_page

    def offsets(self, keys: Sequence[bytes], pages: Pages) -> Offsets:
        """Check the arguments of a read or write, and say where its pieces start, in a row for each page."""
        check_keys(keys)
        found = integers(pages, "pages")
        if len(found) != len(keys):
            raise InvalidArgument(f"there are {len(keys)} keys for {len(found)} pages")
        if len(found) and not 0 <= found.min() <= found.max() <= self._last_page:
            raise InvalidArgument(f"pages must be from 0 to {self._last_page}")
        return self._bases + found[:, None] * self._strides


def pieces_of(pool: Pool) -> Pieces:
    """In one of kvfence's own host pools, each page is one piece."""
    if not pool.geometry.page_first or pool.memory.gpu is not None:
        raise InvalidArgument("a store needs a page-first pool in host memory")
    size = pool.geometry.strides[:1]
    return Pieces(pool.memory.array, np.zeros_like(size), size, size, pool.geometry.num_pages)
