"""The sanitizer on one cache: its device, its kernels and its tiers."""

import gc
import logging
import pickle
import threading
import tracemalloc
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

from hicache import DiskTier, HostTier
from kvcache import CopyPlan, HostDevice, InvalidArgument, InvalidState, KVCache, Sequence, all_of
from kvcache.chain import Chain
from kvcache.fence import stopped_fence
from stress import RacesFound, Sanitizer, write_html
from stress.scenarios import variant
from tests.gpu.devices import CUDA_KINDS, Host, opened
from tests.kvcache.helpers import gated, prompt, wait
from tests.stress.sanitized import (
    LAYOUT,
    PAGE_SIZE,
    PLANES,
    A,
    B,
    Pair,
    compute,
    finish_unseen,
    kinds,
    leave_on_host,
    sanitized,
    serve,
    settle,
)

HERE = "test_sanitizer.py:"


@pytest.fixture(params=[pytest.param(Host, id="host"), *CUDA_KINDS])
def rig(request):
    with opened(request.param) as rig:
        yield rig


@pytest.fixture
def device():
    with HostDevice() as device:
        yield device


def page_copy(cache, src, dst):
    """A plan from one page of the first plane to another, and its memories."""
    size = cache.pool.geometry.sizes[:1]
    return CopyPlan(size * int(src), size * int(dst), size), cache.pool.memory, cache.pool.memory


@pytest.mark.parametrize("mutant", ["fenced", "no-indexer-wait"])
def test_a_skipped_load_wait_is_found_with_no_declarations(rig, mutant):
    with variant(mutant):
        leave_on_host(cache := sanitized(rig.device, tier=HostTier(16)))
        seq = cache.acquire([*A, 0])
        for layer, name in PLANES:
            cache.launch(layer, name, lambda array: None)
        seq.release()
        settle(cache)
    assert kinds(cache) == ([] if mutant == "fenced" else ["read-before-ready"] * 2)
    for layer, found in enumerate(cache.sanitizer.findings):
        load, read = found.first, found.second
        assert (load.actor, read.actor) == ("engine's load stream", "engine's compute stream")
        assert (read.request, read.layer, read.component) == ("seq-3", layer, "indexer")
        assert HERE in load.source and HERE in read.source and load.source != read.source


def test_it_is_found_when_the_load_happens_to_have_finished(device):
    seen = []
    with variant("no-indexer-wait"):
        cache = sanitized(device, tier=HostTier(16))
        seq = cache.acquire(A)
        cache.array(1, "indexer")[seq.pages] = 7
        seq.commit()
        seq.release()
        settle(cache)
        serve(cache, B)
        cache.array(1, "indexer")[:] = 0
        pages = cache.acquire([*A, 0]).pages[:3]
        finish_unseen(device.load)
        wait(cache.launch(1, "indexer", lambda array: seen.append((array[pages] == 7).all())))
    assert seen == [True] and kinds(cache) == ["read-before-ready"]


@pytest.mark.parametrize("remedy", [None, "array", "wait_for_loads", "observe", "commit nothing new"])
def test_a_tensor_kept_from_before_a_load_is_found_at_the_commit(rig, remedy):
    cache = sanitized(rig.device, tier=HostTier(16))
    cache.array(1, "latent")
    leave_on_host(cache)
    seq = cache.acquire([*A, 0])
    for layer, name in PLANES[:-1]:
        cache.array(layer, name)
    if remedy == "array":
        cache.array(1, "latent")
    elif remedy == "wait_for_loads":
        cache.wait_for_loads()
    elif remedy == "observe":
        wait(seq.fence())
    seq.commit(len(A) if remedy == "commit nothing new" else None)
    assert [(found.second.layer, found.second.component) for found in cache.sanitizer.findings] == (
        [] if remedy else [(1, "latent")]
    )


@pytest.mark.parametrize("declared", [False, True])
def test_a_kept_tensor_that_is_used_before_a_later_plane_s_wait_needs_a_declaration(rig, declared):
    cache = sanitized(rig.device, tier=HostTier(16))
    cache.array(1, "indexer")
    leave_on_host(cache)
    seq = cache.acquire([*A, 0])
    if declared:
        cache.sanitizer.declare(1, "indexer", reads=cache.block_table([seq]))
    cache.array(1, "latent")
    seq.commit()
    assert kinds(cache) == ["read-before-ready"] * declared


def test_a_tier_that_blocks_on_its_load_is_not_held_up(device):
    class Blocking(HostTier):
        def load(self, *arguments):
            wait(all_of(events := super().load(*arguments)))
            return events

    leave_on_host(cache := sanitized(device, tier=Blocking(16)))
    assert cache.acquire([*A, 0]).fence().wait(60)


def test_a_plane_that_the_engine_never_uses_raises_no_alarm(device):
    leave_on_host(cache := sanitized(device, tier=HostTier(16)))
    seq = cache.acquire([*A, 0])
    cache.array(0, "indexer")
    seq.commit()
    cache.sanitizer.check()


