import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from hicache import DiskTier, HostTier
from kvcache import Fence, HostDevice, KVCache, Layout, Unavailable
from kvfence import DecodeWorker, Metrics

TOKENS = range(770_000, 770_009)


def test_the_oldest_draining_page_s_age_is_exported():
    now, registry = [0.0], CollectorRegistry()
    cache, released, held = KVCache(8, 4, clock=lambda: now[0]), Fence(), Fence()
    metrics = Metrics(cache, registry)
    first, second = cache.acquire([1]), cache.acquire(TOKENS)
    cache.ledger.hold(second.pages, until=held)
    second.release()
    now[0] = 3
    first.release(after=released)
    now[0] = 10
    assert registry.get_sample_value("kvfence_pages", {"tier": "device", "state": "free"}) == 8  # not yet updated
    for draining, age, fence in ((4, 10, held), (1, 7, released), (0, 0, Fence())):
        metrics.update()
        assert registry.get_sample_value("kvfence_pages", {"tier": "device", "state": "draining"}) == draining
        assert registry.get_sample_value("kvfence_oldest_draining_seconds", {"tier": "device"}) == age
        fence.succeed()


def test_a_real_disk_serves_a_restarted_cache_and_is_counted(tmp_path):
    for run in range(2):
        with HostDevice() as device, HostTier(8, below=[DiskTier(tmp_path / "kv", 1 << 20)]) as tier:
            cache = KVCache(4, 4, layout=Layout.mla(1, 1, "fp32"), device=device, tier=tier, model="m")
            fetching = cache.prefetch(TOKENS, "secret-tenant", timeout_s=60)
            tier.flush()
            assert fetching.done
            seq = cache.acquire(TOKENS, "secret-tenant")
            kv = cache.array(0, "latent").ravel()
            kv[seq.slots(seq.cached_tokens, 9)] = TOKENS[seq.cached_tokens :]
            assert seq.cached_tokens == 8 * run and kv[seq.slots(0, 9)].tolist() == list(TOKENS)
            seq.commit()
            seq.release()
            with DecodeWorker(cache) as worker:
                Metrics(worker, registry := CollectorRegistry())
    assert registry.get_sample_value("kvfence_hit_tokens_total", {"tier": "disk"}) == 8
    assert registry.get_sample_value("kvfence_read_bytes_total", {"tier": "disk"}) == 32
    assert registry.get_sample_value("kvfence_missed_tokens_total", {"tier": "device", "reason": "absent"}) == 9
    assert registry.get_sample_value("kvfence_transfers_total", {"outcome": "completed"}) == 0
    assert b"secret" not in generate_latest(registry)


def test_without_prometheus_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(Unavailable, match=r"\[metrics\]"):
        Metrics(KVCache(4, 4))
