"""What the host tier needs from the storage below it. One contract suite runs over every implementation.

A store maps 32-byte keys to whole pages, and knows nothing of tokens. It also keeps a random salt for each
first page. Every key under that page depends on the salt, so dropping it cuts off the whole subtree for good,
on every machine, without listing it.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from kvcache import Fence, KVFenceError, Pool
from kvcache.fence import follow
from kvcache.ledger import Pages

KEY_BYTES = 32
SALT_BYTES = 16


class StoreError(KVFenceError):
    """The store is full, failing or out of reach. It costs hits, and nothing else."""


class Lane(Protocol):
    """Runs blocking work in order, off the scheduler's thread. Work that raises fails only its own fence."""

    def submit(self, work: Callable[[], object]) -> Fence: ...

    def close(self) -> None:
        """Finish the queued work."""


class ThreadLane:
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, f"kvfence-{name}")

    def submit(self, work: Callable[[], object]) -> Fence:
        return follow(self._executor.submit(work))

    def close(self) -> None:
        self._executor.shutdown()


class Store(ABC):
    """Its methods block, and run on up to three lanes at once. Any but `open` and `close` may raise `StoreError`.

    When one returns or raises, it has stopped touching the pool for good.
    """

    name: str
    local: bool  # if so, `salt(create=False)` and `present` neither do nor wait for I/O, so a scheduler may call them

    @abstractmethod
    def open(self, pool: Pool, owner: str) -> None:
        """`pool` is page-first host memory. `owner` names the model, layout, shard and page size, but no weights."""

    @abstractmethod
    def salt(self, first_page: bytes, create: bool) -> bytes | None:
        """The salt under this name. If there is none, either None or a new one, the same for all who ask."""

    @abstractmethod
    def drop_salt(self, first_page: bytes) -> None:
        """Once this returns, that salt is gone, even after a crash."""

    @abstractmethod
    def present(self, keys: Sequence[bytes]) -> list[bool]:
        """A hint, which changes nothing."""

    @abstractmethod
    def read(self, keys: Sequence[bytes], pages: Pages) -> tuple[int, str | None]:
        """Fill `pages`. Returns how many leading ones are whole and verified, and why the next is not.

        The reason is "absent", "damaged" or "error". A damaged page is forgotten, so that it can be written again.
        """

    @abstractmethod
    def write(self, keys: Sequence[bytes], pages: Pages) -> int:
        """Keep a whole prefix, evicting its end before its start. Returns how many pages were not there already."""

    @abstractmethod
    def close(self) -> None: ...

    def lane(self, name: str) -> Lane:
        return ThreadLane(f"{self.name}-{name}")


def page_keys(salt: bytes, names: Sequence[bytes]) -> list[bytes]:
    return [hashlib.sha256(salt + name).digest() for name in names]
