"""What prefill and decode workers have in common."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kvcache import InvalidArgument, InvalidType, KVCache, Memory, Pool
from kvcache.checks import Integers, integer, integers
from transport import Endpoint, Identity, Network, Timeouts, TransferStats, Wiring


class Wirer(Protocol):
    """A `Network`, or the simulator's stand-in for one."""

    def wire(self, memory: Memory, listen: bool) -> Wiring: ...


class Worker:
    """It lives on the thread that owns its cache, and makes progress only inside calls."""

    endpoint: Endpoint

    def __init__(self, cache: KVCache, context_limit: int | None) -> None:
        if not isinstance(cache, KVCache) or cache.pool is None:
            raise InvalidArgument("a worker needs a cache with a layout and a device")
        self.cache = cache
        self.context_limit = None if context_limit is None else integer(context_limit, "context_limit", 1)
        self._pool: Pool = cache.pool
        self._in_step = cache.ledger.watcher.in_step
        self._layout = self._pool.geometry.layout.whole.describe()

    def stats(self) -> TransferStats:
        return self.endpoint.stats()

    def close(self) -> None:
        """Abort all transfers and let go of sockets and threads. The cache stays usable."""
        self.endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _wire(self, network: Wirer | None, timeouts: Timeouts | None, listen: bool) -> tuple[Wiring, Timeouts]:
        if not (network is None or hasattr(network, "wire")):
            raise InvalidType(f"network must be a Network, not {type(network).__name__}")
        if not isinstance(timeouts, Timeouts | None):
            raise InvalidType(f"timeouts must be a Timeouts, not {type(timeouts).__name__}")
        wiring = (network or Network()).wire(self._pool.memory, listen)
        if self.cache.sanitizer is not None:
            self.cache.sanitizer.attach_worker(self, wiring)
        return wiring, timeouts or Timeouts()

    def _identity(self) -> Identity:
        cache = self.cache
        return Identity(
            cache.model, cache.weights_version, self._layout, cache.page_size, cache.key_lookahead, self.context_limit
        )

    def _prompt(self, tokens: Integers) -> NDArray[np.int64]:
        prompt = integers(tokens, "tokens")
        if self.context_limit is not None and len(prompt) > self.context_limit:
            raise InvalidArgument(f"the prompt has {len(prompt)} tokens, and the context limit is {self.context_limit}")
        return prompt

    def _poll_cache(self) -> None:
        if self.cache.auto_poll or self._in_step:
            self.cache.poll()
