"""The write-back policy: copies the coldest pages to the tier before eviction reaches them."""

from collections import OrderedDict

from kvcache.allocator import Allocator
from kvcache.chain import OnPublish
from kvcache.index import Node
from kvcache.key import Key


class Cleaner:
    """An allocation cannot wait for a copy, so it keeps enough pages free or copied for the next one.

    That is a quarter of the pool, or the largest allocation so far. A larger one evicts pages that have no copy.
    """

    def __init__(self, allocator: Allocator, store: OnPublish, page_size: int, lookahead: int) -> None:
        self._allocator, self._store = allocator, store
        self._page_size, self._lookahead = page_size, lookahead
        self._unsaved: OrderedDict[Node, int] = OrderedDict()  # evictable runs, coldest first
        self._num_unsaved = 0

    def on_idle(self, node: Node) -> None:
        self._unsaved[node] = len(node.pages)
        self._num_unsaved += len(node.pages)

    def on_taken(self, node: Node) -> None:
        self._num_unsaved -= self._unsaved.pop(node, 0)

    def run(self) -> None:
        allocator = self._allocator
        wanted = max(allocator.num_pages // 4, allocator.largest_allocation)
        while self._unsaved and allocator.num_free + allocator.index.num_evictable - self._num_unsaved < wanted:
            coldest = next(iter(self._unsaved))
            if allocator.index.loading(coldest):  # a twin's run can follow pages whose load has yet to succeed
                return
            path = coldest.path()
            for node in path:  # a copy is of the whole prefix
                self.on_taken(node)
            self._store(self._key(path), Node.pages_of(path))

    def _key(self, path: list[Node]) -> Key:
        marks = {node.start: node.label[1] for node in path if isinstance(node.label, tuple)}
        return Key.rebuilt([node.tokens for node in path], marks, self._page_size, self._lookahead)
