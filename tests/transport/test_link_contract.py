"""What `transport.link` promises, checked on every link."""

from contextlib import closing, suppress

import numpy as np
import pytest

from kvcache import CopyPlan, KVFenceError
from tests.transport import pairs
from tests.transport.pairs import Session, assert_exactly, plan_of
from tests.transport.remote import Child
from transport.errors import LinkError

REVOCABLE = [
    pytest.param(pairs.SimRdmaPair, id="sim-revocable"),
    pytest.param(pairs.TcpPair, id="tcp"),
    pytest.param(pairs.RdmaPair, id="rdma", marks=pytest.mark.rdma),
]
IRREVOCABLE = [
    pytest.param(pairs.SimShmPair, id="sim-irrevocable"),
    pytest.param(pairs.ShmPair, id="shm"),
    pytest.param(pairs.FakeCudaIpcPair, id="cuda-ipc-on-a-fake"),
    pytest.param(pairs.CudaIpcPair, id="cuda-ipc", marks=pytest.mark.gpu),
]
every_link = pytest.mark.parametrize("pair", REVOCABLE + IRREVOCABLE, indirect=True)
revocable_links = pytest.mark.parametrize("pair", REVOCABLE, indirect=True)
irrevocable_links = pytest.mark.parametrize("pair", IRREVOCABLE, indirect=True)

A, B, C = (plan_of((7 + 100 * n, 10_000 * n, 5000), (50_000, 10_000 * n + 6000, 300)) for n in range(3))
GARBAGE = [b"\xc1", b"\xc0", b"\x91\xa1x", b"\x81\xa1x\x01", b"\xff" * 300, b"\x91" * 5000]


@pytest.fixture(scope="module")
def living_child():
    """A process is slow to start in the emulated guest, so each serves until a test kills it."""
    children = []

    def get():
        if not (children and children[-1].alive):
            children.append(Child())
        return children[-1]

    yield get
    for child in children:
        child.kill()


@pytest.fixture
def pair(request, living_child):
    with closing(request.param(living_child)) as pair:
        yield pair


@pytest.fixture
def session(pair):
    return Session(pair.far, pair.near)


def stop(pair, *fences):
    pair.until(lambda: all(fence.stopped for fence in fences))


def succeed(pair, *fences):
    stop(pair, *fences)
    assert [fence.error for fence in fences] == [None] * len(fences)


def complete(pair, window, writer, *plans):
    succeed(pair, *map(writer.write, plans), writer.finish())
    succeed(pair, window.landed())
    writer.close()
    window.close()


def transfer(pair, session, *plans):
    complete(pair, *session.grant(*plans), *plans)


def assert_refused(pair, writer, plan):
    with suppress(KVFenceError):
        fence = writer.write(plan)
        stop(pair, fence)
        assert fence.failed


def assert_holds(pair, *plans):
    assert_exactly(pair.near.read(), *plans)


def scattered(num_bytes, count, max_length):
    rng, slot_bytes = np.random.default_rng(1), num_bytes // count
    length = rng.integers(1, max_length + 1, count)
    dst = rng.permutation(count) * slot_bytes + rng.integers(0, slot_bytes - length + 1)
    return CopyPlan(rng.integers(0, num_bytes - length), dst, length)


def slices(num_bytes, count=8):
    """Plans that cover the whole pool between them."""
    size = num_bytes // count
    return [plan_of((n * size, n * size, size)) for n in range(count)]


