"""Which bytes go where. Every copy engine and link only executes one of these plans."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcache.errors import InvalidArgument
from kvcache.geometry import Geometry, Offsets
from kvcache.ledger import Pages

_MIN_LOOP_BYTES = 2048  # below this, a Python call for each fragment costs more than copying twice


class CopyPlan(NamedTuple):
    """Byte offsets and lengths of fragments whose destinations do not overlap."""

    src: Offsets
    dst: Offsets
    length: Offsets

    @property
    def num_bytes(self) -> int:
        return int(self.length.sum())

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


class Route:
    """Plans copies from one pool to another. If they are different shards, it copies the heads that both have."""

    def __init__(self, src: Geometry, dst: Geometry) -> None:
        if (src.layout.whole, src.page_size) != (dst.layout.whole, dst.page_size):
            raise InvalidArgument("a copy needs the same layout and page size on both sides")
        self.src, self.dst = src, dst
        self.overlap = src.layout.overlap(dst.layout)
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
        self._sliced = {n for n in self.overlap if len(set(self._table[[2, 5, 6], n].tolist())) > 1}

    def plan(self, src_pages: Pages, dst_pages: Pages, planes: Iterable[int] | None = None) -> CopyPlan:
        """Copy pages in the given source planes, or in all that overlap."""
        chosen = list(self.overlap if planes is None else planes)
        if not self.overlap.keys() >= set(chosen):
            raise InvalidArgument("a copy needs its planes on both sides")
        a, b = self._checked(src_pages, dst_pages)
        plan = self._by_page(a, b, [n for n in chosen if n not in self._sliced])
        if sliced := [n for n in chosen if n in self._sliced]:
            plan = CopyPlan(*map(np.concatenate, zip(plan, self._by_token(a, b, sliced), strict=True)))
        return plan

    def plans_by_plane(self, src_pages: Pages, dst_pages: Pages, planes: list[int]) -> list[CopyPlan]:
        """A plan for each of these planes, made in one pass, between pools of one shard."""
        if self.src.layout != self.dst.layout:
            raise InvalidArgument("plans by plane need the same shard on both sides")
        grids = self._grids(*self._checked(src_pages, dst_pages), planes)
        return [CopyPlan(*rows) for rows in zip(*grids, strict=True)]

    def _checked(self, src_pages: Pages, dst_pages: Pages) -> tuple[Offsets, Offsets]:
        if len(src_pages) != len(dst_pages):
            raise InvalidArgument("a copy needs the same number of pages on both sides")
        a, b = src_pages.astype(np.int64), dst_pages.astype(np.int64)
        for pages, pool in ((a, self.src), (b, self.dst)):
            if len(pages) and pages.view(np.uint64).max() > pool.num_pages:
                raise InvalidArgument(f"page ids must be from 0 to {pool.num_pages}")
        return a, b

    def _by_page(self, a: Offsets, b: Offsets, planes: list[int]) -> CopyPlan:
        plan = CopyPlan(*(grid.ravel("F" if self.dst.page_first else "C") for grid in self._grids(a, b, planes)))
        return plan.merged() if self.src.page_first or self.dst.page_first else plan

    def _grids(self, a: Offsets, b: Offsets, planes: list[int]) -> tuple[Offsets, Offsets, Offsets]:
        """Sources, destinations and lengths, with a row for each plane."""
        src, src_stride, _, dst, dst_stride, _, width = self._table[:, planes, None]
        lengths = width * self.src.page_size
        if not (self.src.page_first or self.dst.page_first):  # neighbouring pages are neighbours in every plane
            a, b, counts = CopyPlan(a, b, np.ones(len(a), np.int64)).merged()
            lengths = lengths * counts
        sources, destinations = src_stride * a, dst_stride * b
        sources += src  # in place: for a long prompt, most of the time goes to touching new memory
        destinations += dst
        return sources, destinations, np.broadcast_to(lengths, sources.shape)

    def _by_token(self, a: Offsets, b: Offsets, planes: list[int]) -> CopyPlan:
        src, src_stride, src_step, dst, dst_stride, dst_step, width = self._table[:, planes, None, None]
        offsets = np.arange(self.src.page_size)
        return CopyPlan(
            (src + src_stride * a[:, None] + src_step * offsets).ravel(),
            (dst + dst_stride * b[:, None] + dst_step * offsets).ravel(),
            width.repeat(len(a) * len(offsets)),
        )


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
