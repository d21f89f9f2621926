"""Pages as blocks of host memory, and the checksum that the disk and shared tiers keep for each."""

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


def page_checksums(keys: Sequence[bytes], memory: NDArray[np.uint8], offsets: Offsets, page_bytes: int) -> Checksums:
    """For each page, zlib's CRC-32 of its key, continued from the CRC32C of its bytes. Stored pages depend on this.

    Covering the key makes a whole page that lies under another key fail too.
    """
    crcs = checksums(memory, offsets, np.full(len(offsets), page_bytes)).tolist()
    return np.array([zlib.crc32(key, crc) for key, crc in zip(keys, crcs, strict=True)], np.uint32)


def num_leading(flags: Sequence[bool] | NDArray[np.bool_]) -> int:
    return int(np.argmin(np.append(flags, False)))


def check_keys(keys: Sequence[bytes]) -> None:
    if not all(isinstance(key, bytes) and len(key) == KEY_BYTES for key in keys):
        raise InvalidArgument(f"a store's keys and names are {KEY_BYTES} bytes each")


class Blocks:
    """A page-first host pool, in which each page is one block."""

    def __init__(self, pool: Pool) -> None:
        if not pool.geometry.page_first or pool.memory.gpu is not None:
            raise InvalidArgument("a store needs a page-first pool in host memory")
        require()
        self._pool = pool
        self.array = pool.memory.array
        self.page_bytes = int(pool.geometry.strides[0])

    def offsets(self, keys: Sequence[bytes], pages: Pages) -> Offsets:
        """Check the arguments of a read or write, and say where its pages start."""
        check_keys(keys)
        found, last = integers(pages, "pages"), self._pool.geometry.num_pages
        if len(found) != len(keys):
            raise InvalidArgument(f"there are {len(keys)} keys for {len(found)} pages")
        if len(found) and not 0 <= found.min() <= found.max() <= last:
            raise InvalidArgument(f"pages must be from 0 to {last}")
        return found * self.page_bytes
