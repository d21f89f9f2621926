"""Messages that are lost, repeated, late or from an earlier session, and request ids that are reused."""

import pytest

from tests.transport.cluster import SimCluster, prompt
from transport import Aborted, LinkError, Timeouts
from transport.messages import Abort, Dial, Done, Drained, Grant, Hello, Unknown, Welcome

A, B = prompt(1), prompt(2)


def meddle(sim, kind, how):
    """Do this to the first message of a kind. Returns the messages meddled with."""
    hit = []

    def holds(tap, message):
        if hit or not isinstance(message, kind):
            return False
        hit.append(message)
        for delay_s in {"lost": [], "repeated": [0, 0.001, 0.02, 1], "late": [0.3]}[how]:
            sim.world.at(sim.world.now + delay_s, lambda: tap.inject(message))
        return True

    for side in sim.sides:
        side.tap.holds = lambda message, tap=side.tap: holds(tap, message)
    return hit


@pytest.mark.parametrize("how", ["lost", "repeated", "late"])
@pytest.mark.parametrize("kind", [Hello, Welcome, Grant, Done, Abort, Drained])
def test_one_message(sim, kind, how):
    prefill, decode = sim.prefill(), sim.decode(num_pages=4)
    hit = meddle(sim, kind, how)
    sim.transfer(prefill, decode, A)
    request, job = decode.receive("r", B, prefill), prefill.prefill("r", B)
    sim.stall_mid_write(prefill, 0.1)
    request.abort()
    sim.until(lambda: request.fence.stopped and job.fence.stopped)
    sim.transfer(prefill, decode, prompt(3))
    assert hit
    assert decode.worker.stats().revocations == 0


@pytest.mark.parametrize("how", ["lost", "repeated", "late"])
def test_a_dial(how):
    sim = SimCluster()
    prefill, decode = sim.prefill(), sim.decode()
    hit = meddle(sim, Dial, how)
    for seed in range(60):  # the simulated link dials for one grant in ten
        if not hit:
            sim.transfer(prefill, decode, prompt(seed))
    assert hit
    sim.settle()


def test_a_grant_that_comes_after_its_acknowledgement_writes_nothing(sim):
    prefill, decode = sim.prefill(), sim.decode(num_pages=4)
    job = prefill.prefill("r", A)
    decode.tap.hold(Grant)
    request = decode.receive("r", A, prefill)
    sim.until(lambda: decode.tap.held)
    request.abort()
    sim.until(lambda: not decode.num_busy)
    assert prefill.tap.of(Drained)
    assert decode.worker.stats().revocations == 0
    for _ in range(2):
        decode.tap.release()
        sim.run(1)
        assert not decode.cache.pool.memory.array.any()
    sim.transfer(prefill, decode, B)  # and once the sender has forgotten that grant
    before = decode.cache.pool.memory.array.copy()
    decode.tap.release()
    sim.run(1)
    assert (decode.cache.pool.memory.array == before).all()
    assert job.fence.pending
    job.abort()


def test_a_finished_grant_that_comes_again_takes_no_new_offer(sim):
    prefill, decode = sim.prefill(), sim.decode()
    sim.transfer(prefill, decode, A)
    job = prefill.prefill("r", A)
    decode.cache.pool.memory.array[:] = 0
    decode.tap.inject(*decode.tap.of(Grant))
    sim.run(1)
    assert len(prefill.tap.of(Done)) > 1
    assert job.fence.pending
    assert not decode.cache.pool.memory.array.any()
    job.abort()


def test_an_abort_before_the_handshake_frees_at_once(sim):
    prefill, decode = sim.prefill(), sim.decode()
    decode.receive("r", A, prefill).abort()
    decode.poll()
    assert not decode.num_busy
    sim.run(5)
    assert not decode.tap.of(Grant)


