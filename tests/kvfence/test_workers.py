"""The workers as an engine uses them, on the simulator."""

import pytest

from hicache import HostTier
from kvcache import Fence
from tests.transport.cluster import PAGE_SIZE, SimCluster, prompt
from transport import TransferStats
from transport.messages import Done, Grant

A = prompt(1)


@pytest.fixture
def sim():
    cluster = SimCluster()
    yield cluster
    cluster.settle()


def landed(decode, request):
    """For each plane, how many of the request's pages have any bytes."""
    pool = decode.cache.pool
    extents = (pool.geometry.extents(request.transfer.pages, [plane]) for plane in range(4))
    return [sum(bool(pool.memory.array[a : a + n].any()) for a, n in zip(*each, strict=True)) for each in extents]


@pytest.mark.parametrize("num_tokens", [1, PAGE_SIZE, PAGE_SIZE + 1, 32 * PAGE_SIZE])
@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_either_side_may_come_first(sim, first, num_tokens):
    prefill, decode, tokens = sim.prefill(), sim.decode(), prompt(1, num_tokens)
    if first == "prefill":
        job = prefill.prefill("r", tokens, b"token")
        sim.run(5)
    request = decode.receive("r", tokens, prefill)
    if first == "decode":
        sim.run(5)
        job = prefill.prefill("r", tokens, b"token")
    sim.check(decode, request, tokens)
    sim.run(5)
    assert request.metadata == b"token"
    assert (prefill.decided, decode.decided) == ([job], [request])
    assert decode.worker.stats() == TransferStats({"prefill": "sim-rdma"}, 1, 0, 0, 0, 0)
    assert prefill.worker.stats() == TransferStats({"decode": "sim-rdma"}, 1, 0, 0, 0, 0)


def test_a_send_waits_for_the_compute_stream(sim):
    prefill, decode = sim.prefill(), sim.decode()
    request = decode.receive("r", A, prefill)
    sim.run(1)
    for _ in range(200):  # far longer than a transfer takes
        prefill.cache.launch(0, "k", lambda array: None)
    prefill.prefill("r", A)
    sim.check(decode, request, A)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("call", ["layer", "chunk", "finish"])
def test_a_send_waits_for_after_and_fails_with_it(sim, call, fails):
    prefill, decode, computed = sim.prefill(), sim.decode(), Fence()
    request, job = decode.receive("r", A, prefill), prefill.worker.begin("r", A)
    prefill.compute(job.seq, A)
    if call != "finish":
        job.send(8, layer=0 if call == "layer" else None, after=computed)
    job.finish(after=computed if call == "finish" else None)
    sim.run(5)
    assert landed(decode, request) == [0] * 4
    if fails:
        computed.fail("no file \udcff")
        sim.outcome(request)
        assert "not computed or loaded: no file" in str(request.error)
        assert landed(decode, request) == [0] * 4
        assert prefill.cache.match(A).cached_tokens == decode.cache.match(A).cached_tokens == 0
    else:
        computed.succeed()
        sim.check(decode, request, A)


def test_a_failed_kernel_fails_the_send(sim):
    prefill, decode = sim.prefill(), sim.decode()
    request = decode.receive("r", A, prefill)
    prefill.cache.launch(0, "k", lambda array: 1 / 0)
    sim.run(1)
    job = prefill.prefill("r", A)
    sim.until(lambda: job.error)
    assert "division by zero" in str(job.error)
    sim.outcome(request)
    assert "division by zero" in str(request.error)


@pytest.mark.parametrize("fails", [False, True])
def test_a_send_depends_on_the_load_of_its_prefix(sim, fails):
    prefill, decode = sim.prefill(num_pages=4, tier=HostTier(16)), sim.decode(num_pages=4)
    for tokens in (A, prompt(2)):  # the second pushes the first out to the host
        sim.transfer(prefill, decode, tokens)
        sim.settle()
    assert prefill.cache.match(A).hits["host"] == 12
    sim.world.faults.rates["load-error"] = int(fails)
    request = decode.receive("r", A, prefill)
    sim.run(1)
    prefill.prefill("r", A)
    if fails:
        sim.outcome(request)
        assert sim.world.faults.counts["load-error"]
        assert "not computed or loaded" in str(request.error)
    else:
        sim.check(decode, request, A)


