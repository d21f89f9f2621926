"""Turns a copy plan into work requests, at as little Python for each as pyverbs allows."""

from collections import deque
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from kvcache import CopyPlan
from transport.links.rdma import verbs

CHAIN_LENGTH = 256
MIN_STRIPE_BYTES = 64 << 10  # less than this is sent sooner than another NIC is rung
_STRIPE_ALIGNMENT = 4096


def stripe(plan: CopyPlan, num_rails: int) -> list[CopyPlan]:
    """Cut a plan into at most `num_rails` parts with about the same number of bytes."""
    total = plan.num_bytes
    num_parts = min(num_rails, total // MIN_STRIPE_BYTES)
    if num_parts < 2:
        return [plan]
    ends = plan.length.cumsum()
    starts = ends - plan.length
    cuts = [total * n // num_parts // _STRIPE_ALIGNMENT * _STRIPE_ALIGNMENT for n in range(num_parts)]
    parts = []
    for low, high in pairwise([*cuts, total]):
        inside = slice(ends.searchsorted(low, "right"), starts.searchsorted(high))
        first = np.maximum(starts[inside], low)
        skip = first - starts[inside]
        parts.append(CopyPlan(plan.src[inside] + skip, plan.dst[inside] + skip, np.minimum(ends[inside], high) - first))
    return parts


def split(plan: CopyPlan, max_bytes: int) -> CopyPlan:
    """Give every fragment from 1 to `max_bytes` bytes. Some NICs take a length of 0 to mean 2 GiB."""
    if not len(plan.length) or 0 < plan.length.min() <= plan.length.max() <= max_bytes:
        return plan
    counts = -(-plan.length // max_bytes)
    skip = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * max_bytes
    src, dst, length = (column.repeat(counts) for column in plan)
    return CopyPlan(src + skip, dst + skip, np.minimum(length - skip, max_bytes))


class Chain:
    """Linked work requests, of which only the last asks for a completion.

    Building one costs many times more than pointing it elsewhere. Posting copies them, so one chain serves
    all the queue pairs of a NIC, from one thread. A link cannot be undone, so a short batch uses the tail.
    """

    def __init__(self, local_key: int) -> None:
        v = verbs.load()
        self._pieces = [v.SGE(0, 0, local_key) for _ in range(CHAIN_LENGTH)]
        self._requests = [v.SendWR(opcode=v.IBV_WR_RDMA_WRITE, num_sge=1, sg=[p], send_flags=0) for p in self._pieces]
        for request, piece in zip(self._requests, self._pieces, strict=True):
            request.sg_list = piece  # the constructor took a copy
        for request, following in pairwise(self._requests):
            request.next_wr = following
        self._requests[-1].send_flags = v.IBV_SEND_SIGNALED
        self._end = v.SendWR(opcode=v.IBV_WR_RDMA_WRITE_WITH_IMM, num_sge=1, sg=self._pieces[:1])
        self._end.num_sge = 0

    def writes(self, src: list[int], dst: list[int], length: list[int], key: int, serial: int) -> Any:
        requests, pieces = self._requests[-len(src) :], self._pieces[-len(src) :]
        for request, piece, source, target, num_bytes in zip(requests, pieces, src, dst, length, strict=True):
            piece.addr = source
            piece.length = num_bytes
            request.set_wr_rdma(key, target)
        requests[-1].wr_id = serial
        return requests[0]

    def end(self, immediate: int, dst: int, key: int, serial: int) -> Any:
        """A write of no bytes, which the receiver is told of once all before it on its queue pair have landed."""
        self._end.imm_data, self._end.wr_id = immediate, serial
        self._end.set_wr_rdma(key, dst)
        return self._end


class Queue(Protocol):
    depth: int

    def post(self, first: Any) -> None: ...

    def poll(self) -> list[Any]: ...


class Poster:
    """Keeps one send queue full. Its requests complete in order, so a count says which are done."""

    def __init__(self, queue: Queue, chain: Chain, src_base: int, dst_base: int, key: int, max_bytes: int) -> None:
        self._queue, self._chain = queue, chain
        self._src_base, self._dst_base, self._key, self._max_bytes = src_base, dst_base, key, max_bytes
        self._backlog: deque[CopyPlan | int] = deque()
        self.num_added = self._num_posted = self.num_completed = 0

    def add_writes(self, plan: CopyPlan) -> None:
        src, dst, length = split(plan, self._max_bytes)
        if len(length):
            self._backlog.append(CopyPlan(src + self._src_base, dst + self._dst_base, length))
            self.num_added += len(length)

    def add_end(self, immediate: int) -> None:
        self._backlog.append(immediate)
        self.num_added += 1

    def reap(self) -> bool:
        if self.num_completed == self._num_posted or not (completions := self._queue.poll()):
            return False
        self.num_completed = completions[-1].wr_id
        return True

    def post(self) -> bool:
        """Post one batch, if there is one and the queue has room for it."""
        if not self._backlog:
            return False
        work, depth = self._backlog[0], self._queue.depth
        count = 1 if isinstance(work, int) else min(len(work.length), CHAIN_LENGTH, depth)
        serial = self._num_posted + count
        if serial - self.num_completed > depth:
            return False
        self._backlog.popleft()
        if isinstance(work, int):
            first = self._chain.end(work, self._dst_base, self._key, serial)
        else:
            src, dst, length = work
            batch = src[:count].tolist(), dst[:count].tolist(), length[:count].tolist()
            first = self._chain.writes(*batch, self._key, serial)
            if count < len(length):
                self._backlog.appendleft(CopyPlan(src[count:], dst[count:], length[count:]))
        self._queue.post(first)
        self._num_posted = serial
        return True
