"""Deadlines. One can repeat a message, end a wait or start a revocation. None is proof that anything has stopped."""

import heapq
import math
from collections.abc import Callable

from kvcache.errors import InvalidArgument

_MIN_SWEEP = 1024


def seconds(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise InvalidArgument(f"{name} must be a positive number of seconds, not {value!r}")
    return value


class Timer:
    """With a `longest_s` it repeats until it is cancelled, at intervals that double up to that."""

    __slots__ = ("callback", "delay_s", "longest_s")

    def __init__(self, callback: Callable[[], object] | None = None, delay_s: float = 0, longest_s: float = 0) -> None:
        self.callback, self.delay_s, self.longest_s = callback, delay_s, longest_s

    def cancel(self) -> None:
        self.callback = None


class Timers:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._heap: list[tuple[float, int, Timer]] = []
        self._serial = 0
        self._sweep_at = _MIN_SWEEP

    def after(self, delay_s: float, callback: Callable[[], object], repeat_upto_s: float = 0) -> Timer:
        if len(self._heap) >= self._sweep_at:
            self._heap = sorted(entry for entry in self._heap if entry[2].callback)
            self._sweep_at = max(_MIN_SWEEP, 2 * len(self._heap))
        timer = Timer(callback, delay_s, repeat_upto_s)
        self._push(timer)
        return timer

    def next_due(self) -> float:
        while self._heap and self._heap[0][2].callback is None:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def run_due(self) -> None:
        now = self.clock()
        while self.next_due() <= now:
            timer = heapq.heappop(self._heap)[2]
            if timer.longest_s:
                timer.delay_s = min(2 * timer.delay_s, timer.longest_s)
                self._push(timer)
            if timer.callback is not None:
                timer.callback()

    def _push(self, timer: Timer) -> None:
        self._serial += 1
        heapq.heappush(self._heap, (self.clock() + timer.delay_s, self._serial, timer))
