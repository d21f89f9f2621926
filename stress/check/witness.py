"""What the testbed sees of one pool, kept apart from the cache's own books."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache import Geometry, Ledger
from kvcache.ledger import Ids, Pages
from stress.check.actor import Actor
from stress.check.explain import PageHistory
from stress.check.findings import Finding, Findings
from stress.check.journal import ABORTED, ALLOCATED, FREED, LOADING, READ, WROTE, Entry, Journal
from stress.check.observer import Observer


class Witness:
    def __init__(self, observer: Observer, worker: str, name: str, geometry: Geometry) -> None:
        self.observer, self.worker, self.name, self.geometry = observer, worker, name, geometry
        self.journal = Journal()
        self.owners = np.full(geometry.num_pages + 1, None, object)  # the request that was last given each page
        self.in_use = np.zeros(geometry.num_pages + 1, bool)
        self.admitting: str | None = None  # the request for which the ledger is handing out pages

    def allocated(self, request: str | None, pages: Pages) -> None:
        self.owners[pages], self.in_use[pages] = request, True
        self.note(self.observer.actor(self.worker, request), ALLOCATED, pages.copy())

    def loading(self, request: str, pages: Pages) -> None:
        self.note(self.observer.actor(self.worker, request), LOADING, pages.copy())

    def aborted(self, request: str, pages: Pages) -> None:
        self.note(self.observer.actor(self.worker, request), ABORTED, pages.copy())

    def freed(self, pages: Pages) -> None:
        self.note(self.observer.actor(self.worker), FREED, pages.copy())
        in_use = self.in_use.take(pages)
        if np.count_nonzero(in_use) < len(pages):
            self.observer.found.report(self.history(int(pages[in_use.argmin()])).double_free())
        self.in_use[pages] = False

    def watch(self, ledger: Ledger) -> None:
        """Note every page that the ledger hands out and frees."""
        on_free, own = ledger._on_free, ledger.own

        def freed(pages: Ids) -> None:
            self.freed(np.asarray(pages))
            on_free(pages)

        def owned(pages: Ids) -> None:
            own(pages)
            self.allocated(self.admitting, np.asarray(pages))

        ledger._on_free, ledger.own = freed, owned  # type: ignore[method-assign]

    def kernel_access(self, queued: Actor, plane: int, pages: Pages, write: bool) -> Actor:
        """Called by a kernel as it runs, with the actor made when it was queued. Returns the one on record."""
        self.note(queued, WROTE if write else READ, pages, plane)
        return queued

    def note(self, actor: Actor, verb: str, pages: NDArray[Any], planes: NDArray[Any] | int | None = None) -> None:
        observer = self.observer
        entry = Entry(observer.next_step(), observer.clock(), actor, verb, self.name, pages, planes)
        self.journal.add(entry)
        if observer.history is not None:
            observer.history.add(entry)

    def history(self, page: int, plane: int | None = None) -> PageHistory:
        return PageHistory(list(self.journal.entries), self.name, self.geometry.layout.planes, page, plane)

    def snapshot(self) -> Callable[[Actor, int, int], Finding]:
        """Tells later, from the journal as it is now, how a reader came to find wrong bytes in a page's plane."""
        entries, planes = list(self.journal.entries), self.geometry.layout.planes
        return lambda reader, page, plane: PageHistory(entries, self.name, planes, page, plane).wrong_content(reader)

    def leaks(self) -> Findings:
        """For a pool that should be empty."""
        found, (pages,) = Findings(), self.in_use.nonzero()
        if len(pages):
            found.report(self.history(int(pages[0])).leak(len(pages)), len(pages))
        return found
