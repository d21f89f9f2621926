"""Writing back to the host tier, and the keys and revocations that have to reach it."""

import numpy as np
import pytest

from hicache import HostTier
from kvcache import Fence, Geometry, InvalidArgument, InvalidState, KVCache, OutOfPages, Pool, all_of
from kvcache.key import Key
from tests.hicache.rig import LAYOUT, Rig, failing
from tests.kvcache.helpers import ForeignAllocator, counts, gated, prompt, wait

TOKENS = prompt(0, 13)
FORGET = {"discard": lambda cache, seq: cache.discard(seq), "invalidate": lambda cache, seq: cache.invalidate("v2")}
forgetting = pytest.mark.parametrize("forget", FORGET.values(), ids=FORGET)


def assert_empty(rig):
    rig.settle()
    assert rig.hits(TOKENS) == (0, 0)
    assert (rig.cache.stats().free, rig.tier.stats().free) == (rig.cache.num_pages, rig.tier.num_pages)


def test_pages_released_during_write_back_match_but_are_not_reused(rig):
    with gated(rig.device.write_back):
        rig.compute(TOKENS).release()
        assert (counts(rig.cache), counts(rig.tier)) == ((1, 0, 0, 3), (5, 0, 0, 3))
        with pytest.raises(OutOfPages):
            rig.cache.acquire(prompt(100, 8))
        assert rig.hits(TOKENS) == (12, 0)
    rig.settle()
    rig.evict()
    assert rig.serve(TOKENS) == 12


def test_nothing_is_written_back_unless_its_commit_succeeds(rig):
    seq, done, last = rig.cache.acquire(TOKENS), Fence(), rig.device.write_back.record()
    seq.commit(after=done)
    seq.release()
    rig.settle()
    done.fail()
    assert_empty(rig)
    assert rig.device.write_back.record() is last


def test_chunks_published_during_a_write_back_follow_it(rig):
    seq = rig.cache.acquire(TOKENS)
    rig.forward(seq, TOKENS)
    rig.settle()
    with gated(rig.device.write_back):
        for stop in (4, 8, 12):
            seq.commit(stop)
        seq.release()
        assert counts(rig.tier) == (7, 0, 0, 1)
    rig.settle()
    rig.evict()
    assert counts(rig.tier) == (5, 3, 0, 0) and rig.serve(TOKENS) == 12


def test_a_failed_write_back_loses_only_the_host_copy(rig):
    with failing(rig.device.write_back, 0):
        seq = rig.compute(TOKENS)
    rig.settle()
    assert seq.fence().succeeded and counts(rig.tier) == (8, 0, 0, 0)
    seq.release()
    assert rig.serve(TOKENS) == 12
    rig.evict()
    assert_empty(rig)


def test_the_next_write_back_makes_up_for_a_failed_one(rig):
    with failing(rig.device.write_back, 0):
        rig.serve(TOKENS[:9])
    rig.serve(TOKENS)
    rig.evict()
    assert rig.serve(TOKENS) == 12


def test_a_commit_noticed_after_the_device_has_closed_is_not_written_back(rig):
    seq = rig.cache.acquire(TOKENS)
    with gated(rig.device.compute):
        seq.commit()
        seq.release()
    rig.device.close()
    assert (counts(rig.cache), counts(rig.tier)) == ((1, 3, 0, 0), (8, 0, 0, 0))


def test_a_full_tier_evicts_the_oldest_prefix_from_its_end(rig):
    prompts = [prompt(first, 13) for first in (0, 100, 200)]
    for tokens in prompts:
        rig.serve(tokens)
    rig.evict()
    assert [rig.hits(tokens) for tokens in prompts] == [(0, 8), (0, 12), (0, 12)]
    assert rig.serve(prompts[0]) == 8


def test_a_tier_smaller_than_the_prompt_keeps_its_start(device):
    rig = Rig(device, num_host_pages=2)
    rig.serve(TOKENS)
    rig.evict()
    assert rig.serve(TOKENS) == 8


def test_a_tier_with_every_page_in_flight_skips_a_write_back(device):
    rig, other = Rig(device, num_pages=8, num_host_pages=3), prompt(100, 13)
    with gated(device.write_back):
        rig.compute(TOKENS).release()
        rig.compute(other).release()
        assert counts(rig.cache) == (2, 3, 0, 3)
    rig.settle()
    rig.evict()
    assert (rig.hits(other), rig.serve(TOKENS)) == ((0, 0), 12)


