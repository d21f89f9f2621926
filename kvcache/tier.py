"""What a cache needs from the storage below it, and what that storage counts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvcache.allocator import Allocator, Stats
from kvcache.device import Pool
from kvcache.fence import Fence
from kvcache.key import Key
from kvcache.ledger import Ledger, Pages


@dataclass(frozen=True)
class TierStats:
    """Totals since the cache was made, and for a pool in memory, its pages now."""

    hit_tokens: int
    missed_tokens: dict[str, int]  # by reason
    bytes_read: int
    bytes_written: int
    skipped_writes: dict[str, int]  # by reason
    waits: int  # loads from the host, or prefetches from a store
    wait_s: float  # from their start until the scheduler saw their end
    pages: Stats | None
    oldest_draining_s: float | None


@dataclass(slots=True)
class Counters:
    hit_tokens: int = 0
    missed_tokens: Counter[str] = field(default_factory=Counter)
    bytes_read: int = 0
    bytes_written: int = 0
    skipped_writes: Counter[str] = field(default_factory=Counter)
    waits: int = 0
    wait_s: float = 0.0

    def snapshot(self, pool: Allocator | None = None) -> TierStats:
        return TierStats(
            self.hit_tokens,
            dict(self.missed_tokens),
            self.bytes_read,
            self.bytes_written,
            dict(self.skipped_writes),
            self.waits,
            self.wait_s,
            pool.stats() if pool else None,
            pool.oldest_draining_s() if pool else None,
        )


class Prefetch(Protocol):
    @property
    def done(self) -> bool:
        """All that could be had by the deadline is in host memory, so it is time to acquire."""

    @property
    def hits(self) -> Mapping[str, int]:
        """The tokens that each store has supplied."""

    def cancel(self) -> None: ...


class Tier(Protocol):
    """A tier sees only the pool and its ledger, so it serves an engine's own allocator as well."""

    @property
    def name(self) -> str: ...

    @property
    def write_through(self) -> bool:
        """Whether it wants pages as they are published, or only as they near eviction."""

    def attach(self, pool: Pool, ledger: Ledger, model: str, weights_version: str) -> None: ...

    def match(self, key: Key, limit: int) -> int:
        """How many of the first `limit` pages can be loaded."""

    def peek(self, key: Key, start: int, limit: int) -> dict[str, int]:
        """How many more each store is known to have. They need a prefetch."""

    def load(self, key: Key, start: int, pages: Pages) -> Sequence[Fence]:
        """Fill `pages` with matched pages from `start` on. Gives each plane's event on the load stream."""

    def store(self, key: Key, pages: Pages) -> Fence | None:
        """Keep a copy of a prefix whose writes have succeeded. None if there is nothing to copy, or no room."""

    def pin(self, key: Key, pages: Pages, ttl_s: float) -> int:
        """Keep these leading pages, and any more of the key that it has, for a time. Returns how many, or 0."""

    def prefetch(self, key: Key, limit: int, timeout_s: float, notice: Callable[[], object]) -> Prefetch: ...

    def discard(self, key: Key, weights_version: str) -> None:
        """Forget the first page of `key` and all that follows it, copies in flight included.

        The version is the one that its pages were computed under. A store may have them from before an `invalidate`.
        """

    def invalidate(self, weights_version: str) -> None:
        """Match nothing of another version, copies in flight included."""

    def poll(self) -> None:
        """Act on deadlines. The ledger's watcher sees to the tier's fences."""

    def tier_stats(self) -> dict[str, TierStats]: ...
