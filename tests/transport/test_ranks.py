"""Prefill and decode groups with different tensor-parallel sizes and pipeline stages."""

import pytest

from kvcache import Fence, Layout, Shard
from tests.transport.cluster import HEAD_DIM, RealCluster, SimCluster, prompt
from transport import Refused
from transport.messages import Done, Drained, Grant

A = prompt(1)
GQA = Layout.mha(4, 4, HEAD_DIM, "fp32")
MLA = Layout.mla(4, 2 * HEAD_DIM, "fp32", indexer_dim=HEAD_DIM)
UNEVEN = [(0, 1), (1, 4)]


def shards(tp_size, stages=1):
    layers = [None] * stages if isinstance(stages, int) else stages
    return [Shard(tp, tp_size, pp, len(layers), layers[pp]) for pp in range(len(layers)) for tp in range(tp_size)]


def groups(cluster, layout, senders, receivers, **options):
    return (
        [cluster.prefill(f"p{shard.rank}", layout=layout.shard(shard), num_pages=8) for shard in senders],
        [cluster.decode(f"d{shard.rank}", layout=layout.shard(shard), num_pages=8, **options) for shard in receivers],
    )


def transfer(cluster, layout, senders, receivers, **options):
    prefills, decodes = groups(cluster, layout, senders, receivers, **options)
    requests = [decode.receive("r", A, *prefills[::-1]) for decode in decodes]
    jobs = [prefill.prefill("r", A, b"first token" if prefill is prefills[-1] else b"") for prefill in prefills]
    for decode, request in zip(decodes, requests, strict=True):
        cluster.check(decode, request, A)
        assert request.metadata == b"first token"
    cluster.settle()
    assert all(job.fence.succeeded for job in jobs)
    return decodes


@pytest.mark.parametrize("layout", [GQA, MLA], ids=["gqa", "mla"])
@pytest.mark.parametrize("decode_tp", [1, 2, 4, 8])
@pytest.mark.parametrize("prefill_tp", [1, 2, 4, 8])
def test_tensor_parallel_sizes(layout, prefill_tp, decode_tp):
    sim = SimCluster(revocable=layout is GQA)
    transfer(sim, layout, shards(prefill_tp), shards(decode_tp), checksum=prefill_tp > decode_tp)


@pytest.mark.parametrize("layout", [GQA, MLA], ids=["gqa", "mla"])
@pytest.mark.parametrize(
    ("senders", "receivers"),
    [((1, 2), (1, 1)), ((1, 1), (1, 4)), ((2, 3), (4, 2)), ((2, UNEVEN), (1, 2)), ((1, 2), (2, UNEVEN))],
    ids=str,
)
def test_pipeline_stages(sim, layout, senders, receivers):
    transfer(sim, layout, shards(*senders), shards(*receivers), checksum=True)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_on_real_links(link, checksum):
    with RealCluster(link) as real:
        decodes = transfer(real, GQA, shards(2, UNEVEN), shards(4), checksum=checksum)
        assert list(decodes[0].worker.stats().links.values()) == [link] * 4


def test_replicas_share_the_sending():
    (decode,) = transfer(SimCluster(), MLA, shards(4), shards(1))
    assert sorted({grant.session: len(grant.planes) for grant in decode.tap.of(Grant)}.values()) == [2] * 4


def test_not_ready_until_the_last_rank_has_landed(sim):
    prefills, (decode,) = groups(sim, GQA, shards(4), shards(1))
    request, computed = decode.receive("r", A, *prefills), Fence()
    for prefill in prefills:
        job = prefill.worker.begin("r", A)
        prefill.compute(job.seq, A)
        job.finish(after=computed if prefill is prefills[2] else None)
    sim.run(5)
    assert [bool(prefill.tap.of(Done)) for prefill in prefills] == [True, True, False, True]
    assert request.fence.pending
    assert decode.cache.match(A).cached_tokens == 0
    computed.succeed()
    sim.check(decode, request, A)


def test_one_prefill_rank_failing_frees_nothing_until_its_sibling_has_stopped(sim):
    (frozen, failing), (decode,) = groups(sim, GQA, shards(2), shards(1))
    request, job = decode.receive("r", A, frozen, failing), failing.worker.begin("r", A)
    frozen.prefill("r", A)
    sim.stall_mid_write(frozen, 1.5)
    job.abort()
    sim.run(1)
    assert decode.decided == [request]
    assert request.fence.pending
    assert decode.cache.stats().draining == 4


def test_one_rank_done_and_one_failed_in_the_same_poll(sim):
    (good, failing), (decode,) = groups(sim, GQA, shards(2), shards(1))
    request, job = decode.receive("r", A, good, failing), failing.worker.begin("r", A)
    sim.run(1)
    decode.node.stall(1)
    good.prefill("r", A)
    sim.run(0.5)
    job.abort()
    sim.run(0.1)
    assert good.tap.of(Done)
    assert failing.tap.of(Drained)
    sim.until(lambda: request.fence.failed)


def test_one_decode_rank_aborting_holds_the_source_until_the_other_send_has_stopped(sim):
    (prefill,), decodes = groups(sim, GQA, shards(1), shards(2))
    requests = [decode.receive("r", A, prefill) for decode in decodes]
    job = prefill.worker.begin("r", A)
    prefill.compute(job.seq, A)
    job.send(layer=0)
    sim.run(1)
    job.send(layer=1)
    sim.world.faults.rates["congestion"] = 1
    sim.until(lambda: sim.world.faults.counts["congestion"] == 2)
    requests[0].abort()
    sim.until(lambda: job.error)
    assert sim.world.writing
    job.abort()
    sim.until(lambda: not prefill.num_busy)
    assert not sim.world.writing
    sim.outcome(requests[1])
    assert requests[1].error


@pytest.mark.parametrize(
    ("layout", "given", "words"),
    [
        (GQA, shards(4)[:3], "ranks [0, 1, 2] of 4"),
        (GQA, shards(2)[:1], "ranks [0] of 2"),
        (MLA, shards(2)[1:], "ranks [1] of 2"),
        (GQA, [Shard(0, 2), Shard(0, 2)], "ranks [0, 0] of 2"),
        (GQA, [Shard(0, 2), Shard(pp_rank=1, pp_size=2)], "one prefill group"),
        (GQA, shards(1, [(0, 1), (2, 4)]), "layer 1 k"),
    ],
)
def test_an_incomplete_group_is_refused(layout, given, words):
    sim = SimCluster()
    prefills = [sim.prefill(f"p{n}", layout=layout.shard(shard)) for n, shard in enumerate(given)]
    decode = sim.decode(layout=layout.shard(Shard(0, 2)))
    request = decode.receive("r", A, *prefills)
    sim.settle()
    assert isinstance(request.error, Refused)
    assert words in str(request.error)
    assert not decode.tap.of(Grant)
