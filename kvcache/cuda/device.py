"""The CUDA device."""

from contextlib import ExitStack
from typing import Self

from kvcache.cuda.compute import ComputeStream
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.kernels import ENGINE_BYTES
from kvcache.cuda.memory import CudaMemory, PinnedMemory
from kvcache.cuda.stream import CudaStream
from kvcache.geometry import Geometry

COPY_BLOCKS = 8  # they keep 256 KiB of reads in flight, a few times what PCIe 5 carries in one round trip


class CudaDevice:
    """One GPU. `compute` is torch's current stream, and loads and write-backs have streams of their own.

    Neither of those waits for compute. The cache hands out a page only after seeing its compute stop, and writes
    one back only after seeing its compute succeed, so the order is already established on the host.

    A copy takes at most `copy_blocks` multiprocessors, or none if its fragments average `engine_bytes` or more.
    """

    def __init__(self, gpu: int = 0, *, copy_blocks: int = COPY_BLOCKS, engine_bytes: int = ENGINE_BYTES) -> None:
        self.gpu = Gpu(gpu)
        with ExitStack() as streams:
            # Compute waits for loads, so they go first when a multiprocessor comes free.
            self.load = CudaStream(self.gpu, copy_blocks, engine_bytes, urgent=True)
            streams.callback(self.load.close)
            self.write_back = CudaStream(self.gpu, copy_blocks, engine_bytes)
            streams.callback(self.write_back.close)
            self.compute = ComputeStream(self.gpu)
            streams.callback(self.compute.close)
            self._streams = streams.pop_all()

    def allocate(self, geometry: Geometry) -> CudaMemory:
        """It blocks until the zeroing has finished, which no fence of the cache's would cover."""
        return CudaMemory(geometry.num_bytes, self.gpu.index)

    def allocate_host(self, geometry: Geometry) -> PinnedMemory:
        return PinnedMemory(self.gpu, geometry.num_bytes)

    def order_caller(self, arrays: bool = False) -> None:
        """The host does not wait: the caller's current stream does."""
        self.compute.order_caller(arrays)

    def close(self) -> None:
        """Finish the queued work."""
        self._streams.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
