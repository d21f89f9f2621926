"""Real bytes, whose every access goes to the order checker."""

import numpy as np

from kvcache import CopyPlan, Geometry
from kvcache.geometry import Offsets
from kvcache.ledger import Pages
from stress.order import Cells, Operation
from stress.sim.world import Node
from stress.witness import Witness


class SimMemory(Witness):
    """The checker sees cells. By default a cell is one page of one plane."""

    gpu = None

    def __init__(self, node: Node, name: str, geometry: Geometry, cell_bytes: int | None = None) -> None:
        super().__init__(node.name, geometry)
        self.array = np.zeros(geometry.num_bytes, np.uint8)
        self.address: int = self.array.ctypes.data
        self._name = name
        self._world = node.world
        self._cell_bytes = cell_bytes or int(np.gcd.reduce(np.concatenate((geometry.sizes, geometry.bases))))
        self._shadow = node.world.checker.shadow(-(-geometry.num_bytes // self._cell_bytes))
        self._planes, self._pages = self._locate(np.arange(len(self._shadow.write)) * self._cell_bytes)
        node.memories.append(self)

    def touch(self, op: Operation, offsets: Offsets, lengths: Offsets, write: bool) -> None:
        """Report an access by a copy."""
        cells = self._cells(offsets, lengths)
        self._check(op, cells, write)
        if write and len(cells) and not self.geometry.page_first:
            planes, pages = self._planes.take(cells), self._pages.take(cells)
            for plane in range(planes.min(), planes.max() + 1):
                self.access(op.actor, plane, pages[planes == plane], write)

    def kernel_access(self, request: str, plane: int, pages: Pages, write: bool) -> None:
        op = self._world.kernel
        assert op is not None
        op.actor.request = request
        base, size = (int(side[plane]) // self._cell_bytes for side in (self.geometry.bases, self.geometry.sizes))
        cells = pages.astype(np.int64) * size + base
        self._check(op, cells if size == 1 else (cells[:, None] + np.arange(size)).ravel(), write)
        self.access(op.actor, plane, pages, write)

    def owner_at(self, offsets: Offsets) -> str | None:
        """The request that was last given the first of these bytes."""
        if self.admitting is not None:
            return self.admitting
        return self.owners[self._pages[offsets[0] // self._cell_bytes]] if len(offsets) else None

    def forget(self) -> None:
        """Its process is dead, so what lands here no longer matters."""
        del self._world.checker.shadows[self._shadow]

    def _check(self, op: Operation, cells: Cells, write: bool) -> None:
        world = self._world
        if self._shadow in world.checker.shadows and (race := world.checker.access(op, self._shadow, cells, write)):
            world.num_races += 1
            verbs = ("read", "write")
            world.first_race = world.first_race or (
                f"Nothing orders the {verbs[race.first_wrote]} by {race.first} and the {verbs[race.second_wrote]} "
                f"by {race.second} of {self._name} page {self._pages[race.cell]}, "
                f"{self.plane_names[self._planes[race.cell]]}."
            )

    def _cells(self, offsets: Offsets, lengths: Offsets) -> Cells:
        first = offsets // self._cell_bytes
        return CopyPlan(first, first, (offsets + lengths - 1) // self._cell_bytes - first + 1).cells(1)[0]

    def _locate(self, offsets: Offsets) -> tuple[Offsets, Offsets]:
        geometry = self.geometry
        if geometry.page_first:
            pages, inside = np.divmod(offsets, geometry.strides[0])
            return np.searchsorted(geometry.bases, inside, "right") - 1, pages
        planes = np.searchsorted(geometry.bases, offsets, "right") - 1
        return planes, np.minimum((offsets - geometry.bases[planes]) // geometry.strides[planes], geometry.num_pages)