def test_namespaces_and_extra_keys_reach_the_tier(device):
    rig = Rig(device, num_pages=16, num_host_pages=16)
    keys = [("a", []), ("b", []), ("a", [(5, 2, "cat")]), ("a", [(5, 2, "dog")])]
    with gated(device.write_back):
        for namespace, extra_keys in keys:
            rig.compute(TOKENS, namespace, extra_keys=extra_keys).release()
    rig.settle()
    rig.evict()
    assert rig.hits(TOKENS) == (0, 0) and rig.hits(TOKENS, "a", extra_keys=[(5, 2, "owl")]) == (0, 4)
    assert [rig.serve(TOKENS, namespace, extra_keys=extra_keys) for namespace, extra_keys in keys] == [12] * 4
    assert counts(rig.tier) == (6, 10, 0, 0)


def test_lookahead_reaches_the_tier(device):
    rig = Rig(device, key_lookahead=1)
    rig.serve(TOKENS)
    rig.evict()
    assert rig.hits(TOKENS) == (0, 12) and rig.serve([*TOKENS[:12], 99]) == 8


@forgetting
def test_forgetting_reaches_stored_pages(rig, forget):
    seq = rig.compute(TOKENS)
    rig.settle()
    assert counts(rig.tier) == (5, 3, 0, 0)
    forget(rig.cache, seq)
    seq.release()
    assert_empty(rig)


@forgetting
@pytest.mark.parametrize("stored_before", [0, 5])
def test_forgetting_reaches_a_write_back_in_flight(rig, forget, stored_before):
    rig.serve(TOKENS[:stored_before] or [0])
    with gated(rig.device.write_back):
        seq = rig.compute(TOKENS)
        forget(rig.cache, seq)
        seq.release()
        assert rig.tier.stats().draining == rig.cache.stats().draining == 3
    assert_empty(rig)


@forgetting
@pytest.mark.parametrize("whose", [0, 1], ids=["the loading sequence", "another"])
def test_forgetting_reaches_a_load_in_flight(device, forget, whose):
    rig = Rig(device, num_pages=8)
    rig.serve(TOKENS)
    rig.evict()
    with gated(device.load):
        batch = [rig.cache.acquire(TOKENS), rig.cache.acquire(TOKENS[:5])]
        forget(rig.cache, batch[whose])
        for seq in batch:
            seq.commit()
            seq.release()
        assert counts(rig.tier) == (5, 0, 0, 3)
    assert_empty(rig)


def test_discard_spares_other_namespaces_in_flight(device):
    rig = Rig(device, num_pages=8)
    with gated(device.write_back):
        rig.compute(TOKENS, "good").release()
        rig.cache.discard(bad := rig.compute(TOKENS, "bad"))
        bad.release()
    rig.settle()
    rig.evict()
    assert (rig.hits(TOKENS, "bad"), rig.serve(TOKENS, "good")) == ((0, 0), 12)


def test_a_tier_serves_an_engines_own_allocator(device):
    geometry, engine, tier = Geometry(LAYOUT, 3, 4), ForeignAllocator(4), HostTier(8)
    pool, ledger, key = Pool(geometry, device.allocate(geometry), device), engine.ledger, Key(np.array(TOKENS), 4)
    tier.attach(pool, ledger)
    memory = pool.memory.array
    memory[:] = np.random.default_rng(0).integers(0, 256, len(memory))

    def read(pages):
        planes = zip(geometry.bases, geometry.sizes, strict=True)
        return [memory[base + page * size :][:size].tobytes() for base, size in planes for page in pages]

    source = engine.allocate(3)
    written = read(source.pages)
    with gated(device.write_back):
        stored = tier.store(key, source.pages)
        ledger.release(source)
        ledger.poll()
        assert engine.free == [3] and stored.pending and tier.match(key, 3) == 0
    wait(device.write_back.record())
    ledger.poll()
    assert len(engine.free) == 4 and stored.stopped and tier.match(key, 3) == 3

    memory[:] = 0
    target = engine.allocate(3)
    with gated(device.load):
        events = tier.load(key, 0, target.pages)
        ledger.release(target)
        ledger.poll()
        assert len(engine.free) == 1
    assert wait(all_of(events)).succeeded and read(target.pages) == written
    ledger.poll()
    assert len(engine.free) == 4 and counts(tier) == (5, 3, 0, 0)

    with pytest.raises(InvalidState):
        tier.load(Key(np.array(prompt(100, 13)), 4), 0, engine.allocate(1).pages)
    assert ledger.num_holds == 0


def test_misuse_of_a_tier(rig):
    with pytest.raises(InvalidArgument):
        HostTier(0)
    with pytest.raises(InvalidArgument):
        KVCache(4, 4, tier=HostTier(4))
    with pytest.raises(InvalidState):
        HostTier(4).stats()
    with pytest.raises(InvalidState):
        KVCache(4, 4, layout=LAYOUT, device=rig.device, tier=rig.tier)
    rig.serve(TOKENS)
    assert counts(rig.tier) == (5, 3, 0, 0)
