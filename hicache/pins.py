"""Prefixes that are kept in host memory for a time. Each is a chain that stays open until then."""

from collections.abc import Callable

from kvcache.chain import Chain
from kvcache.timers import Timer, Timers


class Pins:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._ends: dict[Chain, tuple[float, Timer]] = {}

    def add(self, chain: Chain, ttl_s: float) -> None:
        """It replaces the pins that it covers and outlasts, or each turn of a conversation would keep its tokens."""
        until, covered = self._timers.clock() + ttl_s, set(chain.pin.node.path())
        self.end(
            lambda old: old.pin.node in covered and old.num_published == old.num_pages and self._ends[old][0] <= until
        )
        self._ends[chain] = until, self._timers.after(ttl_s, lambda: self._close(chain))

    def end(self, chosen: Callable[[Chain], bool]) -> None:
        for chain in list(filter(chosen, self._ends)):
            self._close(chain)

    def _close(self, chain: Chain) -> None:
        self._ends.pop(chain)[1].cancel()
        chain.close(None)