PLANS = {
    "first-and-last-byte": lambda size: plan_of((size - 1, 0, 1), (0, size - 1, 1)),
    "whole-pool": lambda size: plan_of((0, 0, size)),
    "large-unaligned": lambda size: plan_of((3, 9, size - 20)),
    "scattered": lambda size: scattered(size, 50, size // 50),
    "more-fragments-than-a-queue-holds": lambda size: scattered(size, 2500, 40),
    "neighbours": lambda size: plan_of(*((4096 + n * 512, 512 + n * 512, 512) for n in range(16))),
    "neighbours-at-the-receiver-only": lambda size: plan_of(*((n * 1024, n * 512, 512) for n in range(16))),
}


@every_link
@pytest.mark.parametrize("shape", PLANS)
def test_a_plan_lands_exactly_and_nowhere_else(pair, session, shape):
    plan = PLANS[shape](pair.num_bytes)
    transfer(pair, session, plan)
    assert_holds(pair, plan)


@every_link
def test_writes_need_not_be_cut_like_the_extents(pair, session):
    pages = plan_of(*((n * 512, n * 512, 512) for n in (3, 0, 9, 2, 1)))
    writes = plan_of((0, 0, 2000)), plan_of((4608, 4608, 100), (2000, 2000, 48)), plan_of((4708, 4708, 412))
    complete(pair, *session.grant(pages), *writes)
    assert_holds(pair, pages)


@every_link
def test_a_write_that_succeeded_has_been_applied(pair, session):
    plans = slices(pair.num_bytes, 2)
    _, writer = session.grant(*plans)
    for done, plan in enumerate(plans, 1):
        succeed(pair, writer.write(plan))
        assert_holds(pair, *plans[:done])


@every_link
def test_finish_is_behind_every_write_and_frees_the_source(pair, session):
    plans = slices(pair.num_bytes)
    window, writer = session.grant(*plans)
    writes = [writer.write(plan) for plan in plans]
    succeed(pair, writer.finish())
    pair.far.store(255)
    succeed(pair, window.landed(), *writes)
    assert_holds(pair, *plans)


@every_link
def test_an_empty_grant_and_an_empty_plan_complete(pair, session):
    transfer(pair, session)
    transfer(pair, session, plan_of())
    transfer(pair, session, A, plan_of(), B)
    assert_holds(pair, A, B)


@every_link
def test_a_session_carries_one_grant_after_another(pair, session):
    plans = [plan_of((n, 100 * n, 64)) for n in range(20)]
    for plan in plans:
        transfer(pair, session, plan)
    assert_holds(pair, *plans)
    assert not session.outbound.broken and not session.inbound.broken


@every_link
def test_windows_of_several_sessions_are_open_at_once_and_end_in_any_order(pair, session):
    sessions = session, Session(pair.far, pair.near)
    heads, tails = ([plan_of((n, 4096 * n + shift, 1000)) for n in range(6)] for shift in (0, 2000))
    grants = [sessions[n % 2].grant(heads[n], tails[n]) for n in range(6)]
    writes = [writer.write(plan) for (_, writer), plan in zip(grants, heads, strict=True)]
    for n in (4, 1, 5, 0, 3, 2):
        succeed(pair, writes[n])
        complete(pair, *grants[n], tails[n])
    assert_holds(pair, *heads, *tails)


@every_link
def test_dial_can_be_asked_again_and_answered_twice(pair, session):
    window = session.window(A)
    first_ticket = window.ticket
    dials = [session.outbound.dial(first_ticket) for _ in range(2)]
    assert (dials[0] is None) == (dials[1] is None)
    for dial in filter(None, dials):
        window.answer(dial)
    assert session.outbound.dial(window.ticket) is None
    writer = session.outbound.open(window.ticket)
    if dials[0] is not None:
        window.answer(dials[0])  # a late duplicate
    complete(pair, window, writer, A)
    assert_holds(pair, A)


@every_link
def test_a_window_that_was_never_used_can_be_closed(pair, session):
    session.window(A).close()
    window, writer = session.grant(B)
    writer.close()
    window.close()
    transfer(pair, session, C)
    assert_holds(pair, C)


@every_link
def test_a_window_can_be_closed_while_it_is_being_revoked(pair, session):
    window, writer = session.grant(A)
    succeed(pair, writer.write(A))
    writer.close()
    revoked = window.revoke()
    window.close()
    transfer(pair, session, B)
    assert not revoked.failed
    assert_holds(pair, A, B)


@every_link
def test_a_plan_past_the_end_of_the_pool_does_not_succeed(pair, session):
    granted = plan_of((0, pair.num_bytes - 64, 64))
    _, writer = session.grant(granted)
    assert_refused(pair, writer, plan_of((0, pair.num_bytes, 64)))
    assert_holds(pair)


@every_link
def test_nothing_lands_once_revoke_has_succeeded(pair, session):
    first, *rest, last = slices(pair.num_bytes)
    window, writer = session.grant(first, *rest, last)
    succeed(pair, writer.write(first))
    writes = [writer.write(plan) for plan in rest]
    revoked = window.revoke()
    if not pair.near.link.revocable:
        session.outbound.close()
    succeed(pair, revoked)
    pair.near.store(0)
    stop(pair, *writes)
    assert_refused(pair, writer, last)
    assert_holds(pair)


@every_link
def test_revoking_one_window_leaves_the_others_working(pair, session):
    (doomed, doomed_writer), spared = session.grant(A), session.grant(B)
    revoked = doomed.revoke()
    if pair.near.link.revocable:
        succeed(pair, revoked)
        assert_refused(pair, doomed_writer, A)
    complete(pair, *spared, B)
    transfer(pair, session, C)
    assert_holds(pair, B, C)


@every_link
def test_revoke_succeeds_once_the_sender_is_dead(pair, session):
    first, *rest = slices(pair.num_bytes)
    window, writer = session.grant(first, *rest)
    succeed(pair, writer.write(first))
    writer.write(rest[0])
    pair.freeze()
    revoked = window.revoke()
    assert pair.near.link.revocable or revoked.pending
    pair.kill()
    succeed(pair, revoked)
    window.close()
    session.inbound.close()


@revocable_links
def test_a_window_is_revoked_while_the_sender_is_frozen(pair, session):
    assert pair.near.link.revocable
    first, *rest, last = slices(pair.num_bytes)
    window, writer = session.grant(first, *rest, last)
    succeed(pair, writer.write(first))
    writes = [writer.write(plan) for plan in rest]
    pair.freeze()
    succeed(pair, window.revoke())
    window.close()
    pair.near.store(0)
    pair.thaw()
    stop(pair, *writes)
    assert_refused(pair, writer, last)
    assert_holds(pair)


@revocable_links
def test_a_revoked_grant_stays_dead_when_its_bytes_are_granted_again(pair, session):
    window, stale = session.grant(A)
    succeed(pair, window.revoke())
    window.close()
    fresh = session.grant(A)
    assert_refused(pair, stale, A)
    assert_holds(pair)
    complete(pair, *fresh, A)
    assert_holds(pair, A)


@revocable_links
def test_a_window_is_revoked_before_the_sender_has_seen_it(pair, session):
    window = session.window(A)
    succeed(pair, window.revoke())
    with suppress(LinkError):
        assert_refused(pair, session.writer(window), A)
    assert_holds(pair)


@revocable_links
def test_nothing_lands_once_the_receivers_link_is_closed(pair, session):
    _, writer = session.grant(A, B)
    succeed(pair, writer.write(A))
    pair.near.close()
    assert_refused(pair, writer, B)
    assert_holds(pair, A)


@irrevocable_links
def test_revoke_stays_pending_until_the_sender_closes_that_session(pair, session):
    assert not pair.near.link.revocable
    window, writer = session.grant(A)
    revoked = window.revoke()
    succeed(pair, writer.write(A), writer.finish())
    assert_holds(pair, A)  # so it is right that the fence is pending
    writer.close()
    other = Session(pair.far, pair.near)
    other.outbound.close()
    succeed(pair, other.window(B).revoke())
    assert revoked.pending and not session.inbound.broken
    session.outbound.close()
    succeed(pair, revoked)
    assert session.inbound.broken


@every_link
def test_closing_the_outbound_stops_every_fence_while_the_receiver_is_frozen(pair):
    pair.near.store_pattern()
    session = Session(pair.near, pair.far)
    plans = slices(pair.num_bytes, 4)
    writers = [session.grant(*plans[:2])[1], session.grant(*plans[2:])[1]]
    pair.freeze()
    fences = [writers[n // 2].write(plan) for n, plan in enumerate(plans)] + [writer.finish() for writer in writers]
    session.outbound.close()
    stop(pair, *fences)
    for writer in writers:
        writer.close()


@every_link
def test_closing_one_session_leaves_another_working(pair, session):
    other = Session(pair.far, pair.near)
    grant = other.grant(B)
    transfer(pair, session, A)
    session.outbound.close()
    session.inbound.close()
    complete(pair, *grant, B)
    assert_holds(pair, A, B)


@every_link
def test_the_source_is_not_read_once_the_senders_link_is_closed(pair, session):
    first, *rest = slices(pair.num_bytes)
    window, writer = session.grant(first, *rest)
    succeed(pair, writer.write(first))
    for plan in rest:
        writer.write(plan)
    pair.far.close()
    pair.far.store(255)
    succeed(pair, window.revoke())
    assert 255 not in pair.near.read()


@every_link
def test_malformed_descriptions_raise_link_error(pair, session):
    for bad in [*GARBAGE, pair.near.link.describe()[:-1], b""]:
        with pytest.raises(LinkError):
            pair.far.link.connect(bad)
    for bad in GARBAGE:
        with pytest.raises(LinkError):
            pair.near.link.accept(bad)
    transfer(pair, Session(pair.far, pair.near), A)
    assert_holds(pair, A)


@every_link
def test_malformed_tickets_and_dials_raise_link_error(pair, session):
    window = session.window(A)
    dials = session.outbound.dial(window.ticket) is not None
    for bad in GARBAGE:
        with suppress(LinkError):  # a link that never dials need not read the ticket yet
            assert session.outbound.dial(bad) is None
        with pytest.raises(LinkError):
            session.outbound.open(bad)
        if dials:
            with pytest.raises(LinkError):
                window.answer(bad)
    complete(pair, window, session.writer(window), A)
    assert_holds(pair, A)
