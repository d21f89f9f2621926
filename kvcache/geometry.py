"""Where each page of each plane lies in a pool's memory."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvcache.layout import Layout

Offsets = NDArray[np.int64]
PLANE_ALIGNMENT = 256  # what CUDA gives an allocation, and attention kernels may assume
FEW_PAGES = 64  # up to here, Python gets through a list of pages sooner than NumPy gets started


@dataclass(frozen=True)
class Geometry:
    """Page p of plane n is the `sizes[n]` bytes at `bases[n] + p * strides[n]`, for p from 0 to `num_pages`.

    A device pool is layer-first, which makes a plane one tensor. A host pool is page-first, which makes
    a page one block.
    """

    layout: Layout
    num_pages: int
    page_size: int
    page_first: bool = False

    @cached_property
    def sizes(self) -> Offsets:
        return np.array([self.page_size * plane.component.token_bytes for plane in self.layout.planes], np.int64)

    @cached_property
    def strides(self) -> Offsets:
        return np.full_like(self.sizes, self.sizes.sum()) if self.page_first else self.sizes

    @cached_property
    def bases(self) -> Offsets:
        spans = self.sizes
        if not self.page_first:
            spans = -(-spans * (self.num_pages + 1) // PLANE_ALIGNMENT) * PLANE_ALIGNMENT
        return np.cumsum(spans) - spans

    def has_pages(self, pages: NDArray[np.int32]) -> bool:
        if len(pages) > FEW_PAGES:
            return bool(pages.min() >= 0 and pages.max() <= self.num_pages)
        ids = pages.tolist()
        return not ids or (min(ids) >= 0 and max(ids) <= self.num_pages)

    def extents(self, pages: NDArray[np.int32], planes: list[int]) -> tuple[Offsets, Offsets]:
        """The offset and length of each of these pages in each of these planes."""
        index = np.array(planes, np.intp)
        offsets = self.bases[index][:, None] + self.strides[index][:, None] * pages.astype(np.int64)
        return offsets.ravel(), self.sizes[index].repeat(len(pages))

    @property
    def num_bytes(self) -> int:
        return int(self.bases[-1] + self.num_pages * self.strides[-1] + self.sizes[-1])