def test_layers_leave_as_they_are_computed(sim):
    prefill, decode = sim.prefill(), sim.decode()
    request, job = decode.receive("r", A, prefill), prefill.worker.begin("r", A)
    for layer, expected in enumerate([[4, 4, 0, 0], [4, 4, 4, 4]]):
        prefill.compute(job.seq, A, layer=layer)
        job.send(layer=layer)
        sim.run(1)
        assert landed(decode, request) == expected
    assert not request.ready
    job.finish()
    sim.check(decode, request, A)


def test_chunks_leave_in_whole_pages_and_only_once(sim):
    prefill, decode = sim.prefill(), sim.decode()
    request, job = decode.receive("r", A, prefill), prefill.worker.begin("r", A, allocate_upto=0)
    for start, stop, num_pages in [(0, 3, 0), (3, 9, 2), (9, 13, 3), (13, 14, 4)]:
        prefill.cache.reserve([job.seq], [stop])
        prefill.compute(job.seq, A, start, stop)
        job.send()
        sim.run(1)
        assert landed(decode, request) == [num_pages] * 4
    saved = decode.cache.pool.memory.array.copy()
    decode.cache.pool.memory.array[:] = 0
    job.send(4)
    job.finish()
    sim.until(lambda: prefill.tap.of(Done))
    assert landed(decode, request) == [0] * 4
    decode.cache.pool.memory.array[:] = saved
    sim.check(decode, request, A)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize(("num_tokens", "cached_tokens"), [(8, 4), (12, 8), (14, 12), (30, 12)])
def test_what_decode_has_already_is_not_sent(sim, num_tokens, cached_tokens, checksum):
    decode, tokens = sim.decode(checksum=checksum), prompt(1, num_tokens)
    sim.transfer(sim.prefill(), decode, A)
    prefill = sim.prefill("cold")
    request, job = decode.receive("r", tokens, prefill), prefill.worker.begin("r", tokens)
    assert request.cached_tokens == cached_tokens
    prefill.compute(job.seq, tokens)
    job.send(4)
    job.send(num_tokens - 1, layer=1)
    job.finish()
    sim.check(decode, request, tokens)
    assert len(decode.tap.of(Grant)[-1].pages) // 4 == -(-(num_tokens - cached_tokens) // PAGE_SIZE)


def test_extra_keys_must_agree(sim):
    prefill, decode = sim.prefill(), sim.decode()
    cat, dog = (decode.receive("r", A, prefill, extra_keys=[(2, 4, image)], timeout_s=2) for image in ("cat", "dog"))
    prefill.prefill("r", A, extra_keys=[(2, 4, "cat")])
    sim.check(decode, cat, A)
    assert not dog.ready


def test_abort_is_safe_at_any_time_and_twice(sim):
    prefill, decode, in_use = sim.prefill(), sim.decode(), Fence()
    request, job = decode.receive("r", A, prefill), prefill.prefill("r", A)
    sim.outcome(request)
    for each in (request, job) * 2:
        each.abort(after=in_use)
    sim.run(1)
    assert request.fence.succeeded
    assert job.fence.succeeded
    assert decode.num_busy
    in_use.succeed()


def test_a_job_that_has_failed_can_still_be_finished_and_cached(sim):
    prefill, decode = sim.prefill(), sim.decode()
    request, job = decode.receive("r", A, prefill), prefill.worker.begin("r", A)
    sim.run(1)
    request.abort()
    sim.until(lambda: job.error)
    prefill.compute(job.seq, A)
    job.send(layer=0)
    job.finish()
    sim.settle()
    assert prefill.cache.match(A).cached_tokens == 12
    assert landed(decode, request) == [0] * 4
