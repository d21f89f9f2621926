"""The sanitizer's overhead on the host device: a load, a transfer over shm and a decode step, with it off and on.

    python benchmarks/sanitizer.py [--repeats 15] [--sizes small large]

Its cost follows pages and planes, and not bytes. So pages here are tiny, which leaves the copies out of the times and
gives the largest ratios: the added milliseconds are what carries over to a real model. The variants take turns.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from hicache import HostTier
from kvcache import CopyPlan, HostDevice, KVCache, Layout
from kvfence import DecodeWorker, Network, PrefillWorker
from stress import Sanitizer

PAGE_SIZE = 64
VARIANTS = ("off", "on", "declared")


class Size(NamedTuple):
    num_layers: int
    num_pages: int  # of a prompt
    batch: int


SIZES = {"small": Size(4, 16, 8), "large": Size(61, 1024, 64)}


class Bench(ExitStack):
    def __init__(self, size, variant):
        super().__init__()
        self.size, self.variant = size, variant
        self.prompts = (np.full(size.num_pages * PAGE_SIZE, n) for n in range(1 << 30))

    def cache(self, num_pages, **options):
        layout = Layout.mla(self.size.num_layers, latent_dim=2, dtype="bf16", indexer_dim=1)
        device, sanitizer = self.enter_context(HostDevice()), None if self.variant == "off" else Sanitizer()
        if sanitizer is not None:
            self.callback(sanitizer.check)
        return KVCache(num_pages, PAGE_SIZE, layout=layout, device=device, sanitizer=sanitizer, **options)

    def forward(self, cache, reads, writes):
        for layer, component in cache.layout.planes:
            cache.array(layer, component.name)
            if self.variant == "declared":
                cache.sanitizer.declare(layer, component.name, reads=reads, writes=writes)


def load(bench):
    """From `acquire` until a pass over the loaded prefix has ended. Two prompts evict each other."""
    tier = bench.enter_context(HostTier(2 * bench.size.num_pages))
    cache, prompts = bench.cache(bench.size.num_pages, tier=tier), [next(bench.prompts) for _ in range(2)]
    for turn in range(1 << 30):
        start = time.perf_counter()
        seq = cache.acquire(prompts[turn % 2])
        bench.forward(cache, seq.pages, seq.pages[seq.cached_tokens // PAGE_SIZE :])
        seq.fence().wait()
        elapsed_s = time.perf_counter() - start
        seq.commit()
        seq.release()
        tier.flush()
        if turn >= 2:
            if cache.tier_stats()["host"].hit_tokens != (turn - 1) * (len(prompts[0]) - PAGE_SIZE):
                raise SystemExit("the prefix did not come from the host tier")
            yield elapsed_s


def transfer(bench):
    """From `receive` until decode is ready, sent layer by layer. Both ends run on this thread."""
    prefill, decode = (
        bench.enter_context(kind(bench.cache(bench.size.num_pages), Network(links=["shm"])))
        for kind in (PrefillWorker, DecodeWorker)
    )
    for prompt in bench.prompts:
        start = time.perf_counter()
        request, job = decode.receive("r", prompt, prefill.address), prefill.begin("r", prompt)
        bench.forward(prefill.cache, (), job.seq.pages)
        for layer in range(bench.size.num_layers):
            job.send(layer=layer)
        job.finish()
        while not (request.ready and job.fence.stopped):
            prefill.poll()
            decode.poll()
            if request.error is not None:
                raise request.error
        yield time.perf_counter() - start
        request.seq.release()


def decode_step(bench, busy=False):
    """One token for each of a batch, with a block table and every plane. Its contexts add up to 8 prompts."""
    size = bench.size
    cache = bench.cache(8 * size.num_pages + 64 * size.batch)
    seqs = [
        cache.acquire(next(bench.prompts)[: 8 * size.num_pages * PAGE_SIZE // size.batch]) for _ in range(size.batch)
    ]
    if busy:
        pool = cache.pool  # nobody asks for this copy's fence, and it touches only the padding page
        pool.device.load.copy(CopyPlan(*np.array([[0], [1], [1]])), pool.memory, pool.memory)
    while True:
        start = time.perf_counter()
        slots = cache.step(seqs, np.zeros(size.batch, np.int64))
        bench.forward(cache, cache.block_table(seqs), slots // PAGE_SIZE)
        yield time.perf_counter() - start


def busy_decode_step(bench):
    """The same while a copy on the load stream has not been seen to stop, so that every access has to be checked."""
    return decode_step(bench, busy=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    if not 1 <= options.repeats <= 1000:
        parser.error("--repeats must be from 1 to 1000")
    print("Median ms. `on` is the argument alone, and `declared` also declares a kernel for every plane.\n")
    print(
        f"| Work | Planes | Prompt pages | Batch | {' | '.join(VARIANTS)} |\n|---|---|---|---{'|---' * len(VARIANTS)}|"
    )
    for work in (load, transfer, decode_step, busy_decode_step):
        for size in map(SIZES.get, options.sizes):
            with ExitStack() as stack:
                runs = [work(stack.enter_context(Bench(size, variant))) for variant in VARIANTS]
                rounds = [[next(run) for run in runs] for _ in range(1 + options.repeats)][1:]
            cells = " | ".join(f"{1000 * statistics.median(times):,.2f}" for times in zip(*rounds, strict=True))
            shape = f"{2 * size.num_layers} | {size.num_pages:,} | {1 if work in (load, transfer) else size.batch}"
            print(f"| {work.__name__.replace('_', ' ')} | {shape} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
