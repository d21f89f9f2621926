"""Two ends of each kind of link, for the contract suite. Nothing here imports torch.

A pair has a `near` end in this process and a `far` end that can be frozen or killed. The far end sends,
unless a test says otherwise.
"""

import time
from functools import cache, partial

import numpy as np

from kvcache import CopyPlan
from kvcache.host import HostMemory

PATIENCE_S = 60  # only ends a test that has already failed


@cache
def pattern(num_bytes):
    """What a sender's pool holds. No byte is 0, which a receiver's pool holds, or 255."""
    return np.random.default_rng(0).integers(1, 255, num_bytes, np.uint8)


def plan_of(*fragments):
    """A plan from (source, destination, length) triples."""
    return CopyPlan(*np.array(fragments, np.int64).reshape(-1, 3).T.copy())


class End:
    """A pool and its link."""

    def __init__(self, memory, link):
        self.memory, self.link = memory, link
        self._closed = False

    def read(self):
        return self.memory.array.copy()

    def store(self, values):
        self.memory.array[:] = values

    def store_pattern(self):
        self.store(pattern(len(self.memory.array)))

    def close(self):
        if not self._closed:
            self._closed = True
            self.link.close()


class GpuEnd(End):
    def read(self):
        return self.memory.array.get()

    def store(self, values):
        self.memory.array.set(np.full(len(self.memory.array), values, np.uint8))
        self.memory.array.device.synchronize()


class Session:
    def __init__(self, sender, receiver):
        self.outbound = sender.link.connect(receiver.link.describe())
        self.inbound = receiver.link.accept(self.outbound.description)

    def window(self, *plans):
        """Grant the plans' destinations."""
        _, offsets, lengths = map(np.concatenate, zip(plan_of(), *plans, strict=True))
        return self.inbound.open(partial(tuple, (offsets, lengths)))

    def writer(self, window):
        if (dial := self.outbound.dial(window.ticket)) is not None:
            window.answer(dial)
        return self.outbound.open(window.ticket)

    def grant(self, *plans):
        window = self.window(*plans)
        return window, self.writer(window)


class ProcessPair:
    """The far end is in a real child process."""

    num_bytes = 16 << 20  # more than the sockets' buffers hold

    def __init__(self, child):
        self.child = child
        self.freeze, self.thaw, self.kill = child.freeze, child.thaw, child.kill
        self.near = self.make_end(far=False)
        self.far = child.run(self.make_end, True)
        self.far.store_pattern()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.001)

    def close(self):
        try:
            if self.child.alive:
                self.thaw()
                self.far.close()
                self.child.forget()
        finally:
            self.near.close()


class ShmPair(ProcessPair):
    @classmethod
    def make_end(cls, far):
        from transport.links.shm import ShmLink

        memory = HostMemory(cls.num_bytes)
        return End(memory, ShmLink(memory))


class TcpPair(ProcessPair):
    @classmethod
    def make_end(cls, far):
        from transport.links.tcp import TcpLink

        memory = HostMemory(cls.num_bytes)
        return End(memory, TcpLink(memory))


class RdmaPair(ProcessPair):
    num_bytes = 1 << 20  # the guest is emulated

    @classmethod
    def make_end(cls, far):
        from tests.rdma import rails
        from transport.links.rdma import RdmaLink

        memory = HostMemory(cls.num_bytes)
        return End(memory, RdmaLink(memory, devices=rails.SENDER if far else rails.RECEIVER))


class CudaIpcPair(ProcessPair):
    @classmethod
    def make_end(cls, far):
        from kvcache.cuda.memory import CudaMemory
        from transport.links.cuda_ipc import CudaIpcLink

        memory = CudaMemory(cls.num_bytes, gpu=0)
        return GpuEnd(memory, CudaIpcLink(memory))
