"""Loading a prefix from the host tier: its speed, and how long compute waits for it.

    python benchmarks/load.py --device host|cuda

A load is timed from the call of `KVCache.acquire` until its last plane has landed, so it includes matching,
allocating, planning and launching. Its device pages are scattered, and its bytes are checked. The contenders
take turns, and each ratio is the median of the rounds' own ratios.

For the wait, each layer computes for twice as long as it loads. The wait is what the load adds to a forward pass
over pages that are already on the device. The least that it can be is the load of one layer.
"""

import argparse
import gc
import json
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from hicache import HostTier
from kvcache import CopyPlan, CudaDevice, HostDevice, KVCache, Layout, Route, Unavailable
from kvcache.cuda.device import COPY_BLOCKS
from kvcache.cuda.kernels import ENGINE_BYTES
from kvcache.native import checksum
from stress.cuda_kernels import Delay

NUM_LAYERS = 32
PAGE_SIZE = 16
TARGET_SHARE, TARGET_SHARE_FROM_KIB = 0.9, 32  # on a GPU
TARGET_SPEEDUP = 2.0
TARGET_WAIT = 1.1


class OnHost:
    def __init__(self, options):
        self.device = HostDevice()
        self.busy_s = 0.0

    def finish(self, fence):
        fence.wait()

    def copy_call_each(self, plan, src, dst):
        def copy():
            source, destination = memoryview(src.array), memoryview(dst.array)
            for a, b, length in plan:
                destination[b : b + length] = source[a : a + length]

        return self.device.load.launch(copy)

    def kernel(self, duration_s):
        """It sleeps, as a thread does while its accelerator works, and keeps count since sleeps overrun."""

        def sleep():
            start = time.perf_counter()
            time.sleep(duration_s)
            self.busy_s += time.perf_counter() - start

        return sleep


class OnCuda:
    busy_s = 0.0

    def __init__(self, options):
        self.device = CudaDevice(options.gpu, copy_blocks=options.copy_blocks, engine_bytes=options.engine_kib << 10)

    def finish(self, fence):
        while fence.pending:  # `wait` would look only every half millisecond
            pass

    def copy_call_each(self, plan, src, dst):
        def copy():
            runtime, stream = self.device.gpu.runtime, self.device.gpu.cupy.cuda.get_current_stream().ptr
            call, kind = runtime.memcpyAsync, runtime.memcpyHostToDevice
            for a, b, length in plan:
                call(dst.address + b, src.address + a, length, kind, stream)

        return self.device.load.launch(copy)

    def kernel(self, duration_s):
        return Delay(self.device.gpu, duration_s)


