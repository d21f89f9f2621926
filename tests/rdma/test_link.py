"""What is particular to the RDMA link, between two processes. The child sends."""

import time

import numpy as np
import pytest

from kvcache import CopyPlan, Unavailable
from kvcache.host import HostMemory
from tests.rdma import ends, rails
from tests.rdma.rails import until
from tests.transport.pairs import Session, assert_exactly, plan_of
from tests.transport.remote import Child
from transport.errors import LinkError
from transport.links.rdma import RdmaLink, find_ports, inbound, link, queue_pair, verbs
from transport.links.rdma.messages import MAX_IDLE_LANES, Description, Dial, Ticket
from transport.links.wire import pack, unpack

pytestmark = pytest.mark.rdma

POOL_BYTES = 1 << 20
A, B, C = (plan_of((7 + 100 * n, 10_000 * n, 5000)) for n in range(3))
STRIPED = plan_of((5, 100_000, 200_000))


@pytest.fixture(scope="module")
def child():
    child = Child()
    yield child
    child.kill()


class Bench(Session):
    def __init__(self, child, num_bytes=POOL_BYTES, sender=rails.SENDER, receiver=rails.RECEIVER):
        self.child = child
        self.receiver = ends.make_end(num_bytes, receiver)
        self.sender = child.run(ends.make_end, num_bytes, sender)
        self.sender.store_pattern()

    def connect(self):
        super().__init__(self.sender, self.receiver)
        return self

    def complete(self, window, writer, *plans):
        succeed(*map(writer.write, plans), writer.finish())
        succeed(window.landed())
        writer.close()
        window.close()

    def transfer(self, *plans):
        self.complete(*self.grant(*plans), *plans)

    def assert_holds(self, *plans):
        assert_exactly(self.receiver.read(), *plans)

    def senders_queue_pairs(self):
        return ends.queue_pairs(self.child.process.pid)


@pytest.fixture
def make_bench(child):
    made = []

    def make(**options):
        made.append(Bench(child, **options))
        return made[-1]

    yield make
    for bench in made:
        bench.sender.close()
        bench.receiver.close()
    child.forget()
    assert ends.queue_pairs() == ends.queue_pairs(child.process.pid) == set()


@pytest.fixture
def bench(make_bench):
    return make_bench().connect()


def succeed(*fences):
    until(lambda: all(fence.stopped for fence in fences))
    assert [fence.error for fence in fences] == [None] * len(fences)


def fail(fence):
    until(lambda: fence.stopped)
    assert isinstance(fence.error, LinkError)
    return str(fence.error)


def ticket_of(window):
    return unpack(window.ticket, Ticket)


def test_a_plan_is_striped_evenly_over_rails_that_reach_each_other(make_bench):
    rails.require_guest()
    bench = make_bench(sender=rails.SENDER[::-1]).connect()  # so that pairing by position would cross the rails
    plan, before = plan_of((0, 1, 100_001), (200_000, 200_003, 700_000)), rails.sent_bytes()
    bench.transfer(plan)
    bench.assert_holds(plan)
    assert all(after - start > 390_000 for start, after in zip(before, rails.sent_bytes(), strict=True))


def test_only_the_rail_that_both_ends_have_is_used(make_bench):
    rails.require_guest()
    bench, before = make_bench(receiver=rails.RECEIVER[1:]).connect(), rails.sent_bytes()
    bench.transfer(STRIPED)
    bench.assert_holds(STRIPED)
    assert rails.sent_bytes()[0] == before[0]


def test_ports_with_no_route_between_them_are_refused(make_bench):
    rails.require_guest()
    with pytest.raises(LinkError, match=r"rxe_kvsend0.*has a route.*rxe_kvrecv1"):
        make_bench(sender=rails.SENDER[:1], receiver=rails.RECEIVER[1:]).connect()


def test_by_default_every_port_is_used(make_bench):
    bench = make_bench(sender=None, receiver=None).connect()
    assert bench.receiver.link.ports == find_ports()
    bench.transfer(STRIPED)
    bench.assert_holds(STRIPED)


