"""The optional end-to-end checksum. `test_ranks.py` has it between different shards, with the bytes intact."""

import pytest

from kvcache import Shard
from tests.transport.cluster import LAYOUT, RealCluster, prompt
from transport import LinkError
from transport.messages import Done

A = prompt(1)


@pytest.mark.parametrize("checksum", [False, True])
def test_a_flipped_bit_is_noticed_only_with_a_checksum(sim, checksum):
    prefill, decode = sim.prefill(), sim.decode(checksum=checksum)
    sim.world.faults.rates["flipped-bit"] = 1
    request, _ = decode.receive("r", A, prefill), prefill.prefill("r", A)
    sim.outcome(request)
    assert sim.world.faults.counts["flipped-bit"]
    sim.world.faults.rates.clear()
    if checksum:
        assert "checksum" in str(request.error)
        assert sim.transfer(prefill, decode, A).cached_tokens == 0
    else:
        verdicts = decode.read(request.seq, A)
        request.seq.release()
        sim.run(1)
        assert False in verdicts


@pytest.mark.parametrize("prefill_tp", [1, 2])
@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_bit_flipped_after_landing_on_a_real_link(link, prefill_tp):
    with RealCluster(link) as real:
        prefills = [real.prefill(layout=LAYOUT.shard(Shard(rank, prefill_tp))) for rank in range(prefill_tp)]
        decode = real.decode(checksum=True)
        for damaged in (True, False):
            request = decode.receive("r", A, *prefills)
            for prefill in prefills:
                prefill.tap.hold(Done)
            jobs = [prefill.prefill("r", A) for prefill in prefills]
            real.until(lambda jobs=jobs: all(job.fence.succeeded for job in jobs))
            offsets, lengths = decode.cache.pool.geometry.extents(request.transfer.pages[-1:], [3])
            decode.cache.pool.memory.array[offsets[0] + lengths[0] - 1] ^= damaged
            for prefill in prefills:
                prefill.tap.release()
            if damaged:
                real.outcome(request)
                assert isinstance(request.error, LinkError)
                assert f"the checksum of the KV from {prefills[-1].worker.address} is wrong" in str(request.error)
            else:
                real.check(decode, request, A)
            real.settle()
