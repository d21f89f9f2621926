"""A peer that sends nonsense harms at most its own transfers, and never makes `poll` raise."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.transport.cluster import RealCluster, SimCluster, prompt
from transport.links.wire import pack
from transport.messages import HEADER, MAX_MESSAGE_BYTES, Dial, Done, Drained, Grant, Hello, Refusal, Welcome, encode

A, B, C = prompt(1), prompt(2), prompt(3)
numbers = st.sampled_from([-1, 0, 1, 2, 3, 7, 32, 33, 1024, 1025, (1 << 31) - 2, 1 << 31, (1 << 63) - 1, (1 << 64) - 1])
page_lists = st.lists(st.sampled_from([-1, 0, 1, 32, 33, (1 << 31) - 1]), max_size=5)
shards = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["tp_rank", "tp_size", "pp_rank", "pp_size"], numbers),
        "layers": st.tuples(numbers, numbers),
    },
)
blobs = st.one_of(
    st.binary(max_size=20),
    page_lists.map(lambda pages: np.array(pages, "<i4").tobytes()),
    st.one_of(numbers, st.tuples(numbers, numbers), st.tuples(numbers, st.booleans(), st.none())).map(pack),
)
names = st.sampled_from(["", "sim-rdma", "sim-shm", "x" * 1025]) | st.text(max_size=3)
FIELDS = {
    **dict.fromkeys(["number", "floor", "start", "num_pages"], numbers),
    **dict.fromkeys(["pages", "ticket", "digest", "description", "data", "metadata"], blobs),
    **dict.fromkeys(["nonce", "session", "request_id", "link", "reason", "passed_over"], names),
    "shard": shards,
    "planes": st.lists(numbers, max_size=5),
    "links": st.lists(st.tuples(names, blobs), max_size=20),
    "checksum": st.booleans() | numbers,
}


def spoil(data, message):
    """Well-typed but absurd in a field or two, or with its bytes damaged."""
    if data.draw(st.integers(0, 3)):
        fields = st.sampled_from([name for name in message.__struct_fields__ if name in FIELDS])
        chosen = data.draw(st.lists(fields, min_size=1, max_size=2))
        return encode(replace(message, **{name: data.draw(FIELDS[name]) for name in chosen}))
    raw = encode(message)
    start = data.draw(st.integers(0, len(raw)))
    return raw[:start] + data.draw(st.binary(max_size=4)) + raw[start + data.draw(st.sampled_from([0, 1, 4, 999])) :]


def spoil_messages(data, revocable, role):
    sim = SimCluster(revocable)
    prefill, decode = sim.prefill(), sim.decode()
    bad = getattr(sim, role)("bad")
    pair = (bad, decode) if role == "prefill" else (prefill, bad)
    plan = [*data.draw(st.lists(st.booleans(), max_size=4)), True, *[False] * data.draw(st.integers(0, 2))]

    def holds(message):
        if not (plan and plan.pop()):
            return False
        bad.tap.inject(spoil(data, message))
        return True

    bad.tap.holds = holds
    request, job = decode.receive("good", A, prefill), prefill.worker.begin("good", A)
    prefill.compute(job.seq, A)
    job.send(layer=0)
    own = [pair[1].receive("r", tokens, pair[0], timeout_s=1) for tokens in (B, C)]
    pair[0].prefill("r", B, timeout_s=1)
    sim.run(4)
    assert bad.tap.held
    assert all(each.ready or each.error for each in own)
    job.finish()
    sim.check(decode, request, A)
    sim.transfer(prefill, decode, prompt(4))
    if role == "decode":
        sim.until(lambda: not prefill.num_busy)


@pytest.mark.parametrize("num_examples", [50, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_spoiled_messages(role, num_examples):
    @settings(max_examples=num_examples, deadline=None, database=None, derandomize=True)
    @given(st.data(), st.booleans())
    def run(data, revocable):
        spoil_messages(data, revocable, role)

    run()


def test_junk_is_counted_and_harms_not_even_its_own_session(sim):
    prefill, decode = sim.prefill(), sim.decode()
    sim.transfer(prefill, decode, A)
    sim.run(2)
    prefill.tap.hold(Welcome)
    request = decode.receive("r", B, prefill)
    sim.until(lambda: prefill.tap.held)
    junk = [b"", b"\0", HEADER, HEADER + b"\x91" * 100_000, HEADER + bytes(MAX_MESSAGE_BYTES)]
    junk.append(HEADER + msgspec.msgpack.encode(["Nonesuch", 1]))
    decode.tap.inject(*junk, prefill.tap.of(Done)[0], replace(decode.tap.of(Grant)[0], floor=9))
    prefill.tap.inject(
        *junk, decode.tap.of(Hello)[0], b"junk", replace(prefill.tap.held[0], session="new", link="not offered")
    )
    sim.run(0.01)
    assert [side.worker.stats().bad_messages for side in (prefill, decode)] == [len(junk) + 2, len(junk) + 3]
    prefill.tap.release()
    prefill.prefill("r", B)
    sim.check(decode, request, B)


def test_a_refusal_quotes_only_so_much(sim):
    prefill, decode = sim.prefill(), sim.decode(model="m" * 100_000)
    sim.outcome(decode.receive("r", A, prefill))
    assert len(encode(prefill.tap.of(Refusal)[0])) < 10_000


def outside_the_pool(message):
    if isinstance(message, Hello):
        return replace(message, num_pages=1 << 30)
    return replace(message, pages=np.arange(1 << 20, (1 << 20) + 4, dtype="<i4").tobytes())


def only_grants(**changes):
    return lambda message: replace(message, **changes) if isinstance(message, Grant) else message


@pytest.mark.parametrize("link", ["shm", "tcp"])
@pytest.mark.parametrize(
    "change",
    [outside_the_pool, only_grants(ticket=b"?"), only_grants(planes=[0, 0]), only_grants(start=1 << 62)],
    ids=["outside-the-pool", "ticket", "planes", "start"],
)
def test_an_absurd_grant_on_a_real_link_fails_alone(link, change):
    with RealCluster(link) as real:
        prefill, decode, bad = real.prefill(), real.decode(), real.decode()
        bad.tap.holds = lambda sent: isinstance(sent, Hello | Grant) and not bad.tap.inject(change(sent))
        request, spoiled = decode.receive("good", A, prefill), bad.receive("r", B, prefill)
        job = prefill.prefill("r", B)
        real.outcome(spoiled)
        assert spoiled.error
        assert not bad.cache.pool.memory.array.any()
        job.abort()
        prefill.prefill("good", A)
        real.check(decode, request, A)
        real.settle()


def test_answers_about_grants_never_made_are_ignored(sim):
    prefill, decode = sim.prefill(), sim.decode()
    request = decode.receive("r", A, prefill)
    sim.run(1)
    session = decode.tap.of(Grant)[0].session
    prefill.tap.inject(Done(session, 1, b"", None), Drained(session, 1 << 62, ""), Dial(session, 5, b""))
    sim.run(1)
    assert request.fence.pending
    prefill.prefill("r", A)
    sim.check(decode, request, A)
