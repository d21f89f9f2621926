"""A bad call raises a typed error and changes nothing."""

import math
from types import SimpleNamespace

import pytest

from kvcache import InvalidArgument, InvalidState, InvalidType, KVCache, OutOfPages, SequenceTooLong, StaleHandle
from kvfence import DecodeWorker, PrefillWorker, Timeouts
from tests.transport.cluster import SimCluster, prompt
from transport.messages import MAX_METADATA_BYTES

A, B = prompt(1), prompt(2)
ENTRY = [
    ({"request_id": 7}, InvalidType),
    ({"request_id": "x" * 1025}, InvalidArgument),
    ({"request_id": "a\nb"}, InvalidArgument),
    ({"request_id": "\udcff"}, InvalidArgument),
    ({"tokens": []}, InvalidArgument),
    ({"tokens": [0.5]}, InvalidType),
    ({"tokens": prompt(2, 41)}, InvalidArgument),
    ({"tokens": prompt(2, 33)}, SequenceTooLong),
    ({"tokens": prompt(2, 28)}, OutOfPages),
    ({"namespace": None}, InvalidType),
    ({"extra_keys": [(0, 99, "image")]}, InvalidArgument),
    *(({"timeout_s": bad}, InvalidArgument) for bad in (0, math.nan, "1", True)),
]
CALLS = {
    "send too many tokens": (lambda x: x.job.send(9), InvalidArgument),
    "send an unknown layer": (lambda x: x.job.send(layer=2), InvalidArgument),
    "send a negative layer": (lambda x: x.job.send(layer=-1), InvalidArgument),
    "send after a string": (lambda x: x.job.send(after="done"), InvalidType),
    "finish without slots": (lambda x: x.job.finish(), InvalidState),
    "abort a job after a string": (lambda x: x.job.abort(after="done"), InvalidType),
    "abort a request after a string": (lambda x: x.request.abort(after="done"), InvalidType),
    "use a request early": (lambda x: x.request.seq, InvalidState),
    "wait a negative time": (lambda x: x.decode.worker.poll(-1), InvalidArgument),
    "wait for ever": (lambda x: x.prefill.worker.poll(math.inf), InvalidArgument),
    "wait for None": (lambda x: x.prefill.worker.poll(None), InvalidArgument),
    "receive from nobody": (lambda x: x.decode.worker.receive("s", B, []), InvalidArgument),
    "receive from a rank twice": (lambda x: x.decode.worker.receive("s", B, ["prefill"] * 2), InvalidArgument),
    "receive from a worker": (lambda x: x.decode.worker.receive("s", B, x.prefill.worker), InvalidType),
}


@pytest.fixture
def under_way():
    """A transfer with half its slots, which must still succeed after the test."""
    sim = SimCluster()
    sides = prefill, decode = [make(num_pages=8, context_limit=40) for make in (sim.prefill, sim.decode)]
    request, job = decode.receive("r", A, prefill), prefill.worker.begin("r", A, allocate_upto=8)
    sim.run(1)

    def refused(call, error):
        def snapshot():
            return [(side.cache.stats(), side.worker.stats(), len(side.tap.sent)) for side in sides]

        before = snapshot()
        with pytest.raises(error):
            call()
        assert snapshot() == before

    yield SimpleNamespace(prefill=prefill, decode=decode, request=request, job=job, refused=refused)
    prefill.cache.reserve([job.seq], [len(A)])
    prefill.compute(job.seq, A)
    job.finish()
    for call in (job.finish, job.send):
        refused(call, StaleHandle)
    sim.check(decode, request, A)
    sim.settle()


@pytest.mark.parametrize(("bad", "error"), ENTRY)
def test_a_bad_request(under_way, bad, error):
    arguments = {"request_id": "s", "tokens": B, **bad}
    under_way.refused(lambda: under_way.prefill.worker.begin(**arguments), error)
    under_way.refused(lambda: under_way.decode.worker.receive(prefill="prefill", **arguments), error)


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_call(under_way, name):
    call, error = CALLS[name]
    under_way.refused(lambda: call(under_way), error)


def test_a_bad_finish(under_way):
    job = under_way.job
    under_way.prefill.cache.reserve([job.seq], [len(A)])
    under_way.refused(lambda: job.finish("text"), InvalidType)
    under_way.refused(lambda: job.finish(bytes(MAX_METADATA_BYTES + 1)), InvalidArgument)
    under_way.refused(lambda: job.finish(after=3), InvalidType)


@pytest.mark.parametrize("kind", [PrefillWorker, DecodeWorker])
def test_bad_construction(kind):
    cache = SimCluster().prefill().cache
    for bad in (None, KVCache(4, 4)):
        with pytest.raises(InvalidArgument, match="a cache with a layout and a device"):
            kind(bad)
    for name, value in [("network", "127.0.0.1"), ("timeouts", 5), ("context_limit", 0)]:
        with pytest.raises(InvalidArgument, match=name):
            kind(cache, **{name: value})


@pytest.mark.parametrize("bad", [{"abort_s": 0}, {"request_s": math.nan}, {"retry_s": 2}, {"stall_s": 1}])
def test_bad_timeouts(bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        Timeouts(**bad)


def test_a_closed_worker_takes_no_request():
    sim = SimCluster()
    prefill, decode = sim.prefill(), sim.decode()
    for side in (prefill, decode) * 2:
        side.worker.close()
    for call in (lambda: prefill.worker.begin("r", A), lambda: decode.receive("r", A, prefill)):
        with pytest.raises(InvalidState, match="closed"):
            call()
    assert prefill.num_busy == decode.num_busy == 0
