"""What GPUDirect RDMA needs from the CUDA driver: a dma-buf for the pool, and a flush of the NIC's writes."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from kvcache import Unavailable
from transport.errors import LinkError

# From cuda.h.
CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117
CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118
CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1
CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0
CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100
CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1

DRIVER = "libcuda.so.1"


class Gpu:
    """Works in the device's primary context, which is the one that torch and CuPy allocate in."""

    def __init__(self, ordinal: int) -> None:
        self._device, self._context = c_int(), c_void_p()
        try:
            self._driver = ctypes.CDLL(DRIVER)
            self._call("cuInit", 0)
            self._call("cuDeviceGet", byref(self._device), ordinal)
            ordering = self._attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            options = self._attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
            self.needs_flush = ordering < CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER
            if self.needs_flush and not options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST:
                raise Unavailable(f"GPU {ordinal} can neither order nor flush a NIC's writes, so RDMA to it is unsafe")
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        except (OSError, LinkError) as error:
            raise Unavailable(f"RDMA to a GPU needs an NVIDIA driver for CUDA 11.3 or later ({error})") from None

    def export(self, address: int, num_bytes: int) -> tuple[int, int]:
        """A dma-buf descriptor, which the caller closes, and the offset of `address` in it."""
        if not self._attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED):
            raise LinkError("the GPU or its driver has no dma-buf support")
        offset = address % mmap.PAGESIZE
        size = -(-(offset + num_bytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        fd = c_int()
        with self._current():
            where = c_uint64(address - offset), c_size_t(size)
            kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
            self._call("cuMemGetHandleForAddressRange", byref(fd), *where, kind, c_uint64(0))
        return fd.value, offset

    def flush(self) -> None:
        """Returns once kernels see all that the NIC has written. It cannot wait for packets on the wire."""
        if self.needs_flush:
            with self._current():
                target = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX
                self._call("cuFlushGPUDirectRDMAWrites", target, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)

    def close(self) -> None:
        self._call("cuDevicePrimaryCtxRelease_v2", self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _attribute(self, attribute: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise LinkError(f"{name} failed with CUDA error {status}")