def test_a_port_can_be_named_exactly_and_a_wrong_name_lists_the_right_ones():
    port = find_ports()[0]
    assert find_ports([f"{port.device}:{port.number}:{port.gid_index}"]) == [port]
    for name in ("no_such_device", f"{port.device}:200"):
        with pytest.raises(Unavailable, match=port.device):
            RdmaLink(HostMemory(4096), [name])


@pytest.mark.parametrize("depth", [8, queue_pair.SEND_DEPTH])
def test_many_more_fragments_than_the_queue_holds(child, bench, depth):
    count = 2 * depth + 101
    plan = CopyPlan(np.arange(count) * 31, np.arange(count)[::-1] * 20, np.full(count, 13))
    usual = child.run(ends.set_send_depth, depth)
    try:
        bench.transfer(plan)
    finally:
        child.run(ends.set_send_depth, usual)
    bench.assert_holds(plan)


def test_a_fragment_above_the_largest_message_is_split(make_bench):
    rails.require_guest()  # a real port's limit is a gibibyte
    size = find_ports(rails.SENDER)[0].max_message_bytes + 5000
    bench = make_bench(num_bytes=size + 8, sender=rails.SENDER[:1]).connect()
    bench.transfer(plan := plan_of((3, 5, size)))
    bench.assert_holds(plan)


def test_a_lane_is_reused_with_no_dial_for_more_grants_than_it_has_receives(bench):
    bench.transfer(A)
    before = ends.queue_pairs(), bench.senders_queue_pairs()
    for n in range(queue_pair.RECEIVE_DEPTH + 2):
        window = bench.window(B)
        assert bench.outbound.dial(window.ticket) is None
        writer = bench.outbound.open(window.ticket)
        if n:
            succeed(writer.finish())  # and then aborted, so that nobody waits for its immediate
            writer.close()
            window.close()
        else:
            bench.complete(window, writer, B)
    bench.transfer(C)
    assert all(before) and (ends.queue_pairs(), bench.senders_queue_pairs()) == before
    bench.assert_holds(A, B, C)


def test_an_earlier_grants_immediate_does_not_land_a_later_one(bench):
    first, writer = bench.grant(A)
    succeed(writer.write(A), writer.finish())
    writer.close()
    first.close()
    second, writer = bench.grant(B)
    assert ticket_of(second).lane == ticket_of(first).lane
    landed = second.landed()
    succeed(writer.write(B))
    assert landed.pending
    succeed(writer.finish(), landed)


def test_landed_waits_for_the_slowest_rail(bench):
    window, writer = bench.grant(STRIPED)
    with rails.netem("loss", "100%", rails=[1]):
        writer.write(STRIPED)
        writer.finish()
        landed = window.landed()
        until(lambda: bench.receiver.memory.array[100_000:190_000].all())
        assert not landed.wait(0.1) and not bench.receiver.memory.array[299_999]
    succeed(landed)  # by retransmission
    bench.assert_holds(STRIPED)


def test_revoking_fails_a_pending_landing_and_the_replacement_is_new(bench):
    window, _ = bench.grant(A)
    ours, theirs = ends.queue_pairs(), bench.senders_queue_pairs()
    landed = window.landed()
    succeed(window.revoke())
    assert ours and ends.queue_pairs() == set()
    assert "revoked" in fail(landed)
    window.close()
    fresh, writer = bench.grant(B)
    old, new = ticket_of(window), ticket_of(fresh)
    assert new.lane > old.lane and new.endpoints[0].psn != old.endpoints[0].psn
    until(lambda: not theirs & bench.senders_queue_pairs())  # the new ticket told the sender
    bench.complete(fresh, writer, B)


def test_revoke_stays_pending_while_the_driver_refuses_to_destroy(bench, monkeypatch):
    window, _ = bench.grant(A)
    refusals = []

    def refuse(self):
        refusals.append(self)
        raise LinkError("busy")

    with monkeypatch.context() as patch:
        patch.setattr(queue_pair.QueuePair, "destroy", refuse)
        revoked = window.revoke()
        until(lambda: len(refusals) > 3)
        assert revoked.pending
    succeed(revoked)


