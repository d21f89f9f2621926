"""Loading from the host tier: what comes back, when it may be read, and what a failure does."""

import random

import pytest

from kvcache import Layout, OutOfPages, Shard
from tests.hicache.rig import LAYOUT, Rig, failing, gated_from
from tests.kvcache.helpers import counts, gated, prompt, wait

TOKENS = prompt(0, 13)
LAYOUTS = {"sparse": LAYOUT, "fp8": Layout.mha(2, 2, 3, "fp8"), "shard": LAYOUT.shard(Shard(1, 2, 1, 2))}


@pytest.fixture
def stored(rig):
    """Three pages of TOKENS are on the host only."""
    rig.serve(TOKENS)
    rig.evict()
    assert rig.hits(TOKENS) == (0, 12)
    return rig


@pytest.mark.parametrize("auto_poll", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_component_comes_back_bit_for_bit(device, layout, auto_poll):
    rig = Rig(device, layout=layout, auto_poll=auto_poll)
    assert rig.serve(TOKENS) == 0
    rig.evict()
    assert rig.serve(TOKENS) == 12
    assert rig.hits(TOKENS) == (12, 0) and counts(rig.tier) == (5, 3, 0, 0)


def test_only_what_the_device_lacks_is_loaded(rig):
    rig.serve(TOKENS)
    rig.cache.acquire(prompt(100, 12)).release()
    found = rig.cache.match(TOKENS)
    assert (found.cached_tokens, found.hits, found.pages_needed) == (12, {"device": 4, "host": 8}, 3)
    assert rig.cache.match(TOKENS, max_cached=8).hits == {"device": 4, "host": 4}
    assert rig.serve(TOKENS) == 12


def test_a_first_chunk_has_room_for_all_that_is_loaded(stored):
    seq = stored.cache.acquire(TOKENS, allocate_upto=2)
    assert (seq.cached_tokens, seq.reserved_tokens, len(seq.pages)) == (12, 12, 3)


@pytest.mark.parametrize("num_loaded", range(len(LAYOUT.planes)))
def test_compute_on_a_plane_runs_while_the_next_is_held_back(stored, num_loaded):
    with gated_from(stored.device.load, num_loaded):
        seq = stored.cache.acquire(TOKENS)
        kernels, intact = stored.forward(seq, TOKENS)
        for plane in stored.planes[:num_loaded]:
            wait(kernels[plane])
        assert not kernels[stored.planes[num_loaded]].wait(0.02)  # its chance to run too early
        assert list(intact) == stored.planes[:num_loaded]
        assert seq.fence().pending and stored.hits(TOKENS) == (0, 12)
    assert wait(seq.fence()).succeeded and all(intact.values()) and len(intact) == len(stored.planes)
    assert stored.hits(TOKENS) == (12, 0)


def test_a_tensor_waits_for_its_own_planes_load_only(stored):
    with gated_from(stored.device.load, 1):
        seq = stored.cache.acquire(TOKENS)
        assert (stored.cache.tensor(0, "indexer").numel(), seq.fence().pending) == (5 * 4 * 3, True)
        assert (stored.cache.array(0, "indexer")[seq.pages[:3]] != 0xEEEE).all()


def test_two_loads_of_one_prefix_are_both_waited_for(device):
    rig = Rig(device, num_pages=8)
    rig.serve(TOKENS)
    rig.evict()
    with gated_from(device.load, len(rig.planes)):
        batch = [rig.cache.acquire(TOKENS, max_cached=limit) for limit in (4, 12)]
        passes = [rig.forward(seq, TOKENS) for seq in reversed(batch)]
        assert not passes[0][0][rig.planes[0]].wait(0.02)
    for seq in batch:
        seq.commit()
        seq.release()
    rig.settle()
    assert all(all(intact.values()) for _, intact in passes) and counts(rig.cache) == (5, 3, 0, 0)


@pytest.mark.parametrize("plane", [0, 2, len(LAYOUT.planes) - 1])
def test_a_failed_load_is_a_miss_and_fails_all_that_depends_on_it(stored, plane):
    tokens = prompt(0, 16)
    with failing(stored.device.load, plane), gated(stored.device.load):
        seq = stored.cache.acquire(tokens)
        _, intact = stored.forward(seq, tokens)
        seq.commit(14)
        early = seq.fence()
    stored.settle()
    seq.commit()
    assert early.failed and seq.fence().failed
    assert [name for name, same in intact.items() if not same] == [stored.planes[plane]]
    seq.release()
    stored.settle()
    assert stored.hits(tokens) == (0, 0)
    assert (counts(stored.cache), counts(stored.tier)) == ((4, 0, 0, 0), (8, 0, 0, 0))
    assert stored.serve(tokens) == 0 and stored.hits(tokens) == (16, 0)


def test_a_failed_load_spares_the_pages_before_it(rig):
    rig.serve(TOKENS)
    rig.cache.acquire(prompt(100, 12)).release()
    with failing(rig.device.load, 0):
        rig.cache.acquire(TOKENS).release()
    rig.settle()
    assert rig.hits(TOKENS) == (4, 0)
    rig.evict()
    assert rig.serve(TOKENS) == 4


def test_pages_released_during_a_load_drain_and_then_match(stored):
    with gated(stored.device.load):
        stored.cache.acquire(TOKENS).release()
        assert counts(stored.cache) == (1, 0, 0, 3)
        with pytest.raises(OutOfPages):
            stored.cache.acquire(prompt(100, 8))
    stored.settle()
    assert stored.hits(TOKENS) == (12, 0) and stored.serve(TOKENS) == 12


def test_host_pages_are_not_evicted_during_their_load(device):
    rig, other = Rig(device, num_pages=8, num_host_pages=4), prompt(100, 12)
    rig.serve(TOKENS)
    rig.evict()
    writer = rig.cache.acquire(other)
    rig.forward(writer, other)
    with gated(device.load):
        reader = rig.cache.acquire(TOKENS)
        writer.commit()
        wait(writer.fence())
        rig.cache.poll()
        assert wait(device.write_back.record()).succeeded
    _, intact = rig.forward(reader, TOKENS)
    reader.release()
    writer.release()
    rig.settle()
    rig.evict()
    assert all(intact.values()) and (rig.hits(TOKENS), rig.hits(other)) == ((0, 12), (0, 4))


def test_a_refused_request_starts_no_load(stored):
    stored.cache.acquire([5])
    last = stored.device.load.record()
    with pytest.raises(OutOfPages):
        stored.cache.acquire(TOKENS)
    assert stored.device.load.record() is last and counts(stored.tier) == (5, 3, 0, 0)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("num_requests", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_free_running_streams_under_pressure_never_give_wrong_bytes(device, num_requests, lookahead):
    rig, rng = Rig(device, num_pages=12, num_host_pages=20, key_lookahead=lookahead), random.Random(0)
    cache, verdicts, first_load = rig.cache, [], device.load.record()
    for _ in range(num_requests):
        tokens = [token for _ in range(rng.randint(1, 5)) for token in [rng.randrange(3)] * 4] + [0]
        try:
            seq = cache.acquire(tokens)
        except OutOfPages:
            rig.settle()
            seq = cache.acquire(tokens)
        verdicts.append(rig.forward(seq, tokens)[1])
        if rng.random() < 0.8:
            seq.commit()
        if rng.random() < 0.03:
            cache.discard(seq)
        if rng.random() < 0.01:
            cache.invalidate(str(len(verdicts)))
        seq.release()
    rig.settle()
    assert device.load.record() is not first_load
    assert all(intact == dict.fromkeys(rig.planes, True) for intact in verdicts)
    cache.invalidate("end")
    assert (counts(cache), counts(rig.tier)) == ((12, 0, 0, 0), (20, 0, 0, 0))
