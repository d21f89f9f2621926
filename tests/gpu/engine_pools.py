"""Pools as an engine allocates them. Call these in a child, since the allocator's settings are per process."""

import os
from types import SimpleNamespace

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