@pytest.mark.parametrize("revoke", [True, False], ids=["revoked", "not-revoked"])
def test_packets_held_on_the_wire_land_unless_the_grant_is_revoked(bench, revoke):
    spared = bench.grant(A)
    # A stalled guest can outlast the delay. Such a trial shows nothing, and is repeated with a longer one.
    for delay_s in (1, 3, 10):
        bench.receiver.store(0)
        window, writer = bench.grant(STRIPED)
        with rails.netem("delay", f"{delay_s}s"):
            write = writer.write(STRIPED)
            until(lambda write=write: rails.queued_packets() >= STRIPED.num_bytes // 4096 or write.stopped)
            if revoke:
                succeed(window.revoke())
            was_held = rails.queued_packets() > 0 and not bench.receiver.read().any()
        if was_held:
            break
    assert was_held, "the packets were never on the wire, with none landed, at the moment of the revocation"
    if revoke:
        assert "retry" in fail(write).lower()
    else:
        until(lambda: bench.receiver.memory.array[100_000:300_000].all())
    bench.complete(*spared, A)
    bench.assert_holds(A, *([] if revoke else [STRIPED]))


@pytest.mark.parametrize("num_trials", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_nothing_lands_after_revoking_a_writer_at_full_speed(bench, num_trials):
    rails.require_guest()  # a real NIC would finish first
    pool, whole = bench.receiver.memory.array, plan_of((0, 0, POOL_BYTES))
    for _ in range(num_trials):
        pool[:] = 0
        bench.connect()
        window, writer = bench.grant(whole)
        writer.write(CopyPlan(*(column.repeat(2000) for column in whole)))
        finished = writer.finish()
        until(pool.any)
        succeed(window.revoke())
        pool[:] = 0
        bench.outbound.close()
        fail(finished)  # so it was cut short
        assert not pool.any()


def test_a_grant_whose_write_failed_is_not_retried_on_other_queue_pairs(make_bench):
    bench = make_bench()
    description = unpack(bench.receiver.link.describe(), Description)
    description.num_bytes *= 2  # so that it is the NIC that refuses
    bench.outbound = bench.sender.link.connect(pack(description))
    bench.inbound = bench.receiver.link.accept(bench.outbound.description)
    window = bench.window(A)
    first_ticket, writer = window.ticket, bench.writer(window)
    assert "access" in fail(writer.write(plan_of((0, POOL_BYTES, 64))))
    assert bench.senders_queue_pairs() == set()  # on every rail, by the time that the fence failed
    fail(window.landed())
    writer.close()
    for ticket in (first_ticket, window.ticket):
        assert bench.outbound.dial(ticket) is None
        with pytest.raises(LinkError, match="has been used"):
            bench.outbound.open(ticket)
    window.close()
    bench.transfer(B)
    bench.assert_holds(B)


def test_late_tickets_and_dials_disturb_no_later_grant(bench):
    withdrawn = bench.window(A)
    dial = bench.outbound.dial(withdrawn.ticket)
    assert bench.outbound.dial(withdrawn.ticket) == dial
    withdrawn.close()
    window = bench.window(B)
    unanswered, writer = window.ticket, bench.writer(window)
    revoked = bench.window(C)
    succeed(revoked.revoke())
    other = bench.grant(C)
    before = window.ticket, bench.senders_queue_pairs()
    withdrawn.answer(dial)
    window.answer(dial)
    for ticket in (withdrawn.ticket, unanswered, window.ticket, revoked.ticket):
        assert bench.outbound.dial(ticket) is None
        with pytest.raises(LinkError):
            bench.outbound.open(ticket)
    succeed(withdrawn.revoke())  # its lane is now the other window's
    assert (window.ticket, bench.senders_queue_pairs()) == before
    bench.complete(window, writer, B)
    bench.complete(*other, C)
    bench.assert_holds(B, C)


def test_a_dial_for_another_lane_or_other_rails_is_refused(bench):
    window = bench.window(A)
    dial = unpack(bench.outbound.dial(window.ticket), Dial)
    for bad in (Dial(dial.number, dial.lane + 1, dial.endpoints), Dial(dial.number, dial.lane, [])):
        with pytest.raises(LinkError):
            window.answer(pack(bad))
    succeed(window.revoke())
    window.close()
    bench.transfer(B)


def test_idle_lanes_are_bounded_and_one_that_the_sender_dropped_is_replaced(bench):
    grants = [bench.grant(A) for _ in range(MAX_IDLE_LANES + 1)]
    limit = MAX_IDLE_LANES * len(ticket_of(grants[0][0]).endpoints)
    # Each end drops the lane that it is last to finish with, and the receiver offers its latest idle one first.
    for _, writer in [*grants[:-2], grants[-1], grants[-2]]:
        writer.close()
    for window, _ in grants:
        window.close()
    until(lambda: len(ends.queue_pairs()) == len(bench.senders_queue_pairs()) == limit)
    window = bench.window(B)
    old = ticket_of(window)
    assert old.dial and old.lane == ticket_of(grants[-2][0]).lane
    writer = bench.writer(window)
    window.answer(pack(Dial(old.dial, old.lane, old.endpoints)))  # the old dial, very late
    assert ticket_of(window).dial > old.dial and ticket_of(window).endpoints != old.endpoints
    bench.complete(window, writer, B)
    bench.assert_holds(B)
    until(lambda: len(ends.queue_pairs()) == len(bench.senders_queue_pairs()) == limit)


def test_open_raises_when_there_is_no_lane_to_be_had(bench, monkeypatch):
    held = bench.grant(A)
    before = ends.queue_pairs()
    with monkeypatch.context() as patch:
        patch.setattr(inbound, "MAX_LANES", 1)
        with pytest.raises(LinkError, match="at most 1 grants"):
            bench.window(B)
    with monkeypatch.context() as patch:
        make, rails_left = verbs.load().QPCap, iter(range(len(before), 0, -1))
        # The driver refuses the last rail's, so that the others have to be cleared away.
        patch.setattr(verbs.load(), "QPCap", lambda **size: make(**size) if next(rails_left) > 1 else make(1 << 30))
        with pytest.raises(LinkError, match="cannot make a queue pair"):
            bench.window(B)
    assert ends.queue_pairs() == before
    bench.complete(*held, A)
    bench.transfer(B)


def test_the_thread_sleeps_when_there_is_nothing_to_send(child, bench):
    bench.transfer(A)
    bench.grant(B)

    def is_asleep():
        before = child.run(ends.thread_state)
        time.sleep(0.1)  # a hundred of the longest pause between polls
        return before.startswith("S") and child.run(ends.thread_state) == before

    until(is_asleep)


class GpuThatNeedsFlushing:
    """Stands in for `Gpu` over host memory, which then registers as peermem would."""

    needs_flush = True

    def __init__(self):
        self.seen, self.is_broken = [], False

    def export(self, address, num_bytes):
        raise LinkError("no dma-buf")

    def flush(self):
        self.seen.append(self.observe())
        if self.is_broken:
            raise LinkError("cannot flush")

    def close(self):
        pass


def test_a_gpu_is_flushed_before_any_proof_is_given(make_bench, monkeypatch):
    gpu = GpuThatNeedsFlushing()
    monkeypatch.setattr(link, "Gpu", lambda ordinal: gpu)
    monkeypatch.setattr(HostMemory, "gpu", 0)
    bench = make_bench().connect()

    gpu.observe = lambda: np.count_nonzero(bench.receiver.memory.array)
    window, writer = bench.grant(STRIPED)
    landed = window.landed()
    succeed(writer.write(STRIPED), writer.finish(), landed)
    window.close()
    assert gpu.seen == [STRIPED.num_bytes]

    bench.grant(A)[0].close()  # as after an acknowledged abort
    assert len(gpu.seen) == 2

    window, writer = bench.grant(A)
    gpu.observe, gpu.seen, gpu.is_broken = ends.queue_pairs, [], True
    revoked = window.revoke()
    until(lambda: len(gpu.seen) > 1)
    assert gpu.seen[0] == set() and revoked.pending
    gpu.is_broken = False
    succeed(revoked)