class Case:
    """A prefix of random bytes that is on the host, in a cache with room for just that."""

    def __init__(self, side, fragment_bytes, total_bytes):
        self.side, self.device = side, side.device
        layout = Layout.mha(NUM_LAYERS, 1, fragment_bytes // PAGE_SIZE, "uint8")
        self.planes = list(range(len(layout.planes)))
        self.num_pages = max(total_bytes // (fragment_bytes * len(self.planes)), 1)
        self.num_bytes = self.num_pages * fragment_bytes * len(self.planes)
        self.cache = KVCache(
            self.num_pages + 1, PAGE_SIZE, layout=layout, device=self.device, tier=HostTier(self.num_pages)
        )
        self.tokens = np.arange(self.num_pages * PAGE_SIZE + 1)
        self.pool, self._random = self.cache.pool, np.random.default_rng(0)
        self._publish_random_bytes()

    def load(self, kernel=None):
        """Seconds until the load has landed, or with a kernel, until the forward pass has finished."""
        self._evict()
        if self.cache.match(self.tokens).hits["host"] != len(self.tokens) - 1:
            raise RuntimeError("the prefix is not on the host alone")
        return self.acquire(kernel)

    def acquire(self, kernel):
        self.side.busy_s, start = 0.0, time.perf_counter()
        seq = self.cache.acquire(self.tokens)
        for layer in range(NUM_LAYERS if kernel else 0):
            self.cache.launch(layer, "k", lambda array: None)
            self.cache.launch(layer, "v", lambda array: kernel())
        self.side.finish((self.device.compute if kernel else self.device.load).record())
        elapsed_s = time.perf_counter() - start - self.side.busy_s
        found = []
        extents = self.pool.geometry.extents(seq.pages[:-1], self.planes)
        self.side.finish(self.device.load.checksum(self.pool.memory, *extents, found))
        if found != [self._checksum]:
            raise RuntimeError("the load brought wrong bytes")
        self._release(seq)
        return elapsed_s

    def contiguous(self):
        whole = CopyPlan(*np.array([[0], [0], [self.num_bytes]]))
        return self._timed(partial(self.device.load.copy, whole))

    def call_for_each_page(self):
        """Of each plane, since a page is not contiguous on the device. Its planning is not timed."""
        host_pages, pages = (self._random.permutation(self.num_pages) + 1 for _ in range(2))
        route = Route(self._host_geometry, self.pool.geometry)
        plans = [route.plan(host_pages, pages, [plane]) for plane in self.planes]
        fragments = np.concatenate([np.stack(plan, 1) for plan in plans]).tolist()
        return self._timed(partial(self.side.copy_call_each, fragments))

    def _timed(self, copy):
        self._evict()
        start = time.perf_counter()
        self.side.finish(fence := copy(self._source, self.pool.memory))
        elapsed_s = time.perf_counter() - start
        if fence.error is not None:
            raise fence.error
        return elapsed_s

    def _publish_random_bytes(self):
        geometry = self.pool.geometry
        self._host_geometry = replace(geometry, page_first=True)
        self._source = source = self.device.allocate_host(geometry)
        source.array[:] = np.frombuffer(self._random.bytes(len(source.array)), np.uint8)
        self._evict()
        seq = self.cache.acquire(self.tokens)
        self.device.compute.copy(CopyPlan(*np.array([[0], [0], [len(source.array)]])), source, self.pool.memory)
        self._checksum = checksum(source.array, *geometry.extents(seq.pages[:-1], self.planes))
        seq.commit()
        self._release(seq)

    def _evict(self):
        """Also shuffles the free pages, so that a load's pages hold other bytes beforehand."""
        seqs = [self.cache.acquire([-1]) for _ in range(self.cache.num_pages)]
        for n in self._random.permutation(len(seqs)):
            seqs[n].release()
        self._settle()

    def _release(self, seq):
        seq.release()
        self._settle()

    def _settle(self):
        while self.cache.poll() or self.cache.stats().draining:
            time.sleep(0.001)


def measure(case, num_rounds):
    rounds = [(case.load(), case.contiguous(), case.call_for_each_page()) for _ in range(1 + num_rounds)][1:]
    load_s, contiguous_s, _ = map(median, zip(*rounds, strict=True))
    kernel = case.side.kernel(2 * load_s / NUM_LAYERS)
    waits = [(case.load(), case.load(kernel) - case.acquire(kernel)) for _ in range(num_rounds)]
    return {
        "load_gb_s": case.num_bytes / load_s / 1e9,
        "contiguous_gb_s": case.num_bytes / contiguous_s / 1e9,
        "share_of_contiguous": median(contiguous / load for load, contiguous, _ in rounds),
        "speedup_over_page_calls": median(calls / load for load, _, calls in rounds),
        "wait_ms": 1e3 * median(wait for _, wait in waits),
        "wait_in_layer_loads": median(wait / (load / NUM_LAYERS) for load, wait in waits),
    }


def report(results, on_gpu):
    def verdict(met):
        return "met" if met else "MISSED"

    print("fragment   load GB/s   contiguous   share            vs page calls     compute waits (layer loads)")
    for kib, row in results.items():
        share, speedup, wait = row["share_of_contiguous"], row["speedup_over_page_calls"], row["wait_in_layer_loads"]
        judged = verdict(share >= TARGET_SHARE) if on_gpu and kib >= TARGET_SHARE_FROM_KIB else ""
        print(
            f"{kib:4} KiB {row['load_gb_s']:11.1f} {row['contiguous_gb_s']:12.1f} {share:7.0%} {judged:7} "
            f"{speedup:7.2f}x {verdict(speedup >= TARGET_SPEEDUP):7} "
            f"{row['wait_ms']:7.2f} ms = {wait:.2f} {verdict(wait <= TARGET_WAIT)}"
        )
    print(
        f"Targets: {TARGET_SHARE:.0%} of a contiguous copy from {TARGET_SHARE_FROM_KIB} KiB on a GPU, "
        f"{TARGET_SPEEDUP:.0f}x a copy call for each page, and a wait of {TARGET_WAIT} layer loads."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["host", "cuda"], default="host")
    parser.add_argument("--fragment-kib", type=positive, nargs="+", default=[4, 32, 128], help="a page of one plane")
    parser.add_argument("--mib", type=positive, default=1024, help="the prefix; it needs three times this in memory")
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--copy-blocks", type=positive, default=COPY_BLOCKS, help="CudaDevice's copy_blocks")
    parser.add_argument("--engine-kib", type=positive, default=ENGINE_BYTES >> 10, help="CudaDevice's engine_bytes")
    parser.add_argument("--json", action="store_true")
    options, results = parser.parse_args(), {}
    try:
        side = (OnCuda if options.device == "cuda" else OnHost)(options)
    except Unavailable as error:
        parser.exit(2, f"{error}\n")
    with closing(side.device):
        for kib in options.fragment_kib:
            gc.collect()  # the last case's pools
            results[kib] = measure(Case(side, kib << 10, options.mib << 20), options.rounds)
    if options.json:
        print(json.dumps({"device": options.device, "mib": options.mib, "by_fragment_kib": results}))
    else:
        report(results, options.device == "cuda")


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


if __name__ == "__main__":
    main()
