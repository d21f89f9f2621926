"""The host tier: a larger pool in host memory that keeps a copy of what the device pool publishes."""

from dataclasses import dataclass, replace

from hicache.loader import Loader
from kvcache import Fence, InvalidState, Ledger, Pool, Route, Stats, all_of
from kvcache.allocator import Allocator
from kvcache.chain import Chain
from kvcache.checks import integer
from kvcache.key import Key
from kvcache.ledger import MAX_PAGES, Pages


@dataclass(frozen=True)
class _Attachment:
    device_pool: Pool
    device_ledger: Ledger
    pool: Pool
    allocator: Allocator
    loader: Loader
    write_back: Route


class HostTier:
    """Pass it to `KVCache(tier=...)`. Host pages have the same index, eviction and fences as device pages."""

    name = "host"

    def __init__(self, num_pages: int) -> None:
        self.num_pages = integer(num_pages, "num_pages", 1, MAX_PAGES)
        self._attachment: _Attachment | None = None

    def attach(self, pool: Pool, ledger: Ledger) -> None:
        if self._attachment is not None:
            raise InvalidState("a host tier serves one cache")
        geometry = replace(pool.geometry, num_pages=self.num_pages, page_first=True)
        host_pool = Pool(geometry, pool.device.allocate_host(geometry), pool.device)
        # One watcher for both pools, so that whoever polls the device's fences also polls the host's.
        allocator = Allocator(self.num_pages, geometry.page_size, ledger.watcher)
        self._attachment = _Attachment(
            pool, ledger, host_pool, allocator, Loader(host_pool, pool), Route(pool.geometry, geometry)
        )

    def match(self, key: Key, limit: int) -> int:
        return self._attached.allocator.index.find(key, limit)[1]

    def load(self, key: Key, start: int, pages: Pages) -> list[Fence]:
        at = self._attached
        node, stop = at.allocator.index.find(key, start + len(pages))
        if stop != start + len(pages):
            raise InvalidState("only pages that the tier has just matched can be loaded")
        stopped = Fence()
        at.device_ledger.hold(pages, until=stopped)
        source = Chain(at.allocator, key, node, stop, stop)
        events = at.loader.load(source.pages[start:], pages)
        loaded = all_of(events)

        def end() -> None:
            if loaded.failed:  # the fault may be in the host copy, so the next request recomputes
                at.allocator.index.drop(key, start)
            stopped.succeed()

        at.device_ledger.watcher.watch(loaded, end)
        source.close(loaded)
        return events

    def store(self, key: Key, pages: Pages) -> Fence | None:
        at = self._attached
        node, start = at.allocator.index.find(key, len(pages))
        stop = min(len(pages), start + at.allocator.available(len(pages) - start, node, start))
        if stop == start:
            return None
        stopped = Fence()
        at.device_ledger.hold(pages[start:stop], until=stopped)
        copy = Chain(at.allocator, key, node, start, stop)
        plan = at.write_back.plan(pages[start:stop], copy.pages[start:])
        stored = at.pool.device.write_back.copy(plan, at.device_pool.memory, at.pool.memory)
        copy.commit_copy(stop, stored)
        copy.close(None)
        at.device_ledger.watcher.watch(stored, stopped.succeed)
        return stopped

    def discard(self, key: Key) -> None:
        self._attached.allocator.discard(key)

    def invalidate(self) -> None:
        self._attached.allocator.index.clear()

    def stats(self) -> Stats:
        """The host pages, as of the cache's last call."""
        return self._attached.allocator.stats()

    @property
    def _attached(self) -> _Attachment:
        if self._attachment is None:
            raise InvalidState("this tier has no cache yet: pass it to KVCache(tier=...)")
        return self._attachment
