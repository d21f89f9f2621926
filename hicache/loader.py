"""Loads pages a plane at a time, so that compute on one layer overlaps the load of the next."""

from kvcache import Fence, Pool, Route
from kvcache.ledger import Pages


class Loader:
    def __init__(self, src: Pool, dst: Pool) -> None:
        self._src, self._dst = src, dst
        self._route = Route(src.geometry, dst.geometry)

    def load(self, src_pages: Pages, dst_pages: Pages) -> list[Fence]:
        """Queue the copies in the order that a forward pass reads them, and return each plane's event.

        The load stream need not wait for compute: a page that a kernel may touch is never handed out.
        """
        plans = [self._route.plan(src_pages, dst_pages, [plane]) for plane in self._route.overlap]
        return [self._dst.device.load.copy(plan, self._src.memory, self._dst.memory) for plan in plans]
