"""The host's half of `testbed.cu`.

These are raw kernels, loaded in advance. CuPy's array operations load code and upload indexes as they go, and either
may wait for the whole GPU, which would hide the race that a scenario has set up.
"""

import gc
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache import CudaDevice, Fence
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.kernels import as_words
from kvcache.cuda.memory import PinnedMemory

_CYCLES_PER_S = 2e9  # about the fastest that a multiprocessor runs
_MAX_GATE_S = 20.0
_BLOCK_THREADS = 256


def testbed_source() -> str:
    return files("stress").joinpath("testbed.cu").read_text()


class Delay:
    """A kernel that takes at least about this long."""

    def __init__(self, gpu: Gpu, duration_s: float, flag_address: int = 0) -> None:
        self._kernel = gpu.kernel(testbed_source(), "delay")
        self._arguments = as_words(flag_address, int(duration_s * _CYCLES_PER_S))

    def __call__(self) -> None:
        self._kernel((1,), (1,), self._arguments)


class Gate:
    """Like a `threading.Event`, but `wait` and `set` are kernels. Keep it until they have stopped."""

    def __init__(self, gpu: Gpu) -> None:
        self._flag = PinnedMemory(gpu, 8)
        self._raise = gpu.kernel(testbed_source(), "raise_flag")
        self.wait = Delay(gpu, _MAX_GATE_S, self._flag.mapped_address)
        gc.collect()  # freeing a dead pool waits for the whole GPU, so it must not happen behind a closed gate

    def set(self) -> None:
        self._raise((1,), (1,), as_words(self._flag.mapped_address))

    def set_from_host(self) -> None:
        self._flag.array[0] = 1


class StandIn:
    """What `Forward` does with NumPy, as one launch for each plane."""

    def __init__(self, device: CudaDevice) -> None:
        self._compute = device.compute
        self._kernel = device.gpu.kernel(testbed_source(), "stand_in")

    def queue(
        self,
        plane: NDArray[Any],
        salts: NDArray[np.uint32],
        digests: NDArray[np.uint32],
        pages: NDArray[np.int32],
        start: int,
        on_wrong: Callable[[int], object],
    ) -> Fence:
        """`on_wrong` gets the first position that held wrong bytes, if any, when the fence is seen to succeed."""
        stop = len(digests)

        def launch(table: int) -> None:
            arguments = (plane, *as_words(table, len(salts), plane.shape[1], start, stop))
            self._kernel((stop * len(salts) // _BLOCK_THREADS + 1,), (_BLOCK_THREADS,), arguments)

        rows = [np.asarray(row, np.int64) for row in ([stop], salts, digests, pages)]
        return self._compute.reduce(rows, launch, lambda first: on_wrong(first) if first < stop else None)
