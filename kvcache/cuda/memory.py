"""GPU memory: a pool's own, and another process's through CUDA IPC."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcache.checks import integer
from kvcache.cuda.gpu import Gpu
from kvcache.device import Memory
from kvcache.errors import InvalidArgument, Unavailable

_BLOCK_BYTES = 2 << 20  # cudaMalloc packs smaller allocations together, and a handle exposes the whole block
_HANDLE_BYTES = 64


class CudaMemory:
    """Zeroed memory with a cudaMalloc allocation to itself, so that exporting it exposes nothing else."""

    def __init__(self, num_bytes: int, gpu: int) -> None:
        num_bytes = integer(num_bytes, "num_bytes", low=1)
        device = Gpu(gpu)
        cuda = device.cupy.cuda
        self.gpu = device.index
        try:
            with device.current():
                allocation = cuda.Memory(-(-num_bytes // _BLOCK_BYTES) * _BLOCK_BYTES)
                device.runtime.memset(allocation.ptr, 0, allocation.size)
                device.runtime.deviceSynchronize()  # the memset is asynchronous, and no other stream waits for it
        except RuntimeError as error:
            raise Unavailable(f"GPU {gpu} could not allocate {num_bytes} bytes ({error})") from None
        self.address: int = allocation.ptr
        self.array: NDArray[np.uint8] = device.cupy.ndarray((num_bytes,), np.uint8, cuda.MemoryPointer(allocation, 0))


class Exported(NamedTuple):
    """A handle names a whole allocation, of which a pool may be only a part."""

    handle: bytes
    offset: int
    num_bytes: int


def export(device: Gpu, memory: Memory) -> Exported:
    """The memory must not be freed until every importer has closed it."""
    num_bytes = memory.array.nbytes
    try:
        allocation = device.allocation_at(memory.address)
        if memory.address + num_bytes > allocation.stop:
            raise RuntimeError("it spans several allocations")
        with device.current():
            handle = device.runtime.ipcGetMemHandle(allocation.start)
    except RuntimeError as error:
        raise Unavailable(
            f"CUDA IPC cannot export this pool ({error}). It must lie in one cudaMalloc allocation, which memory from "
            f"torch's expandable_segments, cudaMallocAsync or the virtual memory API does not. "
            f"Allocate it as a kvcache.cuda.memory.CudaMemory, or turn those off"
        ) from None
    return Exported(handle, memory.address - allocation.start, num_bytes)


class ImportedMemory:
    """Another process's memory, mapped for this device's kernels. It may lie on another GPU."""

    def __init__(self, device: Gpu, exported: Exported) -> None:
        handle, offset, num_bytes = exported
        if len(handle) != _HANDLE_BYTES or offset < 0 or num_bytes < 1:
            raise InvalidArgument("this does not describe exported GPU memory")
        self._device = device
        self.gpu = device.index
        with device.current():
            self._base: int = device.runtime.ipcOpenMemHandle(handle)
        self.address = self._base + offset
        try:
            # Plans are checked against this size, and one stray access would end every stream of the process.
            if self.address + num_bytes > device.allocation_at(self._base).stop:
                raise InvalidArgument("the exported memory does not fit in its allocation")
        except BaseException:
            self.close()
            raise
        cuda = device.cupy.cuda
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(self.address, num_bytes, None, device.index), 0)
        self.array: NDArray[np.uint8] = device.cupy.ndarray((num_bytes,), np.uint8, pointer)

    def close(self) -> None:
        """Once, after every copy that touches it has stopped."""
        with self._device.current():
            self._device.runtime.ipcCloseMemHandle(self._base)
