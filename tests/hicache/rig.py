"""A cache with a host tier on real threads, and an engine whose KV shows which prefix it was computed for."""

import hashlib
import itertools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from hicache import HostTier
from kvcache import Component, KVCache, Layout
from tests.kvcache.helpers import gated, wait

LAYOUT = Layout.mla(3, 10, "bf16", indexer_dim=3, extra=[Component("scale", 2, 1, "fp32", layers=(0, 2))])
PAGE_SIZE = 4


@contextmanager
def gated_from(stream, n):
    """Let the stream's next n copies run, and hold back the rest until the block ends."""
    copy, count = stream.copy, itertools.count()

    def gate_then_copy(*args):
        if next(count) == n:
            stack.enter_context(gated(stream))
        return copy(*args)

    with ExitStack() as stack, patch.object(stream, "copy", gate_then_copy):
        yield


@contextmanager
def failing(stream, n):
    """The stream's nth copy from now stops without moving a byte, and fails."""
    copy, count, failed = stream.copy, itertools.count(), []

    def copy_or_fail(plan, src, dst):
        if next(count) != n:
            return copy(plan, src, dst)
        failed.append(copy(plan._replace(src=plan.src + len(src.array)), src, dst))
        return failed[0]

    with patch.object(stream, "copy", copy_or_fail):
        yield
    assert wait(failed[0]).failed


class Rig:
    def __init__(self, device, num_pages=4, num_host_pages=8, layout=LAYOUT, **options):
        self.device, self.tier = device, HostTier(num_host_pages)
        self.cache = KVCache(num_pages, PAGE_SIZE, layout=layout, device=device, tier=self.tier, **options)
        self.planes = [(layer, component.name) for layer, component in layout.planes]

    def forward(self, seq, tokens, namespace="", extra_keys=()):
        """Queue a pass that reads the cached pages and writes the rest. Gives each plane's fence and verdict."""
        pages, num_cached, intact = seq.pages.tolist(), seq.cached_tokens // PAGE_SIZE, {}
        ends = [(n + 1) * PAGE_SIZE + self.cache.key_lookahead for n in range(len(pages))]
        scope = self.cache.weights_version, namespace
        names = [(scope, tokens[:end], [extra for extra in extra_keys if extra[0] < end]) for end in ends]

        def kernel(plane):
            def run(array):
                rows = array.view(np.uint8).reshape(len(array), -1)
                kv = [hashlib.shake_128(repr((plane, name)).encode()).digest(rows.shape[1]) for name in names]
                intact[plane] = [rows[page].tobytes() for page in pages[:num_cached]] == kv[:num_cached]
                for page, data in zip(pages[num_cached:], kv[num_cached:], strict=True):
                    rows[page] = np.frombuffer(data, np.uint8)

            return run

        return {plane: self.cache.launch(*plane, kernel(plane)) for plane in self.planes}, intact

    def compute(self, tokens, namespace="", **options):
        """A live sequence that has read its hits bit for bit, and has published its pages on the device."""
        seq = self.cache.acquire(tokens, namespace, **options)
        _, intact = self.forward(seq, tokens, namespace, **options)
        seq.commit()
        assert wait(seq.fence()).succeeded and intact == dict.fromkeys(self.planes, True)
        self.cache.poll()
        return seq

    def serve(self, tokens, namespace="", **options):
        """Run a request and its write-back to the end, and return its cached tokens."""
        seq = self.compute(tokens, namespace, **options)
        cached = seq.cached_tokens
        seq.release()
        self.settle()
        return cached

    def evict(self):
        """Overwrite every page of the device pool, publishing nothing."""
        seq = self.cache.acquire([-1] * self.cache.num_pages * PAGE_SIZE)
        for plane in self.planes:
            self.cache.array(*plane).view(np.uint8).fill(0xEE)
        seq.release()
        self.settle()

    def settle(self):
        """Let the streams finish, and whatever the cache starts when it sees that."""
        streams, events = (self.device.load, self.device.compute, self.device.write_back), None
        while events != (events := [wait(stream.record()) for stream in streams]):
            self.cache.poll()

    def hits(self, tokens, namespace="", **options):
        found = self.cache.match([*tokens, 0], namespace, **options).hits
        return found["device"], found["host"]
