"""Small things that several suites need."""

import threading
from contextlib import contextmanager
from dataclasses import astuple

from kvcache import Ledger


class FakeEvent:
    """Like a recorded CUDA event: it announces nothing, and has to be asked."""

    def __init__(self):
        self.done = False
        self.error = None
        self.num_queries = 0

    def query(self):
        self.num_queries += 1
        if self.error is not None:
            raise self.error
        return self.done

    def succeed(self):
        self.done = True


class ForeignAllocator:
    """An engine's own free list, which gets pages back only from the ledger."""

    def __init__(self, num_pages):
        self.free = list(range(num_pages))
        self.ledger = Ledger(num_pages, lambda pages: self.free.extend(pages.tolist()))

    def allocate(self, count):
        pages, self.free = self.free[:count], self.free[count:]
        return self.ledger.claim(pages)


def counts(owner):
    """Free, cached, held and draining."""
    return astuple(owner.stats())


def prompt(first, length):
    return list(range(first, first + length))


def publish(cache, tokens, namespace="", **options):
    """Run a whole request, and return its pages."""
    seq = cache.acquire(tokens, namespace, **options)
    pages = seq.pages.tolist()
    seq.commit()
    seq.release()
    return pages


def hit(cache, tokens, namespace="", **options):
    """The cached tokens of a prompt that goes on from `tokens`."""
    return cache.match([*tokens, 0], namespace, **options).cached_tokens


@contextmanager
def gated(stream):
    """Hold back the stream's later work until the block ends."""
    gate = threading.Event()
    stream.launch(gate.wait)
    try:
        yield
    finally:
        gate.set()


def wait(fence):
    """The fence, once it has stopped. The timeout only turns a hang into a failure."""
    assert fence.wait(60)
    return fence
