"""Context-parallel prefill in which each rank stores only its own layers.

    pip install '.[torch]'
    torchrun --standalone --nproc-per-node 4 examples/layer_split.py [--cuda]

Three turns of two conversations go through a pool that holds only one of them, so earlier turns come back from
host memory. Each rank checks its outputs against attention with no cache at all.
"""

import os
import sys

import torch
import torch.distributed as dist

from hicache import HostTier
from kvcache import CudaDevice, HostDevice, Layout, SplitCache, TorchCollective

LAYOUT = Layout.mla(num_layers=6, latent_dim=32, dtype="fp32", indexer_dim=8)
PAGE_SIZE = 16
CHUNK = 64


def embed(tokens, where):
    return torch.sin((torch.tensor(tokens, device=where)[:, None] + 1) * torch.arange(1, 33, device=where))


def layer_of_model(hidden, positions, through_cache):
    """`through_cache` takes the KV of these tokens, and gives that of the whole sequence so far."""
    keys = through_cache("indexer", hidden[:, :8])
    scores = hidden[:, :8] @ keys.T
    latents = through_cache("latent", hidden.cos())
    future = torch.arange(len(latents), device=hidden.device) > positions[:, None]
    return torch.sin(hidden + (scores + hidden @ latents.T).masked_fill(future, -torch.inf).softmax(-1) @ latents)


def prefill_chunk(cache, seq, tokens, start, stop, where):
    with cache.forward([seq], [(start, stop)]) as forward:
        positions = start + torch.from_numpy(forward.rows).to(where)  # this rank's share of the new tokens
        pages = torch.from_numpy(forward.block_table[0]).to(where)
        hidden = embed(tokens, where)[positions]
        for layer in range(LAYOUT.num_layers):

            def through_cache(component, rows, layer=layer):
                forward.write(layer, component, rows[:, None])
                return forward.tensor(layer, component)[pages].flatten(0, 2)[:stop]

            hidden = layer_of_model(hidden, positions, through_cache)
    seq.commit(stop)
    return positions, hidden


def serve(cache, tokens, where):
    """Every rank makes the same calls."""
    seq = cache.acquire(tokens)
    cached = seq.cached_tokens
    starts = range(cached, len(tokens), CHUNK)
    outputs = [prefill_chunk(cache, seq, tokens, at, min(at + CHUNK, len(tokens)), where) for at in starts]
    done = seq.fence()
    seq.release()
    while done.pending or cache.stats().draining:  # an engine serves other requests meanwhile
        cache.poll()
    if done.failed:
        raise done.error
    wanted = embed(tokens, where)
    for _ in range(LAYOUT.num_layers):
        wanted = layer_of_model(wanted, torch.arange(len(tokens), device=where), lambda _, rows: rows)
    for positions, hidden in outputs:
        torch.testing.assert_close(hidden, wanted[positions], atol=1e-3, rtol=0)
    return cached


def main():
    gpu = int(os.environ["LOCAL_RANK"]) if "--cuda" in sys.argv else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
    dist.init_process_group("gloo")
    where, device = ("cpu", HostDevice()) if gpu is None else ("cuda", CudaDevice(gpu))
    with device, TorchCollective(device) as collective, HostTier(64) as tier:
        cache = SplitCache(16, PAGE_SIZE, layout=LAYOUT, device=device, collective=collective, tier=tier)
        cached = []
        for length in (150, 200, 250):
            for first in (0, 1000):
                cached.append(serve(cache, list(range(first, first + length)), where))
                tier.flush()
        layers = sorted({plane.layer for plane in cache.layout.planes})
        print(f"rank {collective.rank} stores layers {layers}; its outputs are right; cached tokens {cached}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
