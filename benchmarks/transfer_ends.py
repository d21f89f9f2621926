"""What every contender in transfer.py shares: the workload, the checking, and the process that runs one end.

The peers' environment imports this too, so it needs only NumPy.
"""

import importlib
import os
import socket
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection

import numpy as np

HOST = "127.0.0.1"
NUM_LAYERS = 32
NUM_PLANES = 2 * NUM_LAYERS  # K and V
SPIN_S = 0.001


@dataclass(frozen=True)
class Workload:
    """A layer-first pool, and a request whose pages lie in its even slots in random order: none has a neighbour."""

    fragment_bytes: int  # one page of one plane
    num_pages: int  # of the largest request

    @property
    def plane_rows(self):
        return 2 * self.num_pages + 1

    @property
    def pool_bytes(self):
        return NUM_PLANES * self.plane_rows * self.fragment_bytes

    @cached_property
    def _pages(self):
        return [2 + 2 * np.random.default_rng(seed).permutation(self.num_pages) for seed in (1, 2)]

    def pages(self, sender, count):
        return self._pages[sender][:count]

    def rows(self, sender, count):
        """Where a request's fragments are, counted in fragments from the start of the pool."""
        return (np.arange(NUM_PLANES)[:, None] * self.plane_rows + self.pages(sender, count)).ravel()


class End:
    """One end of one contender. `exchange(value)` gives the other end's value, and is for setting up."""

    is_told = True  # whether the receiver learns when the bytes have landed
    xp = np  # the pool's array library

    def __init__(self, work, sender, exchange):
        self.work, self.sender = work, sender
        self.pool = self.allocate()
        self.open(exchange)

    def allocate(self):
        return np.zeros(self.work.pool_bytes, np.uint8)

    def open(self, exchange):
        raise NotImplementedError

    def prepare(self, num_pages):
        """Before each transfer, and not timed."""

    def agree_on_pages(self):
        """After `prepare` for one of the figures, and not timed. Only kvfence's ends do not know the pages already."""

    def send(self):
        raise NotImplementedError

    def receive(self):
        raise NotImplementedError

    def reset(self):
        """After each transfer, and not timed."""

    def synchronize(self):
        """Waits for the benchmark's own writes to the pool."""


class RawSocket(End):
    """One blocking connection and no protocol. Both ends know the fragments, and build their vectors untimed."""

    VECTORS_PER_CALL = 512

    def open(self, exchange):
        if self.sender:
            self._socket = socket.create_connection((HOST, exchange(None)))
        else:
            with socket.create_server((HOST, 0)) as server:
                exchange(server.getsockname()[1])
                self._socket = server.accept()[0]
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def prepare(self, num_pages):
        pool, size, step = memoryview(self.pool), self.work.fragment_bytes, self.VECTORS_PER_CALL
        starts = (self.work.rows(self.sender, num_pages) * size).tolist()
        self._calls = [[pool[at : at + size] for at in starts[n : n + step]] for n in range(0, len(starts), step)]

    def send(self):
        for vectors in self._calls:
            self._socket.sendmsg(vectors)

    def receive(self):
        for vectors in self._calls:
            self._socket.recvmsg_into(vectors, 0, socket.MSG_WAITALL)


def check_and_clear(work, pool, num_pages, xp):
    """Each word of the source holds its own position. The rest of the destination stays zero."""
    rows = pool.view(np.uint64).reshape(-1, work.fragment_bytes // 8)
    ramp = xp.arange(rows.shape[1], dtype=np.uint64)
    sources, destinations = (
        xp.asarray(work.rows(sender, num_pages)).reshape(NUM_PLANES, -1) for sender in (True, False)
    )
    for source, destination in zip(sources.astype(np.uint64), destinations, strict=True):
        if not xp.array_equal(rows[destination], source[:, None] * rows.shape[1] + ramp):
            raise RuntimeError("the receiver has wrong bytes")
        rows[destination] = 0


def serve(boss, other_end, driver, options, work, sender):
    def exchange(value):
        other_end.send(value)
        return other_end.recv()

    module, name = driver.split(".")
    end = getattr(importlib.import_module(module), name)(work, sender, exchange, *options)
    for n, plane in enumerate(end.pool.view(np.uint64).reshape(NUM_PLANES, -1)):  # this also faults the pool in
        plane[:] = end.xp.arange(n * len(plane), (n + 1) * len(plane), dtype=np.uint64) if sender else 0
    while order := boss.recv():
        num_pages, pages_known = order
        end.synchronize()
        end.prepare(num_pages)
        if pages_known:
            end.agree_on_pages()
        boss.send(end.is_told)
        start_at = boss.recv()  # the monotonic clock is the same in every process
        time.sleep(max(start_at - time.monotonic() - SPIN_S, 0))
        while (started := time.monotonic()) < start_at:
            os.sched_yield()
        end.send() if sender else end.receive()
        boss.send((started, time.monotonic()))
        boss.recv()  # both ends have finished
        if not sender:
            check_and_clear(work, end.pool, num_pages, end.xp)
        end.reset()
        boss.send(None)
    if not sender and end.pool.view(np.uint64).any():
        raise RuntimeError("bytes landed outside the request's pages")
    boss.send(None)
    boss.recv()  # it is killed here: NIXL's wheel crashes in a library's destructor on a normal exit


def main():
    boss, other_end = (Connection(int(fd)) for fd in sys.argv[1:])
    driver, options, fragment_bytes, num_pages, sender = boss.recv()
    serve(boss, other_end, driver, options, Workload(fragment_bytes, num_pages), sender)


if __name__ == "__main__":
    main()
