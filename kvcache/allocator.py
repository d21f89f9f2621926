"""One pool's page accounting: the free list, the ledger, and eviction from the prefix index."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvcache.checks import integer
from kvcache.index import Node, PrefixIndex
from kvcache.key import TOKEN_BYTES, Key
from kvcache.ledger import MAX_PAGES, PAGE_ID, Ids, Ledger, Run
from kvcache.watcher import Watcher

if TYPE_CHECKING:
    from kvcache.chain import Chain


@dataclass(frozen=True)
class Stats:
    """Counts of pages, which add up to the pool."""

    free: int
    cached: int  # matchable, in no sequence, and evicted when room is needed
    held: int  # in a live sequence
    draining: int  # released, but an operation on them has not stopped


class Allocator:
    """Hands out the ids from 1 to `num_pages`. Page 0 is padding."""

    def __init__(self, num_pages: int, page_size: int, watcher: Watcher | None = None) -> None:
        self.num_pages = integer(num_pages, "num_pages", 1, MAX_PAGES)
        self.num_free = self.num_pages
        self.num_held = 0
        self.largest_allocation = 0
        self.lingering: dict[Chain, float] = {}  # closed chains that still have pages, and when they were closed
        self.ledger = Ledger(self.num_pages + 1, self._on_free, watcher)
        self.watcher = self.ledger.watcher
        self.index = PrefixIndex(self.ledger.disown)
        self.copies: dict[Chain, None] = {}  # chains being filled from another pool
        self._page_bytes = page_size * TOKEN_BYTES
        # A stack that grows downwards, so a run keeps its order and copy plans can merge it.
        self._free = array("i", np.arange(1, self.num_pages + 1, dtype=PAGE_ID).tobytes())

    def available(self, needed: int, node: Node | None = None, depth: int = 0) -> int:
        """How many pages can be had once the given match is pinned. Exact if fewer than `needed`."""
        count, index, ledger = self.num_free, self.index, self.ledger
        if needed <= count:
            return count
        at_least = count + index.num_evictable - ledger.num_holds
        if needed <= at_least - depth:  # even if the match takes none but evictable pages
            return at_least - depth
        node = node or index.root
        at_least -= index.num_unpinned(node, depth)
        if needed <= at_least or not ledger.num_holds:
            return at_least
        for pages in index.evictable(node, depth):  # evicting a page that has a hold only makes it drain
            count += ledger.num_unheld(pages)
            if needed <= count:
                break
        return count

    def shortage(self, needed: int, node: Node | None = None, depth: int = 0) -> tuple[int, int, int]:
        """The arguments of `OutOfPages`. A cached page that a copy still reads counts as draining here."""
        available = self.available(needed, node, depth)
        matched = self.index.num_unpinned(node or self.index.root, depth)
        return needed, available, self.num_pages - self.num_held - matched - available

    def allocate(self, count: int) -> Run:
        """Pages for a live sequence. The caller has checked that they are `available`."""
        if count > self.largest_allocation:
            self.largest_allocation = count
        while self.num_free < count:
            self.index.evict(count - self.num_free, self._page_bytes)
        top = self.num_pages - self.num_free
        run = self._free[top : top + count]
        self.ledger.own(run)
        self.num_free -= count
        self.num_held += count
        return run

    def discard(self, key: Key) -> None:
        """Never again match the first page of `key`, or anything that follows it."""
        self.index.drop(key, 0)
        for chain in self.copies:  # they get the suspect bytes, but may have no pin yet that would show it
            if chain.key.same_first_page(key):
                chain.discard()

    def stats(self) -> Stats:
        free, cached, held = self.num_free, self.index.num_evictable, self.num_held
        return Stats(free, cached, held, self.num_pages - free - cached - held)

    def oldest_draining_s(self) -> float:
        now = self.watcher.clock()
        return max(now - next(iter(self.lingering.values()), now), self.ledger.oldest_draining_s())

    def _on_free(self, pages: Ids) -> None:
        stop = self.num_pages - self.num_free
        self.num_free += len(pages)
        run = pages if isinstance(pages, array) else array("i", pages.tobytes())
        self._free[self.num_pages - self.num_free : stop] = run
