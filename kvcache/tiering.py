"""A cache's side of its tier: loads into its pages, and the policy for copying them down."""

from kvcache.allocator import Allocator
from kvcache.chain import Chain
from kvcache.cleaner import Cleaner
from kvcache.fence import all_of
from kvcache.planes import Planes
from kvcache.tier import Tier


class Tiering:
    def __init__(self, tier: Tier, allocator: Allocator, planes: Planes, page_size: int, lookahead: int) -> None:
        self._tier, self._allocator, self._planes = tier, allocator, planes
        self._cleaner: Cleaner | None = None
        if not tier.write_through:
            self._cleaner = allocator.index.listener = Cleaner(allocator, tier.store, page_size, lookahead)

    def load(self, chain: Chain, start: int, stop: int) -> None:
        """Each load becomes a commit, which makes all later commits, sends and outputs depend on it."""
        if shared := [node.load for node in self._allocator.index.loading(chain.pin.node) if node.load]:
            chain.commit(0, start, all_of(shared))
        if stop > start:
            events = self._tier.load(chain.key, start, chain.pages[start:stop])
            self._planes.loading(events)
            chain.commit_load(stop, self._allocator.ledger.watcher.agreed(all_of(events)))
        self._clean()

    def tend(self) -> None:
        self._tier.poll()
        self._clean()

    def _clean(self) -> None:
        if self._cleaner is not None:
            self._cleaner.run()