@pytest.mark.parametrize("restarted", ["prefill", "decode"])
def test_answers_about_an_earlier_incarnation_count_for_nothing(sim, restarted):
    prefill, decode = sim.prefill(), sim.decode()
    sim.transfer(prefill, decode, A)
    session = prefill.tap.of(Done)[0].session
    old = [*prefill.tap.sent, Drained(session, 0, ""), Unknown(session)]
    if restarted == "prefill":
        sim.crash(prefill)
        prefill = sim.prefill()
    else:
        sim.crash(decode)
        decode = sim.decode()
    sim.run(2)
    request = decode.receive("r", B, prefill)
    prefill.tap.hold(Welcome)
    sim.until(lambda: prefill.tap.held)
    prefill.tap.inject(*old)
    sim.run(0.01)
    prefill.tap.release()
    sim.run(0.5)
    assert decode.tap.of(Grant)[-1].number == 0
    prefill.tap.inject(*old)
    sim.run(1)
    assert request.fence.pending
    prefill.prefill("r", B)
    sim.check(decode, request, B)


def test_a_session_dropped_during_a_greeting_is_not_taken_up_again(sim):
    """Its grants would be numbered from 0 again, and the sender would repeat its old `Done`."""
    prefill, decode = sim.prefill(), sim.decode(timeouts=Timeouts(idle_s=5))
    sim.transfer(prefill, decode, A)
    sim.run(4)
    prefill.tap.hold(Welcome)
    decode.tap.hold(Unknown)
    request = decode.receive("r", B, prefill)
    sim.until(lambda: not decode.worker.stats().links)
    assert prefill.tap.held[-1].session == prefill.tap.of(Done)[0].session
    prefill.tap.release()
    sim.run(1)
    assert not request.ready
    prefill.prefill("r", B)
    sim.check(decode, request, B)


def test_prefill_restarts_in_mid_transfer(sim):
    prefill, decode = sim.prefill(), sim.decode(num_pages=4)
    request, _ = decode.receive("r", A, prefill), prefill.prefill("r", A)
    sim.stall_mid_write(prefill, 0.01)
    sim.crash(prefill)
    prefill = sim.prefill()
    sim.until(lambda: not decode.num_busy)
    assert isinstance(request.error, LinkError)
    assert decode.decided == [request]
    assert decode.cache.match(A).cached_tokens == 0
    sim.transfer(prefill, decode, B)


def test_decode_restarts_in_mid_transfer(sim):
    prefill, decode = sim.prefill(), sim.decode()
    decode.receive("r", A, prefill)
    job = prefill.worker.begin("r", A)
    prefill.compute(job.seq, A)
    job.send(layer=0)
    sim.stall_mid_write(prefill, 0.01)
    sim.crash(decode)
    decode = sim.decode()
    sim.until(lambda: job.fence.stopped, within_s=62)
    assert job.fence.failed
    job.abort()
    sim.transfer(prefill, decode, A)


@pytest.mark.parametrize("impatient", ["prefill", "decode"])
def test_an_idle_session_is_dropped_and_the_peers_reconnect(sim, impatient):
    prefill, decode = (
        getattr(sim, role)(timeouts=Timeouts(idle_s=5 if role == impatient else 600)) for role in ("prefill", "decode")
    )
    sim.transfer(prefill, decode, A)
    sim.until(lambda: not prefill.worker.stats().links)
    sim.transfer(prefill, decode, B)
    assert len({done.session for done in prefill.tap.of(Done)}) == 2


@pytest.mark.parametrize("other", [A, B, [*A[:-1], 7]], ids=["same", "another", "last-token"])
def test_one_id_for_two_requests_at_once(sim, other):
    prefill, decode = sim.prefill(), sim.decode()
    requests = [decode.receive("r", tokens, prefill) for tokens in (A, other)]
    for tokens in (other, A):
        prefill.prefill("r", tokens)
    for request, tokens in zip(requests, (A, other), strict=True):
        sim.check(decode, request, tokens)


@pytest.mark.parametrize("other", [A, B], ids=["same", "another"])
def test_an_id_reused_while_its_abort_is_under_way(sim, other):
    prefill, decode = sim.prefill(), sim.decode()
    first = decode.receive("r", A, prefill)
    sim.run(0.5)
    decode.tap.hold(Abort)
    first.abort()
    second = decode.receive("r", other, prefill)
    sim.run(0.5)
    prefill.prefill("r", other)
    decode.tap.release()
    sim.check(decode, second, other)
    assert isinstance(first.error, Aborted)
