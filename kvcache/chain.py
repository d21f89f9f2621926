"""The pages behind one key, from their allocation until the last operation on them has stopped."""

from collections.abc import Callable

import numpy as np

from kvcache.allocator import Allocator
from kvcache.errors import OperationFailed
from kvcache.fence import Fence, stopped_fence
from kvcache.index import Node
from kvcache.key import Key
from kvcache.ledger import PAGE_ID, Pages

OnPublish = Callable[[Key, Pages], Fence | None]
_Commit = tuple[Fence, int, int]  # the operation, the pages to publish, and those that it may read or write
# Storing a tail costs time for its whole prefix. So while more may come, a tail waits until the prefix is at most
# this many times as long, which keeps a decode's total cost linear in its length.
MAX_PREFIX_PER_TAIL = 32


class Chain:
    """The first `num_published` pages are the index's, and pinned. The others are the chain's own.

    A closed chain keeps its pin and its pages until its fences have stopped. That is a hold on whole runs,
    so its cost does not grow with the sequence.
    """

    __slots__ = (
        "_allocator",
        "_batching",
        "_commits",
        "_in_use",
        "_last_use",
        "_load",
        "_num_stored",
        "_store",
        "_storing",
        "error",
        "ids",
        "key",
        "num_published",
        "pin",
    )

    def __init__(
        self,
        allocator: Allocator,
        key: Key,
        node: Node,
        depth: int,
        num_pages: int,
        store: OnPublish | None = None,
    ) -> None:
        """Pin a match and allocate the rest of `num_pages`. `store` is given the pages once published."""
        self._allocator = allocator
        self.key = key
        self.pin, self.ids, num_new = allocator.index.pin(key, node, depth)
        allocator.num_held += num_new
        if num_pages > depth:
            self.ids += allocator.allocate(num_pages - depth)
        self.num_published = self._num_stored = depth
        self.error: BaseException | None = None  # once set, nothing more is published
        self._commits: list[_Commit] = []
        self._in_use = True
        self._last_use: Fence | None = None  # the fence of `close`, if it is also that of the oldest commit
        self._store = store
        self._storing = False
        self._batching = store is not None
        self._load: Fence | None = None

    @property
    def pages(self) -> Pages:
        """A read-only copy of `ids`."""
        return np.frombuffer(self.ids.tobytes(), PAGE_ID)

    @property
    def num_pages(self) -> int:
        return len(self.ids)

    def shrink(self, num_pages: int, after: Fence | None) -> None:
        if num_pages < self.num_pages:
            fences = [fence for fence, _, num_touched in self._commits if num_touched > num_pages]
            if after is not None:
                fences.append(after)
            if fences:
                self._allocator.ledger.hold(self.ids[num_pages:], until=fences)
            self._allocator.num_held -= self.num_pages - num_pages
            self._keep(num_pages)

    def commit(self, num_whole: int, num_touched: int, after: Fence | None) -> None:
        """Publish pages once `after` and every earlier commit have succeeded."""
        if after is None and not self._commits:
            self._publish(num_whole)
            return
        fence = after or stopped_fence()
        self._commits.append((fence, num_whole, num_touched))
        if len(self._commits) == 1:
            self._allocator.watcher.watch(fence, self._end_commit)

    def commit_copy(self, num_pages: int, copied: Fence) -> None:
        """The first commit of a chain whose pages come from another pool, and not from computing."""
        self._allocator.copies[self] = None
        self._batching = False
        self.commit(num_pages, num_pages, copied)

    def commit_load(self, num_pages: int, loaded: Fence) -> None:
        """Publish pages that are still loading, marked as such, so that others share the load and depend on it."""
        self._allocator.index.publish(self.pin, self.key, self.ids, num_pages, loaded)
        self.num_published = self._num_stored = num_pages
        self._load = loaded
        self.commit(0, num_pages, loaded)

    def discard(self) -> None:
        if self.error is None:
            self.error = OperationFailed("the sequence was discarded")

    def outcome(self) -> list[Fence]:
        """Fences that all succeed only if every commit so far does."""
        fences = [fence for fence, _, _ in self._commits]
        return fences if self.error is None else [*fences, stopped_fence(self.error)]

    def close(self, after: Fence | None) -> None:
        allocator = self._allocator
        allocator.num_held -= len(self.ids) - self.num_published + allocator.index.retire(self.pin)
        if after is None and self._batching:
            self._end_batching()
        if after is not None or self._commits or self._storing:
            allocator.lingering[self] = allocator.watcher.clock()
        if after is None:
            self._end_use()
        elif self._commits and after is self._commits[0][0]:  # as is usual, and then one watch does for both
            self._last_use = after
        else:
            allocator.watcher.watch(after, self._end_use)

    def _end_commit(self) -> None:
        fence, num_whole, _ = self._commits.pop(0)
        if self._allocator.copies:
            self._allocator.copies.pop(self, None)
        if fence is self._load:
            self._allocator.index.end_load(self.pin.node, fence)
        if self._commits:
            self._allocator.watcher.watch(self._commits[0][0], self._end_commit)
        if self.error is None:
            self.error = fence.error
        try:
            self._publish(num_whole)
        finally:  # nothing else would give the pages back if the tier raised
            if fence is self._last_use:
                self._end_use()
            else:
                self._settle()

    def _publish(self, num_pages: int) -> None:
        if num_pages > self.num_published and self._publishable():
            self._allocator.index.publish(self.pin, self.key, self.ids, num_pages)
            self.num_published = num_pages
            if self._store is not None:
                self._write_back()

    def _publishable(self) -> bool:
        return self.error is None and not self.pin.node.dead

    def _write_back(self) -> None:
        """One at a time: what is published meanwhile goes in the next, so no page is copied twice."""
        num_new = self.num_published - self._num_stored
        if self._batching and num_new * MAX_PREFIX_PER_TAIL < self._num_stored:
            return
        if self._store and not self._storing and num_new and self._publishable():
            self._num_stored = self.num_published
            if (stored := self._store(self.key, self.pages[: self.num_published])) is not None:
                self._storing = True
                self._allocator.watcher.watch(stored, self._end_write_back)

    def _end_write_back(self) -> None:
        self._storing = False
        self._write_back()
        self._settle()

    def _end_use(self) -> None:
        self._in_use = False
        if self._batching:
            self._end_batching()
        self._settle()

    def _end_batching(self) -> None:
        self._batching = False
        self._write_back()

    def _settle(self) -> None:
        if self._in_use:
            return
        if self._commits:
            self._keep(max(self.num_published, *(num_touched for _, _, num_touched in self._commits)))
            return
        self._keep(self.num_published)
        if not self._storing:
            self._allocator.index.unpin(self.pin)
            self._allocator.lingering.pop(self, None)

    def _keep(self, num_pages: int) -> None:
        if unused := self.ids[num_pages:]:
            self._allocator.ledger.disown(unused)
            del self.ids[num_pages:]
