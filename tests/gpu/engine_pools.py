"""What tests run in a child: the allocator's settings are per process, and CUDA IPC needs two."""

import os
from types import SimpleNamespace

from kvcache.cuda.gpu import Gpu
from kvcache.cuda.memory import CudaMemory, ImportedMemory, export
from kvcache.cuda.stream import CudaStream
from stress.cuda_kernels import Delay
from tests.transport.pairs import GpuEnd, plan_of
from transport.links.cuda_ipc import CudaIpcLink


def torch_pool(allocator_settings, offset, num_bytes):
    """A link over part of a torch tensor, and a function that reads the whole tensor."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator_settings
    import torch

    whole = torch.zeros(2 * offset + num_bytes, dtype=torch.uint8, device="cuda:0")
    torch.cuda.synchronize()
    pool = whole[offset : offset + num_bytes]
    link = CudaIpcLink(SimpleNamespace(array=pool, address=pool.data_ptr(), gpu=0))
    return SimpleNamespace(link=link, read=lambda: whole.cpu().numpy())


def exported_pool(num_bytes):
    memory = CudaMemory(num_bytes, 0)
    return SimpleNamespace(memory=memory, handle=export(Gpu(0), memory).handle)


def queue_slow_writes(exported, interval_s):
    """Write another process's pool a byte at a time. All of it is queued when this returns."""
    gpu, source = Gpu(0), CudaMemory(exported.num_bytes, 0)
    GpuEnd(source, None).store(1)
    stream, target, delay = CudaStream(gpu), ImportedMemory(gpu, exported), Delay(gpu, interval_s)
    for n in range(exported.num_bytes):
        stream.copy(plan_of((n, n, 1)), source, target)
        stream.launch(delay)
