"""A real pool as the checker sees it: one cell for each page of each plane, however many bytes that is."""

from bisect import bisect
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcache import Geometry
from kvcache.geometry import Offsets
from kvcache.ledger import Pages
from stress.check.findings import Finding
from stress.check.journal import ALLOCATED, READ, WROTE, Journal
from stress.check.order import Cells, Clock, Operation, Race
from stress.check.shadowed import ShadowedPool, locate, runs
from stress.sanitizer.tracker import Tracker


class _Cells(Geometry):
    """The pool with each page of each plane shrunk to one byte. Neighbours stay neighbours."""

    @cached_property
    def sizes(self) -> Offsets:
        return np.ones(len(self.layout.planes), np.int64)


class Touched(NamedTuple):
    """What an access covers, in its own order."""

    cells: Cells
    pages: Pages
    planes: NDArray[np.int16] | int | None  # as in the journal


class RealPool(ShadowedPool):
    def __init__(self, tracker: Tracker, kind: str, geometry: Geometry) -> None:
        cells = _Cells(geometry.layout, geometry.num_pages, geometry.page_size, geometry.page_first)
        super().__init__(tracker, tracker.name, f"{tracker.name}'s {kind}", cells)
        self.journal = Journal(tracker.max_events)
        self.tracker, self._bytes = tracker, geometry
        self._stride = int(cells.strides[0])
        self._byte_bases = geometry.bases.tolist()
        self.all_planes = list(range(len(geometry.layout.planes)))
        num_ids = geometry.num_pages + 1
        self.sites = np.full(num_ids, None, object)  # the `Actor` that each page was last allocated by
        # These say what has happened to a page since it was allocated.
        self.granted = np.zeros(num_ids, bool)
        self.partly_landed = np.zeros(num_ids, bool)  # some of the ranks that write it have finished
        self.unawaited = np.zeros((len(self.all_planes), num_ids), bool)  # loaded, and the plane not asked for since

    def touched(self, offsets: Offsets, lengths: Offsets) -> Touched | None:
        """None for work that touches nothing. That includes work that does not fit its pool, which fails."""
        if not len(offsets) == len(lengths) > 0 or (shortest := lengths.min()) < 0:
            return None
        if offsets.min() < 0 or (offsets + lengths).max() > self._bytes.num_bytes:
            return None
        if not shortest:
            return self.touched(offsets[lengths > 0], lengths[lengths > 0])
        return self._within_planes(offsets, lengths) or self._across_planes(offsets, lengths)

    def report(self, op: Operation, touched: Touched, write: bool) -> None:
        with self.tracker.lock:
            self.note(op.actor, WROTE if write else READ, touched.pages, touched.planes)
            self._check(op, touched.cells, write)

    def touch_planes(self, op: Operation, planes: list[int], pages: Pages, write: bool) -> None:
        """One plane, or all."""
        self.report(op, Touched(self._cells(planes, pages), pages, planes[0] if len(planes) == 1 else None), write)

    def presume_read(self, name: str, after: Clock, plane: int, pages: Pages) -> None:
        """Check a read that may not happen. It leaves no trace, so nothing later has to be ordered after it."""
        tracker = self.tracker
        with tracker.lock:
            if race := tracker.order.unordered_write(after, self._shadow, self._cells([plane], pages)):
                cell, writer = race
                page = int(self._pages[cell])
                reader = tracker.actor(name, self.owners[page])
                self.note(reader, READ, pages, plane)
                tracker.race(lambda: self.history(page, plane).race(writer, True, reader, False))

    def allocated(self, request: str | None, pages: Pages) -> None:
        """A new owner may write its pages at once, and its kernels cannot be seen. So this counts as its write."""
        tracker = self.tracker
        with tracker.lock:
            super().allocated(request, pages)
            entry = self.journal.entries[-1]
            self.sites[pages] = entry.actor
            self.granted[pages] = self.partly_landed[pages] = self.unawaited[:, pages] = False
            op = tracker.begin(entry.actor)
            if race := tracker.order.access(op, self._shadow, self._cells(self.all_planes, pages), True):
                tracker.race(lambda: self._handed_out_early(race, entry.step))
            tracker.observe(tracker.end(op))

    def freed(self, pages: Pages) -> None:
        with self.tracker.lock:
            super().freed(pages)

    def _handed_out_early(self, race: Race, step: int) -> Finding:
        page = int(self._pages[race.cell])
        finding = self.history(page, int(self._planes[race.cell])).race(*race[1:])
        assert finding.second is not None
        what = f"the {'write' if race.first_wrote else 'read'} by {race.first}"
        summary = f"{race.second} allocated page {page} of {self.name}, and nothing shows that {what} had stopped."
        return replace(finding, summary=summary, second=replace(finding.second, verb=ALLOCATED, step=step))

    def _within_planes(self, offsets: Offsets, lengths: Offsets) -> Touched | None:
        """The quick way, for ranges that each stay in one plane. It is quickest if that is the same one for all."""
        real = self._bytes
        period = int(real.strides[0]) if real.page_first else real.num_bytes
        first, last = (bisect(self._byte_bases, int(offsets[end]) % period) - 1 for end in (0, -1))
        if first != last and real.page_first:
            return None
        planes = first if first == last else real.bases.searchsorted(offsets, "right") - 1
        strides, starts = real.strides[planes], offsets - real.bases[planes]
        pages = starts // strides
        ends = starts - pages * strides + lengths  # from the start of each range's first page
        if np.count_nonzero(ends > real.sizes[planes]):
            if real.page_first:
                return None
            counts = (ends - 1) // strides + 1
            pages, planes = runs(pages, counts), planes if isinstance(planes, int) else planes.repeat(counts)
        if pages.min() < 0 or pages.max() > real.num_pages:
            return None
        cells = pages * self._stride + self.geometry.bases[planes]
        return Touched(cells, pages.astype(np.int32), planes if isinstance(planes, int) else planes.astype(np.int16))

    def _across_planes(self, offsets: Offsets, lengths: Offsets) -> Touched:
        first = self._cell_at(offsets)
        cells = runs(first, self._cell_at(offsets + lengths - 1) - first + 1)
        return Touched(cells, self._pages.take(cells), self._planes.take(cells))

    def _cell_at(self, offsets: Offsets) -> Cells:
        planes, pages = locate(self._bytes, offsets)
        return self.geometry.bases.take(planes) + pages * self._stride

    def _cells(self, planes: list[int], pages: Pages) -> Cells:
        cells: Cells = np.multiply(pages, self._stride, dtype=np.int64) if self._stride > 1 else pages.astype(np.int64)
        if len(planes) > 1:
            return (self.geometry.bases[planes, None] + cells).ravel()
        cells += self.geometry.bases[planes[0]]
        return cells
