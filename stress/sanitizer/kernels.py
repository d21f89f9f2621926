"""An engine's kernels are opaque. This takes what it declares, and infers what the cache's contract implies."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from kvcache import Fence, InvalidArgument, InvalidState, InvalidType, KVCache, Sequence
from kvcache.checks import Integers, integers
from kvcache.fence import After
from kvcache.key import Key
from kvcache.ledger import Pages
from stress.check.order import Operation, join
from stress.sanitizer.pool import RealPool
from stress.sanitizer.streams import StreamWatch
from stress.sanitizer.tracker import intercept


class KernelWatch:
    def __init__(self, cache: KVCache, pool: RealPool, compute: StreamWatch) -> None:
        assert cache.pool is not None
        self._pool, self._compute, self._layout = pool, compute, pool.geometry.layout
        self._thread = getattr(cache.pool.device.compute, "thread", None)
        self._loading: set[int] = set()  # planes that may have `unawaited` pages
        self._exposed: set[int] = set()  # planes of which the engine has been given a tensor or an array
        self._checked: dict[str, tuple[object, Pages]] = {}  # the last reads and writes that were declared
        for method in ("tensor", "array"):
            intercept(cache, method, self._expose)
        intercept(cache, "launch", self._launch)
        if cache.tier is not None:
            intercept(cache.tier, "load", self._load)

    def declare(self, layer: int | None, component: str | None, reads: Integers, writes: Integers) -> None:
        if threading.current_thread() is self._thread:
            raise InvalidState("declare a kernel where it is queued, just after `launch`, and not while it runs")
        if (layer is None) != (component is None):
            raise InvalidArgument("name a layer and a component, or neither for work on every plane")
        pool = self._pool
        planes = pool.all_planes if layer is None or component is None else [self._layout.plane_id(layer, component)]
        read, written = self._pages(reads, "reads"), self._pages(writes, "writes")

        def report(op: Operation) -> None:
            for pages, write in ((read, False), (written, True)):
                if len(pages):
                    pool.touch_planes(op, planes, pages, write)

        owners = {*pool.owners.take(written if len(written) else read[-1:]).tolist()} - {None}
        self._compute.queue_kernel(owners.pop() if len(owners) == 1 else None, report)

    def before_commit(self, seq: Sequence, num_tokens: int | None) -> None:
        """New tokens were computed from the prefix in every plane that the engine uses, even through an old tensor."""
        pool, pages = self._pool, seq.pages
        num_cached = seq.cached_tokens // pool.geometry.page_size
        num_tokens = min(len(seq), seq.reserved_tokens) if num_tokens is None else num_tokens
        computed = isinstance(num_tokens, int) and num_tokens > seq.cached_tokens and num_cached < len(pages)
        if computed and not pool.granted[pages[num_cached]]:
            for plane in sorted(self._loading & self._exposed):
                self._presume_read(plane, pages[:num_cached][pool.unawaited[plane].take(pages[:num_cached])])

    def _load(self, load: Callable[..., Any], key: Key, start: int, pages: Pages) -> Any:
        events = load(key, start, pages)
        self._pool.unawaited[:, pages] = True
        self._loading.update(self._pool.all_planes)
        return events

    def _launch(self, launch: Callable[..., Fence], layer: int, component: str, kernel: Callable[..., object]) -> Fence:
        fence = launch(layer, component, kernel)
        self._handed_out(self._layout.plane_id(layer, component))
        return fence

    def _expose(self, get: Callable[[int, str], Any], layer: int, component: str) -> Any:
        found, plane = get(layer, component), self._layout.plane_id(layer, component)
        self._exposed.add(plane)
        self._handed_out(plane)
        return found

    def _handed_out(self, plane: int) -> None:
        """The cache has promised that any loaded page of the plane can now be read."""
        if plane in self._loading:
            self._loading.remove(plane)
            self._presume_read(plane, np.flatnonzero(self._pool.unawaited[plane]).astype(np.int32))

    def _presume_read(self, plane: int, pages: Pages) -> None:
        if len(pages):
            pool = self._pool
            pool.unawaited[plane, pages] = False
            pool.presume_read(self._compute.name, join(self._compute.clock, pool.tracker.known), plane, pages)

    def _pages(self, given: Integers, name: str) -> Pages:
        try:
            flat = np.asarray(given).ravel()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidType(f"{name} must be page ids in CPU memory, in a list or a table: {error}") from None
        # A pass declares the same table for every plane. It is known by its bytes, since an engine may change it.
        content = flat.dtype, flat.tobytes()
        if name not in self._checked or self._checked[name][0] != content:
            pages, last = integers(flat, name), self._pool.geometry.num_pages
            if len(pages) and not 0 <= pages.min() <= pages.max() <= last:
                raise InvalidArgument(f"{name} must be page ids, from 0 to {last}")
            self._checked[name] = content, pages[pages > 0].astype(np.int32)  # any kernel may touch page 0, the padding
        return self._checked[name][1]


def watch_commits(kernels: KernelWatch) -> type[Sequence]:
    """A class that this cache's sequences can be given. They have slots, so their methods cannot be intercepted."""

    class WatchedSequence(Sequence):
        __slots__ = ()

        def commit(self, num_tokens: int | None = None, *, after: After = None) -> None:
            if after is None:  # otherwise the work is on a stream that cannot be seen
                kernels.before_commit(self, num_tokens)
            super().commit(num_tokens, after=after)

    return WatchedSequence
