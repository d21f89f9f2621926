"""A pool whose every access goes to the order checker."""

import numpy as np

from kvcache import Geometry
from kvcache.geometry import Offsets
from kvcache.ledger import Pages
from stress.check.journal import READ, WROTE, Journal
from stress.check.observer import Observer
from stress.check.order import Cells, Operation
from stress.check.witness import Witness


class ShadowedPool(Witness):
    """The checker sees cells. By default a cell is one page of one plane."""

    def __init__(
        self, observer: Observer, worker: str, name: str, geometry: Geometry, cell_bytes: int | None = None
    ) -> None:
        super().__init__(observer, worker, name, geometry)
        self._cell_bytes = cell_bytes or int(np.gcd.reduce(np.concatenate((geometry.sizes, geometry.bases))))
        self._shadow = observer.order.shadow(-(-geometry.num_bytes // self._cell_bytes))
        planes, pages = locate(geometry, np.arange(len(self._shadow.write)) * self._cell_bytes)
        self._planes, self._pages = planes.astype(np.int16), pages.astype(np.int32)
        self._plane_cells = (
            np.stack((geometry.bases, geometry.strides, geometry.sizes), 1) // self._cell_bytes
        ).tolist()

    def touch(self, op: Operation, offsets: Offsets, lengths: Offsets, write: bool) -> None:
        """Report an access to ranges of bytes."""
        first = offsets // self._cell_bytes
        cells = runs(first, (offsets + (lengths - 1)) // self._cell_bytes - first + 1)
        self.note(op.actor, WROTE if write else READ, self._pages.take(cells), self._planes.take(cells))
        self._check(op, cells, write)

    def touch_pages(self, op: Operation, plane: int, pages: Pages, write: bool) -> None:
        base, stride, size = self._plane_cells[plane]
        cells = pages.astype(np.int64) * stride + base
        self.note(op.actor, WROTE if write else READ, pages, plane)
        self._check(op, cells if size == 1 else (cells[:, None] + np.arange(size)).ravel(), write)

    def owner_at(self, offsets: Offsets) -> str | None:
        """The request that was last given the first of these bytes."""
        return self.owners[self._pages[offsets[0] // self._cell_bytes]] if len(offsets) else None

    def forget(self) -> None:
        """Its process is dead, so what lands here no longer matters."""
        del self.observer.order.shadows[self._shadow]
        self.journal = Journal()  # the cycle collector may take a long time to reach the rest

    def _check(self, op: Operation, cells: Cells, write: bool) -> None:
        order = self.observer.order
        if self._shadow in order.shadows and (race := order.access(op, self._shadow, cells, write)):
            page, plane = int(self._pages[race.cell]), int(self._planes[race.cell])
            self.observer.race(lambda: self.history(page, plane).race(*race[1:]))


def runs(firsts: Cells, counts: Cells) -> Cells:
    """Every number in each run, end to end."""
    numbers = (firsts + counts - counts.cumsum()).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def locate(geometry: Geometry, offsets: Offsets) -> tuple[Offsets, Offsets]:
    """The plane and the page of each byte."""
    if geometry.page_first:
        pages, inside = np.divmod(offsets, geometry.strides[0])
        return np.searchsorted(geometry.bases, inside, "right") - 1, pages
    planes = np.searchsorted(geometry.bases, offsets, "right") - 1
    return planes, np.minimum((offsets - geometry.bases[planes]) // geometry.strides[planes], geometry.num_pages)
