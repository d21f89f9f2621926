"""Who may still touch a page. The ledger knows nothing of allocation or matching, so it fits any allocator."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcache.checks import Integers, integer, integers
from kvcache.errors import InvalidArgument, InvalidState, StaleHandle
from kvcache.fence import After, as_fence
from kvcache.watcher import Watcher

Pages = NDArray[np.int32]
Run: TypeAlias = "array[int]"
"""Page ids inside the cache. A few of them are cut and joined several times more quickly than NumPy's."""
Ids: TypeAlias = "Run | Pages"
PAGE_ID = np.dtype(np.int32)
MAX_PAGES = (1 << 31) - 2


class PageState(IntEnum):
    FREE = 0
    OWNED = 1
    DRAINING = 2


TRANSITIONS = {
    "claim": (PageState.FREE, PageState.OWNED),
    "hold": (PageState.OWNED, PageState.OWNED),
    "release": (PageState.OWNED, PageState.FREE),
    "release while held": (PageState.OWNED, PageState.DRAINING),
    "last hold ends": (PageState.DRAINING, PageState.FREE),
}
# Plain integers are quicker to compare and to store.
_MOVES = {event: (int(before), int(after)) for event, (before, after) in TRANSITIONS.items()}
_INDEX = np.dtype(np.intp)
_FEW_PAGES = 32  # up to which a loop is quicker than NumPy


@dataclass(frozen=True, eq=False)
class Claim:
    """Pages as one owner had them. Slicing gives a claim on some of them."""

    pages: Pages
    generation: int

    def __getitem__(self, part: slice) -> "Claim":
        return Claim(self.pages[part], self.generation)


class Ledger:
    """Holds over the ids in `range(num_pages)`. A page is the allocator's again only when `on_free` gets it."""

    def __init__(self, num_pages: int, on_free: Callable[[Pages], object], watcher: Watcher | None = None) -> None:
        self.num_pages = integer(num_pages, "num_pages", 1, MAX_PAGES + 1)
        self.num_draining = 0
        self.num_holds = 0  # a page counts once for each hold on it
        self.watcher = watcher or Watcher()
        self._on_free: Callable[[Any], object] = on_free  # gets a `Run` only if `disown` is given one
        self._state_at = bytearray(num_pages)  # each `_at` has the same memory as its array, and is for loops
        self._state = np.frombuffer(self._state_at, np.uint8)
        self._holds = np.zeros(num_pages, np.int32)
        self._holds_at = self._holds.data
        self._generations = np.zeros(num_pages, np.int64)
        self._generation = 0
        self._released_at = np.zeros(num_pages)

    def claim(self, pages: Integers) -> Claim:
        """Record that the allocator has handed out these pages."""
        ids = self._ids(pages)
        self.own(ids)
        self._generation += 1
        self._generations.put(ids, self._generation)
        return Claim(ids, self._generation)

    def hold(self, pages: Claim | Integers, *, until: After) -> None:
        """Keep owned pages from being freed before `until` has stopped. Call it before the operation starts."""
        ids, fence = self._ids(pages), as_fence(until)
        if fence is None:
            raise InvalidArgument("a hold needs a fence to end it")
        self._move(ids, "hold")
        self._add_holds(ids, 1)
        self.watcher.watch(fence, partial(self._end_hold, ids))

    def release(self, pages: Claim | Integers, *, after: After = None) -> None:
        """Drop ownership. Pages with a hold drain, and the others are free at once."""
        ids = self._ids(pages)
        self._expect(ids, "release")
        if (fence := as_fence(after)) is not None:
            self.hold(ids, until=fence)
        self.disown(ids)

    def poll(self) -> None:
        """End every hold whose fence has stopped."""
        self.watcher.poll()

    def state(self, page: int) -> PageState:
        return PageState(self._state.item(integer(page, "page", 0, self.num_pages - 1)))

    def oldest_draining_s(self) -> float:
        if not self.num_draining:
            return 0.0
        return self.watcher.clock() - float(self._released_at[self._state == PageState.DRAINING].min())

    def num_unheld(self, pages: Ids) -> int:
        return len(pages) - int(np.count_nonzero(self._holds.take(pages)))

    def own(self, pages: Ids) -> None:
        """`claim`, for an allocator whose ids are known to be distinct and in range."""
        self._move(pages, "claim")
        if self._generation:  # or there has been no claim to go stale
            self._generations.put(pages, 0)

    def disown(self, pages: Ids) -> None:
        """`release`, for an allocator whose ids are known to be distinct and in range."""
        if self.num_holds and self.num_unheld(pages) < len(pages):
            pages = np.asarray(pages)
            held = self._holds.take(pages) > 0
            self._move(pages[held], "release while held")
            self._released_at[pages[held]] = self.watcher.clock()
            self.num_draining += int(held.sum())
            pages = pages[~held]
        if len(pages):
            self._move(pages, "release")
            self._on_free(pages)

    def _add_holds(self, pages: Pages, count: int) -> None:
        self.num_holds += count * len(pages)
        if len(pages) > _FEW_PAGES:
            self._holds[pages] += count
            return
        for page in pages.tolist():
            self._holds_at[page] += count

    def _end_hold(self, pages: Pages) -> None:
        self._add_holds(pages, -1)
        if self.num_draining:
            drained = pages[(self._holds.take(pages) == 0) & (self._state.take(pages) == PageState.DRAINING)]
            if len(drained):
                self._move(drained, "last hold ends")
                self.num_draining -= len(drained)
                self._on_free(drained)

    def _move(self, pages: Ids, event: str) -> None:
        before, after = _MOVES[event]
        if len(pages) > _FEW_PAGES:
            self._state[self._expect(pages, event)] = after
            return
        ids, states = pages.tolist(), self._state_at
        for page in ids:
            if states[page] != before:
                self._expect(pages, event)  # which raises
        for page in ids:
            states[page] = after

    def _expect(self, pages: Ids, event: str) -> NDArray[np.intp]:
        """Raises unless the pages' state allows the event. Gives them in the type that NumPy indexes with."""
        index = (np.frombuffer(pages, PAGE_ID) if type(pages) is array else np.asarray(pages)).astype(_INDEX)
        states, before = self._state[index], _MOVES[event][0]
        if states.tobytes().count(before) != len(pages):  # several times quicker than a NumPy reduction
            page = int(index[states != before][0])
            error = StaleHandle if before == PageState.OWNED else InvalidState
            raise error(f"cannot {event} page {page}: it is {self.state(page).name.lower()}")
        return index

    def _ids(self, pages: Claim | Integers) -> Pages:
        """A read-only, checked copy of the ids."""
        ids = integers(pages.pages if isinstance(pages, Claim) else pages, "pages")
        ordered: NDArray[np.int64] | list[int]
        if len(ids) > _FEW_PAGES:
            ordered = np.sort(ids)
            num_repeats = int(np.count_nonzero(ordered[1:] == ordered[:-1]))
        else:
            ordered = sorted(ids.tolist())
            num_repeats = len(ids) - len(set(ordered))
        if len(ids) and not 0 <= ordered[0] <= ordered[-1] < self.num_pages:
            raise InvalidArgument(f"page ids must be from 0 to {self.num_pages - 1}")
        if num_repeats:
            raise InvalidArgument("a page is listed twice")
        if isinstance(pages, Claim) and (self._generations.take(ids) != pages.generation).any():
            raise StaleHandle("these pages have been claimed again since this claim")
        return np.frombuffer(ids.astype(PAGE_ID).tobytes(), PAGE_ID)
