"""The sanitizer: what a user passes to a cache, and asks afterwards."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from hicache import HostTier
from kvcache import Device, GroupCache, InvalidState, KVCache, KVFenceError, Ledger, Memory, Pool, Sequence, SplitCache
from kvcache.checks import Integers, integer, text
from stress.check.findings import Finding, Findings
from stress.check.journal import MAX_ENTRIES
from stress.check.run import Run
from stress.sanitizer.kernels import KernelWatch, watch_commits
from stress.sanitizer.links import WiringWatch
from stress.sanitizer.pool import RealPool
from stress.sanitizer.stores import StoreWatch
from stress.sanitizer.streams import StreamWatch
from stress.sanitizer.tracker import Tracker, intercept
from transport import Wiring


class RacesFound(KVFenceError):
    """Raised by `Sanitizer.check`. Its message explains the first race."""


class Sanitizer:
    """Pass it to one `KVCache(sanitizer=...)`. It then also watches that cache's tiers and workers.

    `name` stands for this engine in findings. Each record keeps the last `max_events` events.
    """

    _pool: RealPool

    def __init__(self, name: str = "engine", *, max_events: int = MAX_ENTRIES, log_first: bool = True) -> None:
        self._tracker = Tracker(text(name, "name"), integer(max_events, "max_events", 1), log_first)
        self._pools: WeakKeyDictionary[Memory, RealPool] = WeakKeyDictionary()
        self._kernels: KernelWatch | None = None
        self._is_split = False
        self._numbers = count(1)

    @property
    def num_races(self) -> int:
        return self._tracker.found.races

    @property
    def findings(self) -> list[Finding]:
        """The first few races, in the order found. Later ones are only counted."""
        return self._tracker.explained

    def check(self) -> None:
        """Raise `RacesFound` if there has been any race."""
        if findings := self.findings:
            raise RacesFound(f"{self.num_races} found, and the first is a {findings[0]}")

    def found(self) -> Findings:
        """The counts so far, and the first finding of each kind."""
        found = Findings()
        with self._tracker.lock:
            found.add(self._tracker.found)
        return found

    def run(self) -> Run:
        """A copy of the findings and the recent events, which `stress.write_html` can draw."""
        with self._tracker.lock:
            history = copy(self._tracker.history)
            assert history is not None
            history.entries = history.entries.copy()
            return Run(self.found(), Counter(), history)

    def declare(
        self, layer: int | None = None, component: str | None = None, *, reads: Integers = (), writes: Integers = ()
    ) -> None:
        """Say which pages a kernel uses, just after queueing it on the compute stream. A block table will do.

        With no layer and component it stands for work on every plane, such as the replay of a CUDA graph.
        """
        kernels = self._attached()
        if self._is_split:
            raise InvalidState("the kernels of a SplitCache touch only its staging buffers, so none needs declaring")
        kernels.declare(layer, component, reads, writes)

    @contextmanager
    def request(self, name: str) -> Iterator[None]:
        """Pages allocated inside bear this name in findings. By default that is a worker's request id, or seq-N."""
        self._attached()
        before, self._pool.admitting = self._pool.admitting, text(name, "a request's name")
        try:
            yield
        finally:
            self._pool.admitting = before

    # The cache and its workers call the next three.

    def instrument(self, device: Device) -> Device:
        if self._kernels is not None:
            raise InvalidState("a sanitizer watches one cache: make another for this one")
        return device  # it is changed in `attach`, so a cache that cannot be made leaves it as it was

    def attach(self, cache: KVCache) -> None:
        assert cache.pool is not None
        device, tracker = cache.pool.device, self._tracker
        self._pool = self._watch_pool("pool", cache.pool, cache.ledger)
        streams = {"compute": device.compute, "load": device.load, "write-back": device.write_back}
        if isinstance(cache, GroupCache):
            streams["collective"] = cache.collective.stream
        watches = {title: StreamWatch(tracker, stream, title, self._pools) for title, stream in streams.items()}
        self._kernels = KernelWatch(cache, self._pool, watches["compute"])
        self._is_split = isinstance(cache, SplitCache)
        self._sequence_class = watch_commits(self._kernels)
        intercept(cache, "acquire", self._acquire)
        if isinstance(tier := cache.tier, HostTier):
            host = self._watch_pool("host pool", tier._pool, tier._allocator.ledger)
            for lower in tier._lowers:
                StoreWatch(lower, host)

    def attach_worker(self, worker: object, wiring: Wiring) -> None:
        WiringWatch(worker, wiring, self._pool)
        for method in ("begin", "receive"):
            if hasattr(worker, method):
                intercept(worker, method, self._admit)

    def _attached(self) -> KernelWatch:
        if self._kernels is None:
            raise InvalidState("this sanitizer has no cache yet: pass it to KVCache(sanitizer=...)")
        return self._kernels

    def _watch_pool(self, kind: str, pool: Pool, ledger: Ledger) -> RealPool:
        self._pools[pool.memory] = watched = RealPool(self._tracker, kind, pool.geometry)
        watched.watch(ledger)
        return watched

    def _admit(self, admit: Callable[..., Any], request_id: str, *arguments: Any, **named: Any) -> Any:
        with self.request(self._pool.admitting or text(request_id, "a request id")):
            return admit(request_id, *arguments, **named)

    def _acquire(self, acquire: Callable[..., Sequence], *arguments: Any, **named: Any) -> Sequence:
        with self.request(self._pool.admitting or f"seq-{next(self._numbers)}"), self._tracker.one_step():
            seq = acquire(*arguments, **named)
        seq.__class__ = self._sequence_class
        return seq
