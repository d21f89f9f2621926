"""What the library needs from a device. One contract suite runs over every implementation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvcache.fence import Fence
from kvcache.geometry import Geometry, Offsets
from kvcache.plan import CopyPlan


class Memory(Protocol):
    @property
    def array(self) -> NDArray[np.uint8]:
        """All the bytes, as an array of the device's own kind."""

    @property
    def address(self) -> int: ...

    @property
    def gpu(self) -> int | None:
        """The CUDA device that has the memory, or None for host memory."""


class Stream(Protocol):
    """Runs work in the order queued, and in no order with other streams. No method blocks.

    Each fence that a stream returns is a recorded event. If a kernel fails, so does every later event on
    its stream, since any later work may have read its output. A copy's failure is its own.
    """

    def launch(self, kernel: Callable[[], object]) -> Fence:
        """It fails by raising. On a GPU it is called at once, and must only queue work on CuPy's current stream."""

    def copy(self, plan: CopyPlan, src: Memory, dst: Memory) -> Fence:
        """The source is read when the copy runs, not when it is queued."""

    def copy_each(self, plans: Sequence[CopyPlan], src: Memory, dst: Memory) -> list[Fence]:
        """`copy` for each plan in turn. On a GPU it takes much less of the caller's time."""

    def checksum(self, memory: Memory, offsets: Offsets, lengths: Offsets, out: list[int]) -> Fence:
        """Append to `out` a checksum of the fragments' bytes in order, however they are split.

        Real devices all give the CRC32C, so the two ends of a link need not be of one kind.
        """

    def record(self) -> Fence:
        """An event for all the work queued so far."""

    def wait(self, event: Fence) -> None:
        """Hold back later work until one of this device's events has stopped, whether or not it failed."""


class Device(Protocol):
    @property
    def compute(self) -> Stream: ...

    @property
    def load(self) -> Stream: ...

    @property
    def write_back(self) -> Stream: ...

    def allocate(self, geometry: Geometry) -> Memory:
        """Zeroed memory that kernels can use."""

    def allocate_host(self, geometry: Geometry) -> Memory:
        """Zeroed host memory that this device's streams can copy to and from."""

    def order_caller(self, arrays: bool = False) -> None:
        """Order the calling thread's own tensor operations after the work queued on `compute`.

        With `arrays`, those on the device's own kind of array too, which on a GPU have their own current stream.
        """


@dataclass(frozen=True)
class Pool:
    """Pages in memory, as tiers and links see them. Engines reach them through `KVCache.tensor`."""

    geometry: Geometry
    memory: Memory
    device: Device
