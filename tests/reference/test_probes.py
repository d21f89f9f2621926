"""Canaries on live workers: each path is really taken, and damage on it is seen there."""

import pytest

from kvcache import InvalidArgument, InvalidState
from kvfence.canary import PATHS, Canary, CanaryReference, diagnose
from kvfence.reference import ClusterProber, Engine, EngineProber, Model, default_canaries
from kvfence.reference.messages import Cancel, Probe
from kvfence.reference.probes import namespace_of
from tests.reference.rig import PAGE, cluster_of, prompts, run_until, settle, tiered

CANARIES = [Canary(tokens[:-8], tokens[-8:]) for tokens in prompts(4 * PAGE + 8, 2 * PAGE + 11, seed=7)]


@pytest.fixture
def cluster(tiny, draft, tmp_path):
    with cluster_of({name: tiered(tiny, tmp_path / name, draft) for name in "pd"}) as cluster:
        yield cluster


@pytest.fixture
def prober(cluster):
    return ClusterProber(cluster, "p", "d", evict=True)


@pytest.fixture
def reference(prober):
    return CanaryReference.record(prober, CANARIES)


def test_a_healthy_cluster_passes_on_every_path_while_it_serves(cluster, reference):
    requests = [cluster.submit(prompt, 100) for prompt in prompts(40, 60)]
    for pair in ("pd", "dp"):
        report = reference.check(ClusterProber(cluster, *pair, evict=True))
        assert report.passed and report.paths("passed") == list(PATHS) and not report.unchecked
    assert all(request.tokens and not request.failures for request in requests)
    for request in requests:
        cluster.cancel(request)
    settle(cluster)


@pytest.mark.parametrize("component", ["k", "draft_v"])
def test_a_page_damaged_at_rest_is_caught_and_dropped(cluster, prober, reference, component):
    cache = cluster.nodes["p"].cache
    assert reference.check(prober, ["cached"]).passed
    seq = cache.acquire([*CANARIES[0].prompt, 0], namespace_of(CANARIES[0], "cached"))
    assert seq.cached_tokens == 4 * PAGE
    cache.tensor(1, component)[seq.pages[2]] = 0
    seq.release()
    report = reference.check(prober)
    assert [(result.canary, result.path) for result in report.results if result.outcome != "passed"] == [(0, "cached")]
    assert list(diagnose(report).faults) == ["kv"]
    assert reference.check(prober).passed


def test_a_load_that_drops_a_plane_shows_on_the_reloaded_paths(cluster, prober, reference, monkeypatch):
    engine = cluster.nodes["p"].engine
    copy_each = engine.device.load.copy_each

    def skip_the_first(plans, src, dst):
        engine.cache.pool.memory.array[:] = 0  # or else a page could still hold the right bytes by chance
        return copy_each([plans[1], *plans[1:]], src, dst)

    monkeypatch.setattr(engine.device.load, "copy_each", skip_the_first)
    report = reference.check(prober, ["cold", "host", "disk"])
    assert (report.paths("passed"), report.paths("deviated")) == (["cold"], ["host", "disk"])
    assert "host, disk, while cold ones do not" in diagnose(report).faults["kv"]


def test_a_fault_in_the_other_worker_shows_only_on_the_transferred_path(cluster, reference, monkeypatch):
    engine = cluster.nodes["p"].engine
    prefill = engine.prefill

    def damage_before_sending(spans, on_layer=lambda layer: None):
        def send(layer):
            engine.cache.tensor(layer, "v")[spans[0].seq.pages[0]] *= 0.9
            on_layer(layer)

        return prefill(spans, send)

    monkeypatch.setattr(engine, "prefill", damage_before_sending)
    assert reference.check(ClusterProber(cluster, "d", "p", evict=True)).paths("deviated") == ["transferred"]


def test_a_fault_in_the_forward_pass_is_not_blamed_on_the_kv(tiny, prober, reference, monkeypatch):
    monkeypatch.setattr(tiny.module.model.layers[0].self_attn, "scaling", 0.24)
    assert list(diagnose(reference.check(prober)).faults) == ["model"]


def test_without_evicting_a_tier_is_probed_once_traffic_has_pushed_its_copy_there(tiny, tmp_path):
    with tiered(tiny, tmp_path, num_pages=32, num_host_pages=96) as engine:
        reference, gentle = CanaryReference.record(EngineProber(engine, evict=True), CANARIES[:1]), EngineProber(engine)

        def serve(num_prompts, seed):
            for prompt in prompts(*[4 * PAGE] * num_prompts, seed=seed):
                engine.generate([prompt], 1)
                engine.tier.flush()
            return prompt

        reference.check(gentle)
        users = serve(1, seed=1)
        report = reference.check(gentle)
        assert report.passed and report.unchecked == ["host", "disk"] == diagnose(report, None, 0).unchecked[:2]
        assert engine.cache.match(users).hits["device"] == 3 * PAGE
        with pytest.raises(InvalidState, match="host path was 'not taken'"):
            CanaryReference.record(gentle, CANARIES[:1])
        serve(10, seed=2)
        assert reference.check(gentle).unchecked == ["disk"]
        serve(30, seed=3)
        assert reference.check(gentle).paths("passed") == list(PATHS[:4])


def test_a_disk_that_has_lost_its_pages_is_not_taken_for_checked(cluster, prober, reference, tmp_path):
    cluster.nodes["p"].engine.evict(host=True)
    with (tmp_path / "p" / "pages").open("r+b") as pages:
        pages.write(b"\xee" * (tmp_path / "p" / "pages").stat().st_size)
    report = reference.check(prober, ["disk"])
    assert not report.passed and report.unchecked == ["disk"]


def test_probes_that_cannot_run(cluster, prober, reference):
    for pair in (("x",), ("p", "p")):
        with pytest.raises(InvalidArgument):
            ClusterProber(cluster, *pair)
    broken = CanaryReference(reference.setup, reference.tolerance, [(Canary([10**6] * PAGE, [1]), [0.0])])
    assert broken.check(prober).paths("error") == list(PATHS)
    settle(cluster)


def test_a_probe_that_was_given_up_on_holds_up_no_request(tiny):
    with cluster_of({name: Engine(tiny, num_pages=8) for name in "pd"}) as cluster:
        worker = cluster.nodes["p"]
        worker.cache.acquire([0] * 6 * PAGE)
        worker.send(Probe("probe", CANARIES[0], "cold", evict=False))
        request = cluster.submit([1], 2)
        assert cluster.status("p").num_waiting == 2
        worker.send(Cancel("probe"))
        assert cluster.status("p").num_waiting <= 1
        run_until(cluster, lambda: request.done)
        assert len(request.tokens) == 2


@pytest.mark.slow
def test_the_real_model_s_canaries_notice_one_layer_of_one_page(smol):
    with Engine(smol, num_pages=16) as engine:
        (canary, _), prober = default_canaries(smol), EngineProber(engine)
        reference = CanaryReference.record(prober, [canary], rounds=1)
        seq = engine.cache.acquire([*canary.prompt, 0], namespace_of(canary, "cached"))
        engine.cache.tensor(17, "v")[seq.pages[2]] = 0
        seq.release()
        assert reference.check(prober).paths("deviated") == ["cached"]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_worker_in_16_bits_has_a_reference_of_its_own(tiny_folder, reference, dtype):
    with Engine(Model(tiny_folder, dtype=dtype)) as engine:
        prober = EngineProber(engine)
        assert "layout" in reference.check(prober).results[0].differences
        assert CanaryReference.record(prober, CANARIES, max_tolerance=2).check(prober).passed
