"""No table grows for ever. These tests look at private tables, since their size shows nowhere else."""

from kvcache.timers import Timers
from tests.transport.cluster import SimCluster, prompt
from transport import Refused, Timeouts, sender, session
from transport.messages import Abort

A = prompt(1)


def num_remembered(prefill):
    return sum(len(each._deliveries) for each in prefill.worker.endpoint._sessions.values())


def test_answers_are_forgotten_once_no_earlier_grant_is_open(sim):
    prefill, decode = sim.prefill(), sim.decode()
    slow = decode.receive("slow", A, prefill)
    for seed in range(2, 12):
        sim.transfer(prefill, decode, prompt(seed))
    assert num_remembered(prefill) == 11
    slow.abort()
    sim.settle()
    sim.transfer(prefill, decode, A)
    assert num_remembered(prefill) == 1


def test_a_revoked_grant_whose_aborts_were_all_lost_is_forgotten():
    sim = SimCluster()
    prefill, decode = sim.prefill(), sim.decode()
    request = decode.receive("lost", A, prefill)
    sim.run(1)
    decode.tap.hold(Abort)
    request.abort()
    sim.settle()
    assert prefill.worker.endpoint._grants
    sim.transfer(prefill, decode, A)
    assert not prefill.worker.endpoint._grants


def test_idle_workers_keep_nothing(sim):
    prefill, decode = sim.prefill(timeouts=Timeouts(idle_s=5)), sim.decode(timeouts=Timeouts(idle_s=5))
    sim.transfer(prefill, decode, A)
    decode.worker.receive("r", A, "nobody", timeout_s=1)
    prefill.prefill("unwanted", A, timeout_s=1)
    sim.run(10)
    ours, theirs = prefill.worker.endpoint, decode.worker.endpoint
    assert not any([ours._sessions, ours._welcomes, ours._offers, ours._grants, prefill.worker._jobs])
    assert not any([theirs.peers, theirs.transfers])
    assert ours.timers.next_due() == theirs.timers.next_due() == float("inf")


def test_a_revocation_overtaken_by_its_acknowledgement_is_no_longer_polled():
    sim = SimCluster(revocable=False)
    prefill, decode = sim.prefill(), sim.decode()
    request, _ = decode.receive("r", A, prefill), prefill.prefill("r", A)
    sim.stall_mid_write(prefill, 5)
    request.abort()
    sim.settle()
    assert decode.worker.stats().revocations == 1
    assert not decode.worker.endpoint.watcher._polled


def test_cancelled_timers_are_swept():
    timers = Timers(lambda: 0.0)
    timers.after(1, print)
    for _ in range(10_000):
        timers.after(300, print).cancel()
    assert len(timers._heap) <= 1024


def test_the_limit_on_sessions(sim, monkeypatch):
    monkeypatch.setattr(sender, "MAX_SESSIONS", 1)
    prefill, first, second = sim.prefill(), sim.decode("first"), sim.decode("second")
    sim.transfer(prefill, first, A)
    request = second.receive("r", A, prefill)
    sim.outcome(request)
    assert isinstance(request.error, Refused)
    assert "1 sessions already" in str(request.error)
    sim.run(2)
    sim.transfer(prefill, first, prompt(2))
    first.worker.close()
    sim.run(1)
    sim.transfer(prefill, second, A)


def test_the_limit_on_open_grants(sim, monkeypatch):
    monkeypatch.setattr(session, "MAX_OPEN_GRANTS", 2)
    prefill, decode = sim.prefill(), sim.decode()
    requests = []
    for number in range(3):
        requests.append(decode.receive(str(number), prompt(number), prefill))
        sim.run(0.1)
    assert "too many grants" in str(requests.pop().error)
    for number, request in enumerate(requests):
        prefill.prefill(str(number), prompt(number))
        sim.check(decode, request, prompt(number))
    sim.transfer(prefill, decode, prompt(2))


def test_the_limit_on_remembered_grants_ends_only_that_session(sim, monkeypatch):
    monkeypatch.setattr(session, "MAX_REMEMBERED_GRANTS", 8)
    prefill, flooding, decode = sim.prefill(), sim.decode("flooding"), sim.decode()
    request = decode.receive("other", A, prefill)
    sim.transfer(prefill, flooding, A)
    flooding.tap.inject(*(Abort(flooding.tap.sent[-1].session, number, 0) for number in range(100)))
    sim.run(1)
    assert list(prefill.worker.stats().links) == ["decode"]
    prefill.prefill("other", A)
    sim.check(decode, request, A)
