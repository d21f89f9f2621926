"""What the testbed sees of one pool, kept apart from the cache's own books."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache import Geometry, Ledger
from kvcache.ledger import Pages
from stress.journal import Journal
from stress.order import Actor


class Witness:
    def __init__(self, name: str, geometry: Geometry) -> None:
        self.geometry = geometry
        self.journal = Journal()
        self.plane_names = [f"layer {layer} {component.name}" for layer, component in geometry.layout.planes]
        self.owners = np.full(geometry.num_pages + 1, None, object)
        self.worker = name
        self.admitting: str | None = None  # a link can be given a request's pages before the engine sees them

    def allocated(self, request: str, pages: Pages) -> None:
        self.owners[pages] = request
        self.journal.note(Actor(self.worker, request), "allocated", pages.copy())

    def loading(self, request: str, pages: Pages) -> None:
        self.journal.note(Actor(self.worker, request), "queued a load", pages.copy())

    def aborted(self, request: str, pages: Pages) -> None:
        self.journal.note(Actor(self.worker, request), "aborted", pages.copy())

    def watch(self, ledger: Ledger) -> None:
        """Note every page that the ledger frees."""
        on_free = ledger._on_free

        def freed(pages: Pages) -> None:
            self.journal.note(Actor(self.worker), "freed", pages.copy())
            on_free(pages)

        ledger._on_free = freed

    def kernel_access(self, request: str, plane: int, pages: Pages, write: bool) -> None:
        """Called by a kernel as it runs."""
        self.access(self.reader(request), plane, pages, write)

    def access(self, actor: Actor, plane: int, pages: NDArray[Any], write: bool) -> None:
        if write:
            self.journal.note(actor, "wrote", pages, self.plane_names[plane])

    def reader(self, request: str) -> Actor:
        return Actor(f"{self.worker}'s compute stream", request)
