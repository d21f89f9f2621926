"""SGLang's and vLLM's KV-cache managers as contenders, each set up at its fastest. Each runs in its own environment."""

from array import array
from itertools import count
from types import SimpleNamespace

import numpy as np
import torch
from bookkeeping_driver import Driver
from sglang_stand_in import stand_in_for_gpu_packages

MAX_BATCH = 256
MAX_NEW_TOKENS = 4096


class SGLang(Driver):
    """The unified radix cache on its Rust tree.

    A prompt's pages come from `alloc`. Its scheduler's `alloc_extend` is a Triton kernel, with a slow CPU fallback.
    """

    def __init__(self, page_size, pool_tokens, max_tokens):
        stand_in_for_gpu_packages()
        from sglang.srt.managers.req import Req
        from sglang.srt.managers.req_types import FINISH_LENGTH
        from sglang.srt.mem_cache import allocation, common
        from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
        from sglang.srt.mem_cache.cache_init_params import CacheInitParams
        from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
        from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
        from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
        from sglang.srt.runtime_context import publish
        from sglang.srt.sampling.sampling_params import SamplingParams
        from sglang.srt.server_args import ServerArgs

        settings = ServerArgs(model_path="dummy", device="cpu", page_size=page_size, attention_backend="torch_native")
        publish(settings, role="scheduler")
        ids, sampling = map(str, count()), SamplingParams(max_new_tokens=MAX_NEW_TOKENS)
        self.native = lambda tokens: Req(next(ids), "", array("q", tokens.tobytes()), sampling)
        self._allocation, self._release, self._finished = allocation, common.release_kv_cache, FINISH_LENGTH(1)
        self._page_size = page_size
        self._rows = ReqToTokenPool(MAX_BATCH, max_tokens + MAX_NEW_TOKENS, "cpu", False)
        pages = PagedTokenToKVPoolAllocator(pool_tokens, page_size, torch.bfloat16, "cpu", None, False)
        pages.use_triton_kernels = pages.supports_fused_decode_write = False
        self._tree = UnifiedRadixCache(
            CacheInitParams(
                disable=False,
                req_to_token_pool=self._rows,
                token_to_kv_pool_allocator=pages,
                page_size=page_size,
                tree_slots=(TreeSlot(component="FULL", family=TREE_TOKEN),),
                tree_core_backend="rust",
            )
        )
        if self._tree._tree_core_backend != "rust":
            raise RuntimeError("SGLang has fallen back to its slower tree")

    def admit(self, request):
        tree, size = self._tree, self._page_size
        request.init_next_round_input(tree)
        request.lock = tree.lock(request.last_node)
        hits, length = request.prefix_len, len(request.origin_input_ids)
        (row,) = self._rows.alloc([request])
        if hits:
            self._rows.write((row, slice(0, hits)), tree.prefix_device_indices(request))
        slots = self._allocation.alloc_token_slots(tree, -((hits - length) // size) * size)
        self._rows.write((row, slice(hits, length)), slots[: length - hits])
        request.extend_end = length
        request.kv.set_row_len(length)
        return request, hits

    def finish(self, request):
        request.finished_reason = self._finished
        self._release(request, self._tree, checkpoint=True)

    def decoder(self, requests):
        rows = torch.tensor([request.kv.req_pool_idx for request in requests])
        lengths = torch.tensor([len(request.origin_input_ids) for request in requests])
        batch = SimpleNamespace(
            reqs=requests,
            tree_cache=self._tree,
            req_to_token_pool=self._rows,
            req_pool_indices=rows,
            req_pool_indices_cpu=rows,
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            maybe_evict_swa=lambda: None,
            model_config=SimpleNamespace(is_encoder_decoder=False),
        )

        def step(tokens):
            for request, token in zip(requests, tokens, strict=True):
                request.output_ids.append(token)
            self._allocation.alloc_for_decode_default(batch, 1)
            lengths.add_(1)

        return step


class VLLM(Driver):
    """`KVCacheManager` with xxhash, which is faster than its default of SHA-256."""

    def __init__(self, page_size, pool_tokens, max_tokens):
        from vllm.sampling_params import SamplingParams
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1.core.kv_cache_manager import KVCacheManager
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
        from vllm.v1.request import Request, RequestStatus

        init_none_hash(hash_function := get_hash_fn_by_name("xxhash"))
        ids, sampling = map(str, count()), SamplingParams(max_tokens=MAX_NEW_TOKENS)
        self.native = lambda tokens: Request(next(ids), tokens.astype(np.int32), sampling, None)
        self._hasher, self._running = get_request_block_hasher(page_size, hash_function), RequestStatus.RUNNING
        spec = AttentionSpec(block_size=page_size, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
        policy = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        config = KVCacheConfig(pool_tokens // page_size + 1, [], [KVCacheGroup({"layer0": spec}, policy, page_size)])
        self._manager = KVCacheManager(
            config, max_tokens + MAX_NEW_TOKENS, scheduler_block_size=page_size, hash_block_size=page_size
        )

    def admit(self, request):
        """`allocate_slots` also commits the whole pages."""
        manager = self._manager
        manager.new_step_starts()
        blocks, hits, _ = manager.get_computed_blocks(self._hashed(request))
        if manager.allocate_slots(request, request.num_tokens - hits, hits, blocks) is None:
            raise MemoryError("vLLM's pool has no room")
        manager.get_block_ids(request.request_id)  # the page table that its workers are sent
        request.num_computed_tokens = request.num_tokens
        return request, hits

    def finish(self, request):
        self._manager.free(request)

    def decoder(self, requests):
        for request in requests:
            request.status = self._running

        def step(tokens):
            self._manager.new_step_starts()
            for request, token in zip(requests, tokens, strict=True):
                request.append_output_token_ids(token)
                if self._manager.allocate_slots(request, 1) is None:
                    raise MemoryError("vLLM's pool has no room")
                request.num_computed_tokens += 1

        return step

    def _hashed(self, request):
        """A request is made without its hasher, so that its hashing is timed and the rest of its making is not."""
        request._block_hasher = self._hasher
        request.update_block_hashes()
        return request


class PrehashedVLLM(VLLM):
    """What is left for the engine's process when a front end sends each prompt's hashes with it."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        unhashed = self.native
        self.native = lambda tokens: self._hashed(unhashed(tokens))
