"""Layouts, and the pool's planes as tensors."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvcache import Component, HostDevice, InvalidArgument, KVCache, Layout, Shard, Unavailable
from tests.kvcache.helpers import counts, gated, hit, prompt, wait

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
SPARSE = Layout.mla(3, 10, "fp8", indexer_dim=3, extra=[Component("scale", 1, 1, "fp32", layers=(2, 0))])
GQA = Layout.mha(4, 4, 8, "bf16", extra=[Component("draft", 2, 8, "fp16", layers=(3,))])


@pytest.fixture
def device():
    with HostDevice() as device:
        yield device


def names(layout):
    return [(layer, component.name) for layer, component in layout.planes]


def test_planes_come_in_the_order_that_a_forward_pass_reads_them():
    assert [f"{name}{layer}" for layer, name in names(SPARSE)] == [
        *("indexer0", "latent0", "scale0", "indexer1", "latent1", "indexer2", "latent2", "scale2")
    ]
    assert SPARSE.token_bytes == 3 * (3 + 10) + 2 * 4
    assert GQA.token_bytes == 4 * 2 * 4 * 8 * 2 + 2 * 8 * 2


@pytest.mark.parametrize("pp_size", [1, 2, 3])
@pytest.mark.parametrize("tp_size", [1, 2, 4, 8])
def test_shards_cover_every_head_and_share_one_only_when_they_must(tp_size, pp_size):
    def heads(layout):
        return [(layer, c.name, head) for layer, c in layout.planes for head in c.heads]

    shards = [GQA.shard(Shard(tp, tp_size, pp, pp_size)) for pp in range(pp_size) for tp in range(tp_size)]
    found = [head for shard in shards for head in heads(shard)]
    copies = {component.name: max(tp_size // component.num_heads, 1) for component in GQA.components}
    assert sorted(found) == sorted(head for head in heads(GQA) for _ in range(copies[head[1]]))
    assert [(shard.whole, shard.part.rank) for shard in shards] == [(GQA, rank) for rank in range(len(shards))]


def test_an_uneven_stage_keeps_its_layers_numbers():
    assert names(SPARSE.shard(Shard(pp_rank=1, pp_size=2, layers=(2, 3)))) == names(SPARSE)[-3:]


BAD = {
    "no layers": lambda: Layout.mha(0, 1, 1, "fp16"),
    "no heads": lambda: Layout.mha(1, 0, 1, "fp16"),
    "unknown dtype": lambda: Layout.mla(1, 1, "float16"),
    "torch dtype": lambda: Layout.mla(1, 1, torch.float16),
    "no components": lambda: Layout(1, ()),
    "not a component": lambda: Layout(1, ("k",)),
    "same name": lambda: Layout.mha(1, 1, 1, "fp16", extra=[Component("k", 1, 1, "fp16")]),
    "layer past the end": lambda: Layout(2, (Component("k", 1, 1, "fp16", layers=(2,)),)),
    "rank past the end": lambda: Shard(tp_rank=2, tp_size=2),
    "heads do not divide": lambda: GQA.shard(Shard(tp_size=3)),
    "more stages than layers": lambda: GQA.shard(Shard(pp_size=5)),
    "stage past the end": lambda: GQA.shard(Shard(layers=(2, 5))),
    "shard of a shard": lambda: GQA.shard(Shard()).shard(Shard()),
    "component not in this layer": lambda: SPARSE.plane_id(1, "scale"),
    "negative layer": lambda: SPARSE.plane_id(-1, "latent"),
}


@pytest.mark.parametrize("make", BAD.values(), ids=BAD)
def test_a_bad_layout_is_refused(make):
    with pytest.raises(InvalidArgument):
        make()


@pytest.mark.parametrize("layout", [SPARSE, GQA, GQA.shard(Shard(1, 2, 1, 2))], ids=["sparse", "gqa", "shard"])
def test_each_plane_is_an_aligned_view_of_its_own_part_of_the_pool(device, layout):
    cache = KVCache(5, 3, layout=layout, device=device)
    for n, (layer, component) in enumerate(layout.planes, 1):
        tensor = cache.tensor(layer, component.name)
        assert (tensor.shape, tensor.dtype) == (
            (6, 3, component.num_heads, component.head_dim),
            DTYPES[component.dtype],
        )
        assert tensor.is_contiguous() and tensor.data_ptr() % 256 == 0
        assert tensor.data_ptr() == cache.array(layer, component.name).ctypes.data
        tensor.view(torch.uint8).fill_(n)
    for n, (_, component) in enumerate(layout.planes, 1):
        assert (cache.pool.memory.array == n).sum() == 6 * 3 * component.token_bytes


def attend(query, keys, values):
    """Each argument is (tokens, heads, dim). There is no fp8 attention on a CPU, so that is widened first."""
    dtype = torch.float32 if keys.element_size() == 1 else keys.dtype
    return scaled_dot_product_attention(*(t.to(dtype).transpose(0, 1) for t in (query, keys, values)), enable_gqa=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["mha", "gqa", "mla"])
def test_attention_over_the_pool_equals_attention_over_plain_tensors(device, kind, dtype):
    layout = Layout.mla(2, 8, dtype) if kind == "mla" else Layout.mha(2, 4 if kind == "mha" else 2, 8, dtype)
    cache, rng = KVCache(8, 4, layout=layout, device=device), torch.Generator().manual_seed(0)
    plain = {
        (layer, c.name): torch.randn(19, c.num_heads, 8, generator=rng).to(DTYPES[dtype]) for layer, c in layout.planes
    }
    for length, cached in ((10, 0), (19, 8)):
        cache.acquire([-1])  # so that the pages are not one run
        seq = cache.acquire(prompt(0, length))
        assert seq.cached_tokens == cached
        for plane, rows in plain.items():
            cache.tensor(*plane).flatten(0, 1)[seq.slots(cached, length)] = rows[cached:length]
        seq.commit()
    query, table = torch.randn(1, 4, 8, generator=rng), torch.from_numpy(cache.block_table([seq]))[0]
    for layer in range(2):
        planes = [(layer, name) for name in (["latent"] * 2 if kind == "mla" else "kv")]
        paged = [cache.tensor(*plane)[table].flatten(0, 1)[:19] for plane in planes]
        assert torch.equal(attend(query, *paged), attend(query, *(plain[plane] for plane in planes)))


def test_commit_release_and_truncate_wait_for_queued_compute(device):
    cache = KVCache(6, 4, layout=GQA, device=device)
    committed, released, truncated = (cache.acquire(prompt(first, 8)) for first in (0, 100, 200))
    with gated(device.compute):
        kernel = cache.launch(0, "k", lambda plane: plane.fill(1))
        committed.commit()
        released.release()
        truncated.truncate(4)
        assert hit(cache, prompt(0, 8)) == 0 and counts(cache) == (0, 0, 3, 3) and truncated.fence().pending
    assert cache.array(0, "k").all() and kernel.succeeded
    assert hit(cache, prompt(0, 8)) == 8 and counts(cache) == (3, 0, 3, 0)


def test_a_failed_kernel_publishes_nothing(device):
    cache = KVCache(2, 4, layout=GQA, device=device)
    seq = cache.acquire(prompt(0, 8))
    cache.launch(0, "k", lambda plane: plane[99])
    cache.launch(0, "v", lambda plane: plane.fill(1))
    seq.commit()
    assert isinstance(wait(seq.fence()).error, IndexError)
    seq.release()
    assert counts(cache) == (2, 0, 0, 0)


def test_without_torch_a_tensor_says_what_to_install(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(Unavailable, match="install torch"):
        KVCache(2, 4, layout=GQA, device=device).tensor(0, "k")


def test_the_core_does_not_import_torch(pytestconfig):
    code = """
import sys, hicache, kvcache as kv
cache = kv.KVCache(2, 4, layout=kv.Layout.mla(1, 1, "bf16"), device=kv.HostDevice(), tier=hicache.HostTier(2))
cache.acquire([1]).release()
cache.array(0, "latent")
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath).returncode == 0