def test_a_load_for_a_released_request_is_not_taken_for_read_by_other_kernels(device):
    leave_on_host(cache := sanitized(device, tier=HostTier(16)))
    with gated(device.load):
        (seq := cache.acquire([*A, 0])).release()
        for layer, name in PLANES:
            cache.launch(layer, name, lambda array: None)
    wait(device.load.record())
    finish_unseen(device.compute)
    cache.poll()
    assert seq.released and len(cache.acquire(prompt(300, 4 * PAGE_SIZE)).pages) == 4
    cache.sanitizer.check()


@pytest.mark.parametrize("declared", [False, True])
def test_a_kernel_queued_after_the_release_needs_a_declaration(rig, declared):
    cache = sanitized(rig.device)
    table = cache.block_table([seq := cache.acquire(B)])
    settle(cache)
    seq.release()
    with rig.gated(rig.device.compute):
        cache.launch(0, "latent", lambda array: None)
        if declared:
            cache.sanitizer.declare(0, "latent", reads=table)
        cache.poll()
        with cache.sanitizer.request("next"):
            cache.acquire(A)
    assert kinds(cache) == ["source-reused"] * declared
    for found in cache.sanitizer.findings:
        assert (found.first.request, found.second.request, found.second.verb) == ("seq-1", "next", "allocated")
        assert "must stop before engine frees page" in found.missing


@pytest.mark.parametrize("order", [None, "wait", "poll", "record", "same stream", "other page", "other thread"])
def test_what_orders_an_engine_s_own_copy_after_its_kernel(rig, order):
    cache, device = sanitized(rig.device), rig.device
    first, second, third = cache.acquire(A).pages
    kernel = cache.launch(*PLANES[0], lambda array: None)
    cache.sanitizer.declare(*PLANES[0], writes=[first])
    if order == "wait":
        device.write_back.wait(kernel)
    elif order == "poll":
        wait(kernel)
    elif order == "record":
        wait(device.compute.record())
    elif order == "other thread":
        (helper := threading.Thread(target=wait, args=(kernel,))).start()
        helper.join()
    stream = device.compute if order == "same stream" else device.write_back
    assert wait(stream.copy(*page_copy(cache, third if order == "other page" else first, second))).succeeded
    assert kinds(cache) == ([] if order else ["read-before-ready"])


def test_a_timeout_orders_nothing(device):
    cache = sanitized(device)
    first, second, _ = cache.acquire(A).pages
    with gated(device.load):
        assert not device.load.copy(*page_copy(cache, first, second)).wait(0.01)
    finish_unseen(device.load)
    device.write_back.copy(*page_copy(cache, first, second))
    assert kinds(cache) == ["late-write"]


@pytest.mark.parametrize("policy", ["write-through", "write-back"])
def test_overlapped_requests_through_the_tiers_raise_no_alarm(rig, policy, tmp_path):
    rng, live = np.random.default_rng(0), []
    with HostTier(14, below=[DiskTier(tmp_path / "disk", 1 << 20)], policy=policy) as tier:
        cache = sanitized(rig.device, 12, tier=tier, model="m")
        for n in range(60):
            tokens = prompt(100 * int(rng.integers(8)), 3 * PAGE_SIZE) + prompt(1000 + n, 2)
            prefetch = cache.prefetch(tokens, timeout_s=60)
            while not prefetch.done or (stats := cache.stats()).free + stats.cached < 5:
                tier.flush()
                settle(cache)
            live.append(seq := cache.acquire(tokens))
            compute(cache, seq, declare=True)
            seq.commit()
            if len(live) > 1:
                live.pop(0).release()
        hits = {name: stats.hit_tokens for name, stats in cache.tier_stats().items()}
    assert min(hits.values()) > 0, hits
    cache.sanitizer.check()
    actors = {entry.actor.name for entry in cache.sanitizer.run().history.entries}
    assert actors >= {"engine's disk reader", "engine's disk writer", "engine's write-back stream"}


@pytest.mark.parametrize("mutated", [False, True])
def test_host_pages_that_a_slow_disk_still_reads(device, tmp_path, mutated):
    disk, entered, gate = DiskTier(tmp_path / "disk", 1 << 20), threading.Event(), threading.Event()
    disk.write = lambda keys, pages: entered.set() or (gate.wait() and 0)
    spill = HostTier._spill
    no_hold = mock.patch.object(HostTier, "_spill", lambda *arguments: spill(*arguments) and stopped_fence())
    with no_hold if mutated else nullcontext(), HostTier(4, below=[disk]) as tier:
        cache = sanitized(device, tier=tier, model="m")
        serve(cache, A)
        assert entered.wait(60)
        serve(cache, B)
        gate.set()
    assert kinds(cache) == ["source-reused"] * mutated
    assert all(found.first.actor == "engine's disk writer" for found in cache.sanitizer.findings)


