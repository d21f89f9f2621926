"""What a cache needs from the storage below it."""

from collections.abc import Sequence
from typing import Protocol

from kvcache.device import Pool
from kvcache.fence import Fence
from kvcache.key import Key
from kvcache.ledger import Ledger, Pages


class Tier(Protocol):
    """A tier sees only the pool and its ledger, so it serves an engine's own allocator as well."""

    @property
    def name(self) -> str: ...

    def attach(self, pool: Pool, ledger: Ledger) -> None: ...

    def match(self, key: Key, limit: int) -> int:
        """How many of the first `limit` pages can be loaded."""

    def load(self, key: Key, start: int, pages: Pages) -> Sequence[Fence]:
        """Fill `pages` with matched pages from `start` on. Gives each plane's event on the load stream."""

    def store(self, key: Key, pages: Pages) -> Fence | None:
        """Keep a copy of a prefix whose writes have succeeded. None if there is nothing to copy, or no room."""

    def discard(self, key: Key) -> None:
        """Forget the first page of `key` and all that follows it, stores in flight included."""

    def invalidate(self) -> None:
        """Forget everything, stores in flight included."""
