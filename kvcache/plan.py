"""Which bytes go where. Every copy engine and link only executes one of these plans."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcache.errors import InvalidArgument
from kvcache.geometry import FEW_PAGES, Geometry, Offsets
from kvcache.ledger import Pages

_MIN_LOOP_BYTES = 2048  # below this, a Python call for each fragment costs more than copying twice
_FEW_FRAGMENTS = 256  # up to here, Python adds lengths up sooner than NumPy does
_MAX_SELECTIONS = 512  # of planes, remembered by a route: all of them, and each layer's


class CopyPlan(NamedTuple):
    """Byte offsets and lengths of fragments whose destinations do not overlap."""

    src: Offsets
    dst: Offsets
    length: Offsets

    @property
    def num_bytes(self) -> int:
        return sum(self.length.tolist()) if len(self.length) <= _FEW_FRAGMENTS else int(self.length.sum())

    def merged(self) -> "CopyPlan":
        """Join each fragment to the one before it where they are neighbours on both sides."""
        src, dst, length = self
        if len(length) < 2:
            return self
        first = np.ones(len(length), bool)
        first[1:] = (src[1:] != src[:-1] + length[:-1]) | (dst[1:] != dst[:-1] + length[:-1])
        (starts,) = first.nonzero()
        return CopyPlan(src[starts], dst[starts], np.add.reduceat(length, starts))

    def cells(self, cell_bytes: int) -> tuple[Offsets, Offsets]:
        """The source and destination of every cell. `cell_bytes` must divide all offsets and lengths."""
        counts = self.length // cell_bytes
        ramp = np.arange(counts.sum())
        starts = counts.cumsum() - counts
        return (
            (self.src // cell_bytes - starts).repeat(counts) + ramp,
            (self.dst // cell_bytes - starts).repeat(counts) + ramp,
        )


class _Selection(NamedTuple):
    """Some planes of a route. A run of pages (source, destination, count) is the fragments `bases + steps * run`."""

    bases: Offsets  # of shape (3, planes that are copied by whole pages, 1)
    steps: Offsets
    sliced: list[int]  # the planes of which only some heads are copied


class Route:
    """Plans copies from one pool to another. If they are different shards, it copies the heads that both have."""

    def __init__(self, src: Geometry, dst: Geometry) -> None:
        if (src.layout.whole, src.page_size) != (dst.layout.whole, dst.page_size):
            raise InvalidArgument("a copy needs the same layout and page size on both sides")
        self.src, self.dst = src, dst
        self.overlap = src.layout.overlap(dst.layout)
        self._page_first = src.page_first or dst.page_first
        # A column for each source plane: the base, page stride and token stride on each side, and the bytes a token.
        self._table = np.zeros((7, len(src.layout.planes)), np.int64)
        for n, (m, heads) in self.overlap.items():
            column = []
            for side, plane in ((src, n), (dst, m)):
                component = side.layout.planes[plane].component
                head_bytes = component.token_bytes // component.num_heads
                base = side.bases[plane] + (heads.start - component.first_head) * head_bytes
                column += [base, side.strides[plane], component.token_bytes]
            self._table[:, n] = *column, len(heads) * head_bytes
        self._select = lru_cache(_MAX_SELECTIONS)(partial(_select, self._table, set(self.overlap), src.page_size))

    def plan(self, src_pages: Pages, dst_pages: Pages, planes: Iterable[int] | None = None) -> CopyPlan:
        """Copy pages in the given source planes, or in all that overlap."""
        selection = self._select(tuple(self.overlap if planes is None else planes))
        grids = self._grids(src_pages, dst_pages, selection)
        if self.dst.page_first:
            grids = grids.transpose(0, 2, 1)
        columns = grids.reshape(3, -1)
        plan = CopyPlan(columns[0], columns[1], columns[2])
        if self._page_first:
            plan = plan.merged()
        if selection.sliced:
            by_token = self._by_token(src_pages, dst_pages, selection.sliced)
            plan = CopyPlan(*map(np.concatenate, zip(plan, by_token, strict=True)))
        return plan

    def plans_by_plane(self, src_pages: Pages, dst_pages: Pages, planes: list[int]) -> list[CopyPlan]:
        """A plan for each of these planes, made in one pass, between pools of one shard."""
        if self.src.layout != self.dst.layout:
            raise InvalidArgument("plans by plane need the same shard on both sides")
        grids = self._grids(src_pages, dst_pages, self._select(tuple(planes)))
        return [CopyPlan(*rows) for rows in zip(*grids, strict=True)]

    def _grids(self, src_pages: Pages, dst_pages: Pages, selection: _Selection) -> Offsets:
        """Sources, destinations and lengths, each with a row for each plane."""
        grids = selection.steps * self._runs(src_pages, dst_pages)
        grids += selection.bases  # in place: for a long prompt, most of the time goes to touching new memory
        return grids

    def _runs(self, src_pages: Pages, dst_pages: Pages) -> Offsets:
        """The first source page, first destination page and count of each run, in the shape (3, 1, runs).

        Between layer-first pools, neighbouring pages are neighbours in every plane, and so make one run.
        """
        if len(src_pages) != len(dst_pages):
            raise InvalidArgument("a copy needs the same number of pages on both sides")
        for pages, pool in ((src_pages, self.src), (dst_pages, self.dst)):
            if not pool.has_pages(pages):
                raise InvalidArgument(f"page ids must be from 0 to {pool.num_pages}")
        if self._page_first or len(src_pages) > FEW_PAGES:
            each = np.array((src_pages, dst_pages, np.ones_like(src_pages)), np.int64)
            return (each if self._page_first else np.array(CopyPlan(*each).merged()))[:, None]
        sources: list[int] = []
        destinations: list[int] = []
        counts: list[int] = []
        for a, b in zip(src_pages.tolist(), dst_pages.tolist(), strict=True):
            if counts and a - sources[-1] == b - destinations[-1] == counts[-1]:
                counts[-1] += 1
            else:
                sources.append(a)
                destinations.append(b)
                counts.append(1)
        return np.array(((sources,), (destinations,), (counts,)), np.int64)

    def _by_token(self, a: Pages, b: Pages, planes: list[int]) -> CopyPlan:
        src, src_stride, src_step, dst, dst_stride, dst_step, width = self._table[:, planes, None, None]
        offsets = np.arange(self.src.page_size)
        return CopyPlan(
            (src + src_stride * a[:, None] + src_step * offsets).ravel(),
            (dst + dst_stride * b[:, None] + dst_step * offsets).ravel(),
            width.repeat(len(a) * len(offsets)),
        )


def _select(table: Offsets, overlap: set[int], page_size: int, planes: tuple[int, ...]) -> _Selection:
    if not overlap.issuperset(planes):
        raise InvalidArgument("a copy needs its planes on both sides")
    chosen = np.array(planes, np.intp)
    whole = (table[[[2], [5]], chosen] == table[6, chosen]).all(axis=0)
    src, src_stride, _, dst, dst_stride, _, width = table[:, chosen[whole], None]
    bases, steps = np.array((src, dst, np.zeros_like(src))), np.array((src_stride, dst_stride, width * page_size))
    return _Selection(bases, steps, chosen[~whole].tolist())


def execute(plan: CopyPlan, src: NDArray[np.uint8], dst: NDArray[np.uint8]) -> None:
    """Run a plan between two arrays of bytes."""
    if plan.num_bytes >= _MIN_LOOP_BYTES * len(plan.length):
        for a, b, n in zip(plan.src.tolist(), plan.dst.tolist(), plan.length.tolist(), strict=True):
            dst[b : b + n] = src[a : a + n]
        return
    cell = int(np.gcd.reduce(np.concatenate(plan)))
    sources, destinations = plan.cells(cell)
    src_cells, dst_cells = (side[: len(side) // cell * cell].view(f"V{cell}") for side in (src, dst))
    dst_cells[destinations] = src_cells[sources]
