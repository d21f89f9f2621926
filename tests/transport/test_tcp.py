"""What is particular to the TCP link. A bare socket plays the peer that stalls or is wrong."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache import CopyPlan, InvalidArgument, InvalidState, Unavailable, native
from kvcache.host import HostMemory
from transport.errors import LinkError
from transport.links import tcp_frames as frames
from transport.links import tcp_listen, tcp_send
from transport.links.tcp import TcpLink
from transport.links.tcp_frames import Endpoint, Verdict
from transport.links.tcp_receive import TcpWindow
from transport.links.wire import pack, unpack

WAIT_S = 20
POOL_BYTES = 1 << 20
INT64_MAX = np.iinfo(np.int64).max


def ints(*values):
    return np.array(values, np.int64)


def run(src, dst, length):
    return CopyPlan(ints(src), ints(dst), ints(length))


def until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def error_of(fence):
    assert fence.wait(WAIT_S)
    return fence.error


def link_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("kvfence-tcp")]


def was_dropped(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


class Rig:
    """A sender whose pool has no zero byte, and a receiver whose pool has nothing else."""

    def __init__(self, stack, host="127.0.0.1"):
        self.stack = stack
        source, pool = HostMemory(POOL_BYTES), HostMemory(POOL_BYTES)
        self.source, self.pool = source.array, pool.array
        self.source[:] = np.random.default_rng(0).integers(1, 256, POOL_BYTES)
        self.sender, self.receiver = self.own(TcpLink(source)), self.own(TcpLink(pool, host))

    def own(self, thing):
        return self.stack.enter_context(contextlib.closing(thing))

    def endpoint(self, **changes):
        return msgspec.structs.replace(unpack(self.receiver.describe(), Endpoint), **changes)

    def session(self):
        outbound = self.sender.connect(self.receiver.describe())
        return outbound, self.receiver.accept(outbound.description)

    def stranger(self):
        endpoint = self.endpoint()
        return self.own(socket.create_connection((endpoint.address, endpoint.port), WAIT_S))

    def bare_sender(self, key=b"k" * 16):
        connection = self.stranger()
        connection.sendall(frames.GREETING.pack(frames.MAGIC, self.endpoint().token, key))
        return connection, self.receiver.accept(key)

    def bare_receiver(self):
        server = self.own(socket.create_server(("127.0.0.1", 0)))
        outbound = self.sender.connect(pack(self.endpoint(port=server.getsockname()[1])))
        connection = self.own(server.accept()[0])
        connection.recv(frames.GREETING.size, socket.MSG_WAITALL)
        return outbound, connection

    def check_it_works(self, session=None):
        outbound, inbound = session or self.session()
        at = POOL_BYTES - 64
        assert error_of(outbound.open(grant(inbound, at, 64).ticket).write(run(0, at, 64))) is None
        assert np.array_equal(self.pool[at:], self.source[:64])
        self.pool[at:] = 0


def grant(inbound, offset, length):
    return inbound.open(lambda: (ints(offset), ints(length)))


def head(window, offset, length):
    return frames.encode_head(window.ticket, run(0, offset, length), length)


@pytest.fixture
def stack():
    before = set(link_threads())
    with contextlib.ExitStack() as stack:
        yield stack
    assert set(link_threads()) <= before


@pytest.fixture
def rig(stack):
    return Rig(stack)


def test_ipv6(stack):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    Rig(stack, "::1").check_it_works()


def test_it_listens_on_loopback_and_only_once_described(stack):
    before = len(link_threads())
    rig = Rig(stack)
    assert len(link_threads()) == before
    assert rig.endpoint().address == "127.0.0.1"
    assert len(link_threads()) == before + 1


def test_bad_construction_and_use_after_close(rig):
    with pytest.raises(Unavailable, match="host memory"):
        TcpLink(SimpleNamespace(gpu=0))
    with pytest.raises(InvalidArgument, match="wildcard"):
        TcpLink(HostMemory(1), "0.0.0.0")
    rig.receiver.close()
    with pytest.raises(InvalidState):
        rig.receiver.describe()


@pytest.mark.parametrize("change", [{"network": "elsewhere"}, {"address": "localhost"}, {"port": 0}, {"token": b"x"}])
def test_an_unusable_description_is_refused_at_once(rig, change):
    with pytest.raises(LinkError):
        rig.sender.connect(pack(rig.endpoint(**change)))


def test_a_plan_over_the_frame_limits_arrives_whole(rig, monkeypatch):
    monkeypatch.setattr(frames, "MAX_FRAME_FRAGMENTS", 1500)
    monkeypatch.setattr(frames, "MAX_FRAME_BYTES", 10_000)
    rng = np.random.default_rng(1)
    length = rng.permutation(np.concatenate((rng.integers(0, 9, 20_000), [10_000, 20_000, 123_457])))
    plan = CopyPlan(rng.integers(0, POOL_BYTES - length), (length + 1).cumsum() - length, length)
    outbound, inbound = rig.session()
    assert error_of(outbound.open(inbound.open(lambda: (plan.dst, plan.length)).ticket).write(plan)) is None
    expected = np.zeros_like(rig.pool)
    native.execute(plan, rig.source, expected)
    assert np.array_equal(rig.pool, expected)


extent_lists = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10)), max_size=8)


@settings(deadline=None, max_examples=300)
@given(granted=extent_lists, written=extent_lists.map(lambda extents: extents[:2]))
def test_a_window_covers_exactly_the_granted_bytes(granted, written):
    def columns(extents):
        return tuple(np.array(extents, np.int64).reshape(-1, 2).T)

    def byte_set(extents):
        return {byte for offset, length in extents for byte in range(offset, offset + length)}

    window = TcpWindow(None, lambda: columns(granted))
    assert window.covers(*columns(written)) == (byte_set(written) <= byte_set(granted))


@pytest.mark.parametrize(
    ("offset", "length"), [(99, 2), (150, 51), (199, 102), (-1, 8), (INT64_MAX, 8), (500, 300_000)]
)
def test_a_byte_outside_the_grant_fails_only_its_writer(rig, offset, length):
    outbound, inbound = session = rig.session()
    grant(inbound, 0, POOL_BYTES)  # another window's bytes are not this one's
    window = inbound.open(lambda: (ints(300, 100), ints(100, 100)))
    writer = outbound.open(window.ticket)
    error = error_of(writer.write(CopyPlan(ints(0, 0), ints(300, offset), ints(8, length))))
    assert isinstance(error, LinkError)
    assert "outside the grant" in str(error)
    assert error_of(writer.write(run(0, 100, 8))) is error
    assert error_of(writer.finish()) is error
    assert window.landed().failed
    rig.check_it_works(session)
    assert not rig.pool.any()


def test_a_ticket_works_only_on_its_own_session(rig):
    (outbound, _), (_, other) = rig.session(), rig.session()
    assert "grant ended" in str(error_of(outbound.open(grant(other, 0, 8).ticket).write(run(0, 0, 8))))
    assert not rig.pool.any()


def test_extents_that_raise_allow_nothing(rig):
    outbound, inbound = session = rig.session()
    assert isinstance(error_of(outbound.open(inbound.open(lambda: 1 / 0).ticket).write(run(0, 0, 8))), LinkError)
    rig.check_it_works(session)


@pytest.mark.parametrize(("offset", "length"), [(POOL_BYTES - 1, 8), (-16, 8), (8, -8)])
def test_a_source_out_of_bounds_fails_only_its_writer(rig, offset, length):
    outbound, inbound = session = rig.session()
    rig.check_it_works(session)  # it is idle now, so the caller tries to send the next write itself
    writer = outbound.open(grant(inbound, 0, 8).ticket)
    assert isinstance(error_of(writer.write(run(offset, 0, length))), InvalidArgument)
    rig.check_it_works(session)


@pytest.mark.parametrize("lengths", [(4, 3), (4, 5), (12, -4), (INT64_MAX, INT64_MAX)])
def test_lengths_that_disagree_with_the_header_fail_only_their_frame(rig, lengths):
    connection, inbound = rig.bare_sender()
    window = grant(inbound, 0, 100)
    connection.sendall(frames.encode_head(window.ticket, CopyPlan(None, ints(0, 50), ints(*lengths)), 8) + b"x" * 8)
    assert connection.recv(1)[0] == Verdict.OUTSIDE_THE_GRANT
    connection.sendall(head(grant(inbound, 200, 2), 200, 2) + b"ok")
    assert connection.recv(1)[0] == Verdict.APPLIED
    assert rig.pool.tobytes().strip(b"\0") == b"ok"


@pytest.mark.parametrize(
    ("magic", "count", "num_bytes"),
    [(b"KVF0", 1, 8), (frames.MAGIC, frames.MAX_FRAME_FRAGMENTS + 1, 8), (frames.MAGIC, 1, frames.MAX_FRAME_BYTES + 1)],
)
def test_a_malformed_header_ends_only_its_session(rig, magic, count, num_bytes):
    other = rig.session()
    connection, inbound = rig.bare_sender()
    window = grant(inbound, 0, 8)
    connection.sendall(frames.HEADER.pack(magic, window.ticket, count, num_bytes))
    assert was_dropped(connection)
    assert inbound.broken
    assert window.revoke().succeeded
    rig.check_it_works(other)


def test_a_wrong_token_is_turned_away(rig):
    outbound = rig.sender.connect(pack(rig.endpoint(token=bytes(16))))
    window = grant(rig.receiver.accept(outbound.description), 0, 8)
    assert isinstance(error_of(outbound.open(window.ticket).write(run(0, 0, 8))), LinkError)
    assert outbound.broken
    assert not rig.pool.any()


def test_a_session_takes_no_second_connection(rig):
    outbound, _ = session = rig.session()
    rig.check_it_works(session)
    second = rig.stranger()
    second.sendall(frames.GREETING.pack(frames.MAGIC, rig.endpoint().token, outbound.description))
    assert was_dropped(second)
    rig.check_it_works(session)


def test_strangers_get_no_thread_and_make_room(rig, monkeypatch):
    monkeypatch.setattr(tcp_listen, "GREETING_TIMEOUT_S", 10 * WAIT_S)
    rig.receiver.describe()
    before = len(link_threads())
    strangers = [rig.stranger() for _ in range(tcp_listen.MAX_STRANGERS + 8)]
    assert all(was_dropped(stranger) for stranger in strangers[:8])
    assert len(link_threads()) == before
    rig.check_it_works()


def test_an_unfinished_greeting_is_dropped_in_the_end(rig, monkeypatch):
    monkeypatch.setattr(tcp_listen, "GREETING_TIMEOUT_S", 0.1)
    stranger = rig.stranger()
    stranger.sendall(frames.MAGIC)
    assert was_dropped(stranger)


def test_sessions_are_bounded_and_an_ended_one_makes_room(rig, monkeypatch):
    monkeypatch.setattr(tcp_listen, "MAX_SESSIONS", 2)
    rig.receiver.describe()
    first, _ = rig.receiver.accept(b"a" * 16), rig.receiver.accept(b"b" * 16)
    with pytest.raises(LinkError, match="2 sessions"):
        rig.receiver.accept(b"c" * 16)
    first.close()
    rig.check_it_works()


@pytest.mark.parametrize("end", ["revoke", "close", "landed"])
def test_a_grant_ends_while_its_sender_is_stalled_in_mid_frame(rig, end):
    size, sent = 600_000, 1000
    connection, inbound = rig.bare_sender()
    window, other = grant(inbound, 0, size), grant(inbound, size, 2000)
    connection.sendall(head(window, 0, size) + b"\1" * sent)
    until(lambda: rig.pool[sent - 1])

    fence = getattr(window, end)()
    if fence is not None:
        assert (error_of(fence) is None) == (end == "revoke")
    assert np.count_nonzero(rig.pool) == sent
    rig.pool[:size] = 7

    # The other window's frame comes in two pieces, so that an interrupt left over would cut it short.
    connection.sendall(b"\1" * (size - sent) + head(other, size, 2000) + b"\2" * 1000)
    until(lambda: rig.pool[size + 999])
    connection.sendall(b"\2" * 1000)
    assert [connection.recv(1)[0] for _ in range(2)] == [Verdict.GRANT_ENDED, Verdict.APPLIED]
    assert (rig.pool[:size] == 7).all()
    assert (rig.pool[size : size + 2000] == 2).all()


def test_a_revocation_is_pending_until_the_receive_call_returns(rig, monkeypatch):
    entered, proceed, receive = threading.Event(), threading.Event(), native.receive

    def held_receive(*arguments):
        entered.set()
        proceed.wait(WAIT_S)
        return receive(*arguments)

    monkeypatch.setattr(native, "receive", held_receive)
    connection, inbound = rig.bare_sender()
    window = grant(inbound, 0, 8)
    connection.sendall(head(window, 0, 8) + b"late")
    assert entered.wait(WAIT_S)
    revocation = window.revoke()
    assert not revocation.wait(0.05)
    assert grant(inbound, 8, 8).revoke().succeeded
    proceed.set()
    assert error_of(revocation) is None
    assert rig.pool[:4].tobytes() == b"late"  # why it had to wait


def test_a_revocation_during_the_check_of_a_frame_stops_it(rig):
    entered, proceed = threading.Event(), threading.Event()

    def held_extents():
        entered.set()
        proceed.wait(WAIT_S)
        return ints(0), ints(8)

    outbound, inbound = rig.session()
    window = inbound.open(held_extents)
    write = outbound.open(window.ticket).write(run(0, 0, 8))
    assert entered.wait(WAIT_S)
    assert window.revoke().succeeded
    proceed.set()
    assert "grant ended" in str(error_of(write))
    assert not rig.pool.any()


def test_a_write_succeeds_only_on_the_receivers_word(rig):
    outbound, connection = rig.bare_receiver()
    write = outbound.open(bytes(16)).write(run(0, 0, 8))
    assert connection.recv(frames.HEADER.size + 16 + 8, socket.MSG_WAITALL).endswith(rig.source[:8].tobytes())
    assert not write.wait(0.05)
    connection.sendall(bytes([Verdict.APPLIED]))
    assert error_of(write) is None


@pytest.mark.parametrize("taken", [0, 5, 1000, None], ids=["nothing", "part-of-the-head", "part-of-the-bytes", "all"])
def test_the_thread_sends_whatever_a_small_writes_caller_could_not(rig, monkeypatch, taken):
    outbound, inbound = session = rig.session()
    rig.check_it_works(session)
    callers = []

    def sendmsg(connection, vectors, ancillary, flags):
        callers.append(threading.current_thread())
        if taken == 0:
            raise BlockingIOError
        return connection.send(b"".join(vectors)[:taken])

    monkeypatch.setattr(socket.socket, "sendmsg", sendmsg)
    plan = CopyPlan(ints(7000, 100), ints(0, 2000), ints(2000, 3000))
    assert error_of(outbound.open(grant(inbound, 0, 5000).ticket).write(plan)) is None
    assert callers == [threading.current_thread()]
    assert rig.pool.tobytes().rstrip(b"\0") == rig.source[7000:9000].tobytes() + rig.source[100:3100].tobytes()
    rig.check_it_works(session)


@pytest.mark.parametrize("verdict", [b"", bytes([Verdict.GRANT_ENDED])], ids=["silent", "refused"])
def test_a_small_write_to_a_peer_that_reads_nothing_returns_and_stops_at_close(rig, verdict):
    outbound, connection = rig.bare_receiver()
    until(lambda: outbound._greeted)
    outbound._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    writer = outbound.open(bytes(frames.KEY_BYTES))
    write = writer.write(run(0, 0, tcp_send.MAX_DIRECT_BYTES))
    assert outbound._unanswered[0].rest, "the socket was to take only a part"
    connection.sendall(verdict)
    until(lambda: writer.error or not verdict)
    assert write.pending
    outbound.close()
    assert isinstance(error_of(write), LinkError)
    outbound.thread.join()
    assert outbound._num_pending == 0


def test_a_refused_write_is_pending_while_its_source_is_read(rig):
    outbound, connection = rig.bare_receiver()
    count = frames.MAX_FRAME_BYTES // POOL_BYTES  # more than the sockets hold
    write = outbound.open(bytes(16)).write(CopyPlan(*np.zeros((2, count), np.int64), np.full(count, POOL_BYTES)))
    connection.recv(frames.HEADER.size, socket.MSG_WAITALL)
    connection.sendall(bytes([Verdict.GRANT_ENDED]))
    assert not write.wait(0.1)
    outbound.close()
    assert isinstance(error_of(write), LinkError)


@pytest.mark.parametrize("verdicts", [b"\x09", b"\x00\x00"], ids=["unknown", "one-too-many"])
def test_a_malformed_verdict_breaks_the_session(rig, verdicts):
    outbound, connection = rig.bare_receiver()
    writer = outbound.open(bytes(16))
    write = writer.write(run(0, 0, 8))
    connection.recv(frames.HEADER.size, socket.MSG_WAITALL)
    connection.sendall(verdicts)
    until(lambda: outbound.broken and write.stopped)
    assert "malformed" in str(error_of(writer.write(run(0, 0, 8))))


def test_the_queue_of_writes_is_bounded(rig, monkeypatch):
    monkeypatch.setattr(tcp_send, "MAX_PENDING_WRITES", 3)
    outbound, _ = rig.bare_receiver()
    writes = [outbound.open(bytes(16)).write(run(0, 0, 8)) for _ in range(4)]
    assert [write.pending for write in writes] == [True, True, True, False]
    assert "already waiting" in str(writes[3].error)
    rig.sender.close()
    assert all(write.failed for write in writes)


def test_a_connection_that_never_opens_blocks_neither_connect_nor_close(rig):
    server = rig.own(socket.create_server(("127.0.0.1", 0), backlog=0))
    rig.own(socket.create_connection(server.getsockname()))  # fills the backlog, so later SYNs are dropped
    outbound = rig.sender.connect(pack(rig.endpoint(port=server.getsockname()[1])))
    write = outbound.open(bytes(16)).write(run(0, 0, 8))
    assert not write.wait(0.05)
    rig.sender.close()
    assert "this side closed it" in str(write.error)
