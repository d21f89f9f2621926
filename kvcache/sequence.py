"""A request's handle on its tokens and pages."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvcache.chain import Chain
from kvcache.checks import Integers, integer, integers
from kvcache.errors import StaleHandle
from kvcache.fence import After, Fence, all_of
from kvcache.key import TOKEN_BYTES
from kvcache.ledger import Pages

if TYPE_CHECKING:
    from kvcache.cache import KVCache


class Sequence:
    """Made by `KVCache.acquire`. After `release`, every use raises `StaleHandle`."""

    __slots__ = (
        "_cache",
        "_chain",
        "_num_cached",
        "_num_filled",
        "_num_fixed",
        "_num_reserved",
        "_row",
        "_weights_version",
    )

    def __init__(self, cache: "KVCache", chain: Chain, num_cached: int, num_reserved: int) -> None:
        self._cache = cache
        self._chain = chain
        self._weights_version = cache.weights_version
        self._num_cached = num_cached
        self._num_filled = num_cached  # tokens known to get KV: matched, committed, or in a pass of a `SplitCache`
        self._num_reserved = num_reserved
        self._num_fixed = num_cached // cache.page_size  # pages that are matched or committed
        self._row = -1  # in the cache's `Rows`, from the first `step`

    def __len__(self) -> int:
        """The tokens named so far."""
        return len(self._live().key.data) // TOKEN_BYTES

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<Sequence released>" if self.released else f"<Sequence of {len(self)} tokens>"

    @property
    def released(self) -> bool:
        return not self._chain.pin.live

    @property
    def cached_tokens(self) -> int:
        """The prefix that needs no computing. Any part of it still loading is waited for, layer by layer."""
        self._live()
        return self._num_cached

    @property
    def reserved_tokens(self) -> int:
        """The positions that have a slot."""
        self._live()
        return self._num_reserved

    @property
    def pages(self) -> Pages:
        return self._live().pages

    def slots(self, start: int, stop: int) -> NDArray[np.int64]:
        """`page * page_size + offset` for each position in the range."""
        ids, size = self._live().ids, self._cache.page_size
        stop = integer(stop, "stop", 0, self._num_reserved)
        start = integer(start, "start", 0, stop)
        first = start // size
        bases = np.array(ids[first : -(-stop // size)], np.int64)[:, None] * size
        return (bases + np.arange(size)).ravel()[start - first * size : stop - first * size]

    def append(self, tokens: Integers) -> None:
        """Name more tokens, reserving slots up to the last of them if need be."""
        key, new = self._live().key, integers(tokens, "tokens")
        self._cache._notice()
        if len(new):
            self._cache._batches.grow([self], [len(key) + len(new)])
            key.data += new.data
            self._changed()

    def truncate(self, num_tokens: int, *, after: After = None) -> None:
        """Drop the tokens and slots from `num_tokens` on. `after` is the work that may still write them."""
        chain, cache = self._live(), self._cache
        low, high = chain.key.shortest(self._num_fixed), max(len(chain.key), self._num_reserved)
        num_tokens = integer(num_tokens, "the length (committed pages and their extra keys stay)", low, high)
        fence = cache._after_compute(after)
        cache._notice()
        if num_tokens < self._num_reserved:
            num_pages = -(-num_tokens // cache.page_size)
            chain.shrink(num_pages, fence)
            if fence is not None and num_tokens % cache.page_size:
                chain.commit(0, num_pages, fence)  # the last page stays, and that work still writes to it
            self._num_reserved = num_tokens
        chain.key.truncate(num_tokens)
        self._num_filled = min(self._num_filled, num_tokens)
        self._changed()

    def commit(self, num_tokens: int | None = None, *, after: After = None) -> None:
        """Make the whole pages of the first `num_tokens` (by default, all) matchable once `after` succeeds."""
        chain, cache = self._live(), self._cache
        length, size = len(chain.key.data) // TOKEN_BYTES, cache.page_size
        high = length if length < self._num_reserved else self._num_reserved
        num_tokens = high if num_tokens is None else integer(num_tokens, "the tokens to commit", 0, high)
        fence = cache._after_compute(after)
        cache._notice()
        num_whole = num_tokens // size
        if cache.key_lookahead:  # a page is not named until the tokens after it are
            num_whole = min(num_whole, chain.key.num_pages)
        if num_whole > self._num_fixed:
            self._num_fixed = num_whole
        if num_tokens > self._num_filled:
            self._num_filled = num_tokens
        chain.commit(num_whole, -(-num_tokens // size), fence)

    def release(self, *, after: After = None) -> None:
        """Give up the pages. They drain until `after` and every other operation on them has stopped."""
        chain, cache = self._live(), self._cache
        fence = cache._after_compute(after)
        cache._notice()
        cache._batches.forget(self)
        chain.close(fence)

    def fence(self, *, after: After = None) -> Fence:
        """Succeeds once this sequence's load, its commits, the work on the compute stream and `after` all have.

        A stream cannot see that a load failed, so let no output leave before this has succeeded.
        """
        fences = self._live().outcome()
        if (fence := self._cache._after_compute(after)) is not None:
            fences.append(fence)
        return all_of(fences)

    def digest(self) -> bytes:
        """A SHA-256 name for this KV: its model, weights version, layout, namespace, extra keys and tokens."""
        return self._live().key.digest(self._cache._scope(self._weights_version))

    def _live(self) -> Chain:
        """The chain, with the tokens from `step` in its key."""
        chain = self._chain
        if not chain.pin.live:
            raise StaleHandle("this sequence has been released")
        if self._row >= 0 and self._cache._batches.rows.flush(self._row, chain.key):
            length = len(chain.key.data) // TOKEN_BYTES
            if length > self._num_reserved:
                self._num_reserved = length
        return chain

    def _changed(self) -> None:
        if self._row >= 0:
            self._cache._batches.rows.reset(self._row)
