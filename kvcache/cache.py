"""The paged KV cache that an engine's scheduler calls."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvcache.allocator import Allocator, Stats
from kvcache.batches import Batches
from kvcache.chain import Chain
from kvcache.checks import Integers, integer, text
from kvcache.device import Device, Pool
from kvcache.errors import InvalidArgument, InvalidState, InvalidType, OutOfPages, SequenceTooLong
from kvcache.fence import After, Fence, all_of, as_fence
from kvcache.geometry import Geometry
from kvcache.index import Node
from kvcache.key import ExtraKey, Key
from kvcache.layout import Layout
from kvcache.ledger import Run
from kvcache.lookup import Lookup, Match
from kvcache.planes import Planes
from kvcache.sequence import Sequence
from kvcache.tensors import Tensors
from kvcache.tier import Counters, Prefetch, Tier, TierStats
from kvcache.tiering import Tiering
from kvcache.timers import seconds
from kvcache.watcher import Watcher

MAX_PAGE_SIZE = 1 << 16


class Sanitizer(Protocol):
    """Watches a real run for races. `stress.Sanitizer` is one."""

    def instrument(self, device: Device) -> Device:
        """The device that the cache is to use in place of this one."""

    def attach(self, cache: "KVCache") -> None:
        """Called once the cache is made."""

    def attach_worker(self, worker: object, wiring: Any) -> None:
        """Called as a worker on that cache is made, with its channel and links."""


class KVCache(Tensors):
    """One thread owns a cache, and its state changes only inside that thread's calls."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        *,
        layout: Layout | None = None,
        device: Device | None = None,
        tier: Tier | None = None,
        key_lookahead: int = 0,
        auto_poll: bool = True,
        model: str = "",
        weights_version: str = "",
        clock: Callable[[], float] = time.monotonic,
        sanitizer: Sanitizer | None = None,
    ) -> None:
        self.page_size = integer(page_size, "page_size", 1, MAX_PAGE_SIZE)
        self.key_lookahead = integer(key_lookahead, "key_lookahead", 0, self.page_size)
        self._auto_poll = auto_poll
        self.model = text(model, "model")
        _check_parts(layout, device, tier)
        if sanitizer is not None:
            if device is None or isinstance(sanitizer, type) or not hasattr(sanitizer, "instrument"):
                raise InvalidArgument(
                    "sanitizer must be a stress.Sanitizer(), and needs a layout and a device to watch"
                )
            device = sanitizer.instrument(device)
        self.sanitizer = sanitizer
        self.layout = layout
        self.tier = tier
        self._allocator = Allocator(num_pages, self.page_size, self._new_watcher(clock))
        self.num_pages = self._allocator.num_pages
        self.ledger = self._allocator.ledger
        self.weights_version = text(weights_version, "weights_version")
        self._described = layout.whole.describe() if layout else None
        self._notice = self._noticer()
        self._batches = Batches(self.page_size, self._allocate, self._notice)
        self._lookup = Lookup(self._allocator.index, tier, self.page_size, self.key_lookahead)
        self._num_asked = self._num_hit = 0  # tokens
        self._tiering: Tiering | None = None
        self._on_publish = tier.store if tier is not None and tier.write_through else None
        self.pool: Pool | None = None
        self._planes = None
        if layout is not None and device is not None:
            geometry = Geometry(layout, self.num_pages, self.page_size)
            self.pool = Pool(geometry, device.allocate(geometry), device)
            self._planes = Planes(self.pool)
            if tier is not None:
                tier.attach(self.pool, self.ledger, model, weights_version)
                self._tiering = Tiering(tier, self._allocator, self._planes, self.page_size, self.key_lookahead)
        if sanitizer is not None:
            sanitizer.attach(self)

    @property
    def auto_poll(self) -> bool:
        """Whether calls other than `poll` notice fences. It is fixed when the cache is made."""
        return self._auto_poll

    def match(
        self,
        tokens: Integers,
        namespace: str = "",
        *,
        extra_keys: Iterable[ExtraKey] | None = None,
        max_cached: int | None = None,
    ) -> Match:
        """Look up a prompt, without pinning it or counting as a use."""
        key, length, limit = self._lookup.key(tokens, namespace, extra_keys, max_cached)
        self._notice()
        node, depth, reach = self._lookup.find(key, limit)
        ready = self._lookup.num_ready(node, depth)
        hits = {"device": ready}
        if self.tier is not None:
            hits |= {self.tier.name: reach - ready, **self._stored(self.tier, key, reach, limit)}
        size = self.page_size
        return Match(reach * size, {name: n * size for name, n in hits.items()}, -(-length // size) - depth)

    def prefetch(
        self,
        tokens: Integers,
        namespace: str = "",
        *,
        extra_keys: Iterable[ExtraKey] | None = None,
        max_cached: int | None = None,
        timeout_s: float = 2.0,
    ) -> Prefetch:
        """Start bringing the prompt from disk or shared storage to host memory. Acquire it once that is `done`."""
        key, _, limit = self._lookup.key(tokens, namespace, extra_keys, max_cached)
        tier, timeout_s = self._need_tier(), seconds(timeout_s, "timeout_s")
        self._notice()
        return tier.prefetch(key, limit if self._lookup.find(key, limit)[2] < limit else 0, timeout_s, self._notice)

    def pin(
        self, tokens: Integers, namespace: str = "", *, ttl_s: float, extra_keys: Iterable[ExtraKey] | None = None
    ) -> int:
        """Keep the cached prefix in host memory for a time. Returns its tokens, or 0 if there is no room for it."""
        key = self._lookup.key(tokens, namespace, extra_keys)[0]
        tier, ttl_s = self._need_tier(), seconds(ttl_s, "ttl_s")
        self._notice()
        node, depth = self._allocator.index.find(key, key.num_pages)
        return tier.pin(key, Node.pages_of(node.path())[: self._lookup.num_ready(node, depth)], ttl_s) * self.page_size

    def acquire(
        self,
        tokens: Integers,
        namespace: str = "",
        *,
        extra_keys: Iterable[ExtraKey] | None = None,
        allocate_upto: int | None = None,
        max_cached: int | None = None,
    ) -> Sequence:
        """Match, pin and allocate in one step, and start loading any hits from the tier."""
        self._notice()  # first, so that this prompt's key can have the memory of one that is done with
        key, length, limit = self._lookup.key(tokens, namespace, extra_keys, max_cached)
        size, upto = self.page_size, length
        if allocate_upto is not None:
            upto = min(length, integer(allocate_upto, "allocate_upto"))
        self._check_length(length)
        polled = False
        while True:
            node, depth, reach = self._lookup.find(key, limit)
            num_cached = reach * size
            num_reserved = upto if upto > num_cached else num_cached
            num_pages = -(-num_reserved // size)
            if self._allocator.available(needed := num_pages - depth, node, depth) >= needed:
                break
            polled = self._poll_or_refuse(polled, needed, node, depth)
        chain = Chain(self._allocator, key, node, depth, num_pages, self._on_publish)
        self._num_asked += length
        self._num_hit += depth * size
        if self._tiering is not None:
            self._tiering.load(chain, depth, reach)
        seq = Sequence(self, chain, num_cached, num_reserved)
        self._batches.live.add(seq)
        return seq

    def reserve(self, seqs: Iterable[Sequence], lengths: Integers) -> NDArray[np.int64]:
        """Give each sequence slots up to its total length in `lengths`. Returns the new slots, in order."""
        return self._batches.reserve(seqs, lengths)

    def step(self, seqs: Iterable[Sequence], tokens: Integers) -> NDArray[np.int64]:
        """Name one more token for each sequence, and return their slots."""
        return self._batches.step(seqs, tokens)

    def block_table(self, seqs: Iterable[Sequence]) -> NDArray[np.int32]:
        """A row of page ids for each sequence, padded with page 0."""
        return self._batches.block_table(seqs)

    def discard(
        self, seq: Sequence | Integers, namespace: str = "", *, extra_keys: Iterable[ExtraKey] | None = None
    ) -> None:
        """Never again match this sequence's pages, or any that follow from them, in any tier.

        Given a prompt's tokens, it drops their first page wherever that is, and discards every sequence that has it.
        """
        if isinstance(seq, Sequence):
            if namespace or extra_keys is not None:
                raise InvalidArgument("a sequence has its own namespace and extra keys: pass those only with tokens")
            chains = [self._batches.checked([seq])[0]._chain]
            key, version, shared = chains[0].key, seq._weights_version, chains[0].num_published > 0
        else:
            key, version = self._lookup.key(seq, namespace, extra_keys)[0], self.weights_version
            shared = key.num_pages > 0
            begun = [*(each._live() for each in self._batches.live), *self._allocator.lingering]
            chains = [chain for chain in begun if shared and chain.key.same_first_page(key)]
        for chain in chains:
            chain.discard()
        if shared:
            self._allocator.discard(key)
            if self.tier is not None:
                self.tier.discard(key, version)

    def invalidate(self, weights_version: str) -> None:
        """Start afresh under new weights. Nothing begun before this call matches or is published."""
        text(weights_version, "weights_version")
        if self.tier is not None:
            self.tier.invalidate(weights_version)
        self.weights_version = weights_version
        self._allocator.index.clear()

    def poll(self) -> None:
        """Notice every fence that has stopped."""
        self.ledger.poll()
        if self._tiering is not None:
            self._tiering.tend()

    def stats(self) -> Stats:
        self._notice()
        return self._allocator.stats()

    def tier_stats(self) -> dict[str, TierStats]:
        """By tier: "device", "host", "disk" and "shared", as far as the cache has them."""
        self._notice()
        counters = Counters(self._num_hit, +Counter(absent=self._num_asked - self._num_hit))
        return {"device": counters.snapshot(self._allocator), **(self.tier.tier_stats() if self.tier else {})}

    def _new_watcher(self, clock: Callable[[], float]) -> Watcher:
        return Watcher(clock)

    def _stored(self, tier: Tier, key: Key, start: int, limit: int) -> dict[str, int]:
        return tier.peek(key, start, limit)

    def _scope(self, weights_version: str) -> str:
        return json.dumps([self.model, weights_version, self._described])

    def _noticer(self) -> Callable[[], None]:
        """How a call notices stopped fences. It is chosen once, since a request needs it several times."""
        if not self.auto_poll:
            return lambda: None
        return self.ledger.watcher.notice if self.tier is None else self._notice_and_tend

    def _notice_and_tend(self) -> None:
        self.ledger.watcher.notice()
        if self._tiering is not None:
            self._tiering.tend()

    def _check_length(self, num_tokens: int) -> None:
        if num_tokens > self.num_pages * self.page_size:
            needed = -(-num_tokens // self.page_size)
            raise SequenceTooLong(*self._allocator.shortage(needed))

    def _poll_or_refuse(self, polled: bool, needed: int, node: Node | None = None, depth: int = 0) -> bool:
        """There is no room. The first time, notice every fence for another try."""
        if polled or not self.auto_poll:
            raise OutOfPages(*self._allocator.shortage(needed, node, depth))
        self.poll()
        return True

    def _allocate(self, needed: int, longest: int) -> Run:
        self._check_length(longest)
        polled = False
        while self._allocator.available(needed) < needed:
            polled = self._poll_or_refuse(polled, needed)
        return self._allocator.allocate(needed)

    def _after_compute(self, after: After) -> Fence | None:
        fence = after if type(after) is Fence else as_fence(after)
        if self.pool is None:
            return fence
        queued = self.pool.device.compute.record()
        if self.auto_poll and queued.succeeded:  # ranks in step must not act on what only some have seen
            return fence
        return queued if fence is None else all_of((fence, queued))

    def _need_tier(self) -> Tier:
        if self.tier is None:
            raise InvalidState("this cache has no tier: give it one, such as hicache.HostTier(num_pages)")
        return self.tier


def _check_parts(layout: Layout | None, device: Device | None, tier: Tier | None) -> None:
    if layout is None and device is None and tier is None:
        return
    if not (isinstance(layout, Layout) and hasattr(device, "compute")):
        raise InvalidArgument("tensors and tiers need both a Layout and a device, such as HostDevice()")
    if tier is not None and not hasattr(tier, "attach"):
        raise InvalidType(f"tier must be a HostTier(num_pages, below=[other tiers]), not {type(tier).__name__}")
