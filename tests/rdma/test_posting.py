"""Cutting plans for rails and queues, with no device."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.transport.pairs import plan_of
from transport.links.rdma.posting import MIN_STRIPE_BYTES, Poster, split, stripe

offsets = st.integers(0, 1 << 40)


def plans(max_length):
    fragment = st.tuples(offsets, offsets, st.integers(0, max_length))
    return st.lists(fragment, max_size=12).map(lambda fragments: plan_of(*fragments))


def byte_pairs(*parts):
    """The source and destination of every byte, in order."""
    return np.concatenate([part.cells(1) for part in (plan_of(), *parts)], axis=1)


@given(plans(100_000), st.integers(1, 8))
def test_stripes_carry_each_byte_once_and_are_even(plan, num_rails):
    parts = stripe(plan, num_rails)
    assert np.array_equal(byte_pairs(*parts), byte_pairs(plan))
    sizes = [part.num_bytes for part in parts]
    assert len(parts) == max(1, min(num_rails, plan.num_bytes // MIN_STRIPE_BYTES))
    assert max(sizes) - min(sizes) <= 8192


@given(plans(300), st.integers(1, 100))
def test_split_fragments_are_neither_empty_nor_too_long(plan, max_bytes):
    pieces = split(plan, max_bytes)
    assert np.array_equal(byte_pairs(pieces), byte_pairs(plan))
    assert all(0 < length <= max_bytes for length in pieces.length)


class Recorder:
    """Both a queue and a chain. It completes its oldest batch when polled."""

    def __init__(self, depth):
        self.depth, self.outstanding, self.sent = depth, [], []

    def writes(self, src, dst, length, key, serial):
        return list(zip(src, dst, length, strict=True)), serial

    def end(self, immediate, dst, key, serial):
        return [immediate], serial

    def post(self, batch):
        self.outstanding.append(batch)
        assert sum(len(requests) for requests, _ in self.outstanding) <= self.depth

    def poll(self):
        requests, serial = self.outstanding.pop(0)
        self.sent += requests
        return [SimpleNamespace(wr_id=serial)]


@given(st.lists(plans(3000), max_size=3), st.integers(1, 600))
def test_the_queue_is_never_overfilled_and_the_end_comes_last(writes, depth):
    queue = Recorder(depth)
    poster = Poster(queue, queue, src_base=0, dst_base=0, key=1, max_bytes=20)
    for plan in writes:
        poster.add_writes(plan)
    poster.add_end(7)
    while poster.post() or poster.reap():
        assert poster.num_completed == len(queue.sent)
    assert poster.num_completed == poster.num_added and queue.sent.pop() == 7
    assert np.array_equal(byte_pairs(plan_of(*queue.sent)), byte_pairs(*writes))