def test_a_release_that_does_not_wait_for_compute(rig):
    close = Chain.close
    cache = sanitized(rig.device)
    with mock.patch.object(Chain, "close", lambda chain, after: close(chain, None)), rig.gated(rig.device.compute):
        compute(cache, seq := cache.acquire(B), declare=True)
        seq.release()
        cache.acquire(A)
    assert kinds(cache) == ["late-write"]


def racy(device, num_races):
    cache = sanitized(device)
    first, second, _ = cache.acquire(A).pages
    for n in range(num_races + 1):
        (device.load, device.write_back)[n % 2].copy(*page_copy(cache, first, second))
    return cache.sanitizer


def test_findings_are_logged_once_counted_raised_and_drawn(device, caplog, tmp_path):
    sanitizer = racy(device, 30)
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and str(sanitizer.findings[0]) in record.getMessage()
    assert sanitizer.num_races == sanitizer.run().found.races == 30 > len(sanitizer.findings)
    with pytest.raises(RacesFound, match=f"(?s)30 found.*Missing ordering.*{HERE}"):
        sanitizer.check()
    write_html(page := tmp_path / "races.html", sanitizer.run(), "A real run", [])
    assert "write-back stream" in page.read_text() and HERE in page.read_text()


def test_the_record_is_bounded_and_memory_is_flat(device, monkeypatch):
    monkeypatch.setattr("stress.check.order._MIN_SWEEP", 50)
    cache = sanitized(device, tier=HostTier(8), max_events=50)

    def traced_after(requests):
        for n in requests:
            serve(cache, [*prompt(100 * (n % 2), 3 * PAGE_SIZE), n], declare=True)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = traced_after(range(20)), traced_after(range(20, 120))
    finally:
        tracemalloc.stop()
    history = cache.sanitizer.run().history
    assert len(history.entries) == 50 and history.num_dropped > 1500
    assert late - early < 40_000
    cache.sanitizer.check()


def test_the_record_holds_no_tokens_kv_or_namespaces():
    token, value, namespace = 0x5EC2E7_5EC2E7, np.float32(1234.5678), "tenant-secret"
    tokens = [token] * (3 * PAGE_SIZE)
    with Pair("shm") as pair:
        pair.prefill.cache.array(0, "k")[:] = value
        digest = (seq := pair.transfer("r", tokens, namespace).seq).digest()
        assert (pair.decode.cache.array(0, "k")[seq.pages] == value).all()
        for worker in (pair.prefill, pair.decode):
            record = pickle.dumps(run := worker.cache.sanitizer.run())
            assert {"allocated", "wrote", "sent", "received"} <= {entry.verb for entry in run.history.entries}
            secrets = [token.to_bytes(6, "little"), b"%d" % token, value.tobytes(), namespace.encode(), digest]
            assert [secret for secret in secrets if secret in record] == []


def test_a_cache_without_one_is_untouched(device):
    with HostDevice() as other:
        sanitized(other, tier=HostTier(4))
    cache = KVCache(4, PAGE_SIZE, layout=LAYOUT, device=device)
    assert cache.sanitizer is None and type(cache.acquire(A)) is Sequence
    assert "acquire" not in vars(cache) and "launch" not in vars(device.compute)


def test_two_caches_may_share_a_device(device):
    caches = [sanitized(device, tier=HostTier(16)) for _ in range(2)]
    for cache in caches:
        leave_on_host(cache)
        serve(cache, [*A, 0], declare=True)
        cache.sanitizer.check()


def test_a_copy_that_does_not_fit_fails_as_it_would_without(device):
    cache = sanitized(device)
    assert wait(device.load.copy(*page_copy(cache, 1, 1 << 30))).failed
    assert not cache.sanitizer.run().history.entries


def test_misuse(device):
    with pytest.raises(InvalidArgument, match="needs a layout and a device"):
        KVCache(4, PAGE_SIZE, sanitizer=Sanitizer())
    with pytest.raises(InvalidArgument, match="max_events"):
        Sanitizer(max_events=0)
    with pytest.raises(InvalidState, match="no cache yet"):
        Sanitizer().declare(0, "latent", reads=[1])
    cache = sanitized(device)
    with pytest.raises(InvalidState, match="one cache"):
        KVCache(4, PAGE_SIZE, layout=LAYOUT, device=device, sanitizer=cache.sanitizer)
    for arguments in ({"reads": [5]}, {"writes": [-1]}, {"reads": [0.5]}, {"reads": [[1], []]}, {"layer": 0}):
        with pytest.raises(InvalidArgument):
            cache.sanitizer.declare(**arguments)
    with pytest.raises(InvalidArgument):
        cache.sanitizer.declare(0, "k", reads=[1])
    inside = wait(cache.launch(0, "latent", lambda array: cache.sanitizer.declare(reads=[1])))
    assert "where it is queued" in str(inside.error)
