"""Memory that kernels can reach: a pool's own, pinned host memory, and another process's through CUDA IPC."""

import mmap
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcache.checks import integer
from kvcache.cuda.gpu import Gpu
from kvcache.device import Memory
from kvcache.errors import InvalidArgument, Unavailable

_BLOCK_BYTES = 2 << 20  # cudaMalloc packs smaller allocations together, and a handle exposes the whole block
_HANDLE_BYTES = 64
_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped, for which CuPy has no names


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


class PinnedMemory:
    """Zeroed, page-aligned host memory that kernels can read and write.

    It is an ordinary mapping, locked in place, since torch's and CuPy's pinned pools round up to a power of two.
    """

    gpu = None

    def __init__(self, device: Gpu, num_bytes: int) -> None:
        num_bytes = integer(num_bytes, "num_bytes", low=1)
        try:
            mapping = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
            for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):  # a fork would copy every pinned page
                with suppress(OSError):
                    mapping.madvise(advice)
            self.array = np.frombuffer(mapping, np.uint8)
            self.address: int = self.array.ctypes.data
            with device.current():
                device.runtime.hostRegister(self.address, num_bytes, _PORTABLE_AND_MAPPED)
            weakref.finalize(self, _unpin, device, self.array).atexit = False
            self.mapped_address = device.mapped_address(self.address)
        except (OSError, OverflowError, RuntimeError) as error:
            raise Unavailable(f"could not pin {num_bytes} bytes of host memory ({error})") from None


def _unpin(device: Gpu, array: NDArray[np.uint8]) -> None:
    """It has the array, so the memory is still mapped. Streams hold the `PinnedMemory` until their copies stop."""
    with suppress(RuntimeError), device.current():
        device.runtime.hostUnregister(array.ctypes.data)


def kernel_address(memory: Memory) -> int:
    if isinstance(memory, PinnedMemory):
        return memory.mapped_address
    if memory.gpu is None:  # one stray access would end every stream of the process
        raise InvalidArgument("a GPU can reach only the host memory that CudaDevice.allocate_host gives")
    return memory.address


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
        self._device.close_ipc_mapping(self._base)
