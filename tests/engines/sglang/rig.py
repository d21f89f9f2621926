"""SGLang's own pools, factory and controllers, on a machine with no GPU. The benchmark uses them too."""

import hashlib
import json
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import torch

from benchmarks.sglang_stand_in import stand_in_for_gpu_packages

torch.set_num_threads(1)  # as in a scheduler that has a GPU
stand_in_for_gpu_packages()
with warnings.catch_warnings(action="ignore"):
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler_components import weight_updater  # noqa: F401
    from sglang.srt.mem_cache import memory_pool, memory_pool_host
    from sglang.srt.mem_cache.deepseek_v4_buffer_info import DSV4StateBufferInfo
    from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer  # noqa: F401
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController, PrefetchOperation  # noqa: F401
    from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_pool_entry
    from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, mla
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
    from sglang.srt.runtime_context import SpawnRanks, get_context, get_flags, publish, reset_context  # noqa: F401
    from sglang.srt.server_args import ServerArgs

PLUG_IN = {"backend_name": "kvfence", "module_path": "kvfence.sglang", "class_name": "KVFenceStorage"}
PAGE, NUM_PAGES, LAYERS = 64, 16, 3


def mha_pool(layout="page_first", *, page=PAGE, num_pages=NUM_PAGES, layers=LAYERS, heads=2, dim=16, **options):
    options.setdefault("dtype", torch.bfloat16)
    device = memory_pool.MHATokenToKVPool(
        page, page, head_num=heads, head_dim=dim, layer_num=layers, device="cpu", enable_memory_saver=False, **options
    )
    info = device.get_device_pool_infos()[0].buffer_info
    sizes = {"device_capacity_tokens": (num_pages - 1) * page, "start_layer": 0, "end_layer": layers}
    return device, mha.get_mha_host_pool_cls(info)(info, 1, 0, page, layout, pin_memory=False, **sizes)


def mla_pool(layout="page_first", *, page=PAGE, num_pages=NUM_PAGES, layers=LAYERS, rank=64):
    device = memory_pool.DSATokenToKVPool(page, page, rank, torch.bfloat16, 64, layers, "cpu", 128, False, rank + 64)
    info = device.get_device_pool_infos()[0].buffer_info
    sizes = {"device_capacity_tokens": (num_pages - 1) * page, "start_layer": 0, "end_layer": layers}
    return device, mla.MLATokenToKVPoolHost(
        info, 1, 0, page, layout, pin_memory=False, target_layer_num=layers, **sizes
    )


def indexer_pool(device, anchor):
    info = device.get_device_pool_infos()[1].buffer_info
    return dsa.DSAIndexerPoolHost(
        info,
        layer_mapping={layer: layer for layer in range(len(info.buffers))},
        target_device_layer_num=device.layer_num,
        num_host_pages=anchor.page_num,
        transfer_page_size=anchor.page_size,
        layout=anchor.layout,
        buffer_device="cpu",
        dtype=device.store_dtype,
        pin_memory=False,
    )


def k_only_pool(anchor):
    device = memory_pool.MHATokenToKOnlyPool(PAGE, PAGE, torch.bfloat16, 1, 16, LAYERS, "cpu", False)
    return mha.MHATokenToKOnlyPoolHost(device.get_device_pool_infos()[0].buffer_info, anchor, anchor.layout, False)


def mamba_pool(layout="page_first"):
    states = mamba.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 4, 2, 8, 8),
        conv=(torch.zeros(LAYERS, 4, 24, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(4, 5),),
    )
    return mamba.MambaPoolHost(states, 1, 0, device_capacity=NUM_PAGES - 1, pin_memory=False, layout=layout)


def deepseek_v4_pools(layout):
    buffers = [torch.zeros(4, 200, dtype=torch.uint8) for _ in range(LAYERS)]
    states = [DSV4StateBufferInfo(pages=torch.zeros(2, 96, dtype=torch.uint8), ring_size=4, dtype=torch.float)] * LAYERS
    options = {"layout": layout, "pin_memory": False}
    return {
        "kv": memory_pool_host.LogicalHostPool(NUM_PAGES * PAGE, PAGE, layout),
        "deepseek_v4_c4": memory_pool_host.DeepSeekV4PagedHostPool("c4", buffers, 200, NUM_PAGES, PAGE, **options),
        "deepseek_v4_c4_state": memory_pool_host.DeepSeekV4StateHostPool("state", states, NUM_PAGES, PAGE, **options),
    }


def launch(rank=0, dp_rank=None, **server_args):
    """Make this process one of a server's schedulers."""
    arguments = ServerArgs(**{"model_path": "dummy", "device": "cpu", "weight_version": "1", **server_args})
    reset_context()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=dp_rank))
    get_context().override("test", hicache_storage_backend="dynamic")


def controller(device, pools, extra_config, backend="dynamic", model_name="a model"):
    """A running controller, given the command line's JSON. Lone pools get the plain one, as for decode offload."""
    config = HybridCacheController.parse_storage_backend_extra_config(json.dumps(extra_config))[0]
    kind, host = HiCacheController, pools
    if isinstance(pools, dict):
        common = {"device_pool": device, "layer_mapping": {}, "transfer_layer_id_max": device.layer_num}
        entries = [build_pool_entry(name=PoolName(name), host_pool=pool, **common) for name, pool in pools.items()]
        kind, host = HybridCacheController, HostPoolGroup(entries)
    allocator = SimpleNamespace(get_kvcache=lambda: device)
    options = {"storage_backend": backend, "model_name": model_name, "storage_backend_extra_config": config}
    with patch("sglang.srt.managers.cache_controller.ensure_native_hash"):  # which would compile it
        return kind(allocator, host, host.page_size, None, None, io_backend="direct", **options)


def detach(controller):
    """SGLang's last thread would sleep for a second if it were woken before the one that feeds it had ended."""
    controller.storage_stop_event.set()
    controller.prefetch_buffer.put(None)
    if controller.prefetch_io_aux_thread is not None:
        controller.prefetch_io_aux_thread.join()
    controller.detach_storage_backend()


def chain(label, count):
    return [hashlib.sha256(f"{label}/{n}".encode()).hexdigest() for n in range(count)]


def slots(pool, pages):
    return (torch.as_tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()
