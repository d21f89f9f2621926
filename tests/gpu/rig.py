"""A stream and two pools, on a real GPU or on the fake."""

from contextlib import closing

from kvcache.cuda.gpu import Gpu
from kvcache.cuda.memory import CudaMemory
from kvcache.cuda.stream import CudaStream
from tests.gpu.fake_cuda import FakeCuda
from tests.transport.pairs import PATIENCE_S, End, GpuEnd, assert_exactly


class Rig:
    def __init__(self, num_bytes, max_blocks, fake=None):
        self.fake = fake
        self.device = Gpu(0)
        self.stream = CudaStream(self.device, max_blocks)
        self.src, self.dst = CudaMemory(num_bytes, 0), CudaMemory(num_bytes, 0)
        end = End if fake else GpuEnd
        end(self.src, None).store_pattern()
        self.read = end(self.dst, None).read

    @classmethod
    def real_gpu(cls, num_bytes, max_blocks=32):
        return closing(cls(num_bytes, max_blocks))

    @classmethod
    def fake_gpu(cls, num_bytes, max_blocks=32):
        with FakeCuda().installed() as fake:
            return closing(cls(num_bytes, max_blocks, fake))

    def copy(self, plan):
        return self.stream.copy(plan, self.src, self.dst)

    def assert_copies(self, plan):
        fence = self.copy(plan)
        assert fence.wait(PATIENCE_S) and fence.succeeded
        assert_exactly(self.read(), plan)

    def close(self):
        self.stream.close()
