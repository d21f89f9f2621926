"""Runs a callback on the owner's thread once a fence has stopped."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from kvcache.fence import Fence
from kvcache.timers import Timers

MAX_CALLBACKS_PER_NOTICE = 64
MAX_FRUITLESS_QUERIES_PER_NOTICE = 8

_Entry = tuple[int, Fence, Callable[[], object]]


class Counted(Protocol):
    num_whole: int  # how much of its work an operation did


class Watcher:
    """Other threads only call `_announce`. Callbacks run inside `notice` and `poll`, never `watch`."""

    in_step = False  # true if it runs each callback on all ranks of a group at once

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock  # for ages and deadlines, shared by all who share the watcher
        self._announced: deque[_Entry] = deque()
        self._polled: deque[_Entry] = deque()
        self._serial = 0
        self._wake: Callable[[], object] | None = None

    def agreed(self, fence: Fence, counted: Counted | None = None) -> Fence:
        """The fence whose outcome the books may depend on. In a group, `counted` becomes the least of all ranks'."""
        return fence

    def timers(self) -> Timers:
        return Timers(self.clock)

    def watch(self, fence: Fence, callback: Callable[[], object]) -> None:
        self._serial += 1
        entry = (self._serial, fence, callback)
        if self._park(entry):
            self._announced.append(entry)

    def notice(self) -> None:
        """Run some callbacks, at a cost that does not depend on how many fences are pending."""
        if not (self._announced or self._polled):
            return
        num_left, num_queries, num_fruitless = MAX_CALLBACKS_PER_NOTICE, len(self._polled), 0
        while num_left:
            if self._announced:
                entry = self._announced.popleft()
            elif num_queries and self._polled and num_fruitless < MAX_FRUITLESS_QUERIES_PER_NOTICE:
                entry = self._polled.popleft()
                num_queries -= 1
            else:
                return
            num_left -= 1
            if entry[1]._stopped or self._park(entry):
                entry[2]()
            else:
                num_fruitless += 1

    def poll(self) -> None:
        """Run every callback that is due.

        They run in the order of watching, not of finishing, so ranks that see the same fences stopped
        end in the same state.
        """
        announced, polled = self._announced, self._polled
        if not (announced or polled):
            return
        entries = list(polled)
        polled.clear()
        while entries or announced:
            entries += [announced.popleft() for _ in range(len(announced))]
            due = sorted(filter(self._park, entries), reverse=True)
            entries = []
            try:
                while due:
                    due.pop()[2]()
            finally:
                announced.extend(due)

    @property
    def has_polled(self) -> bool:
        """Whether some fence will stop without waking anyone."""
        return bool(self._polled)

    def wake_with(self, wake: Callable[[], object] | None) -> bool:
        """Have each fence that announces its end call `wake`, on any thread. True if the owner may now sleep.

        This sets `_wake` and then reads `_announced`, and `_announce` does the reverse, so one sees the other.
        """
        self._wake = wake
        return not self._announced

    def _announce(self, entry: _Entry) -> None:
        self._announced.append(entry)
        if (wake := self._wake) is not None:
            wake()

    def _park(self, entry: _Entry) -> bool:
        """Put the entry to wait behind whatever keeps it pending. True if nothing does."""
        blocker = entry[1].blocker()
        if blocker is None:
            return True
        if blocker.polled:
            self._polled.append(entry)
        else:
            blocker._on_stop(partial(self._announce, entry))
        return False
