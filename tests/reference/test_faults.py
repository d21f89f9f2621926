"""Three faults that look like a worse model, each injected end to end, and a healthy system that raises nothing."""

import pytest
import torch

from kvfence.canary import PATHS, Canary, CanaryReference, diagnose
from kvfence.monitors import Monitors, Thresholds
from kvfence.reference import DEFAULT_MODEL, ClusterProber, Engine
from kvfence.router import NoWorker, Router
from kvfence.sampler import audit_sampler
from stress.demo import plain_tokens
from stress.demo.stories import story
from tests.reference.rig import PAGE, VOCAB, cached_anywhere, cluster_of, prompts, run_until, settle, tiered

SHORT, LONG = 128, 2048
CANARIES = [Canary(tokens[:-8], tokens[-8:]) for tokens in prompts(2 * PAGE + 8, seed=7)]
LIMITS = {"p-short": SHORT, "d-short": SHORT, "p-long": LONG, "d-long": LONG}


def exact_filter(logits, top_k, top_p):
    ranked, order = logits.float().sort(descending=True)
    if top_k is not None:
        ranked[:, top_k:] = -torch.inf
    if top_p is not None:
        probabilities = ranked.softmax(-1)
        ranked[probabilities.cumsum(-1) - probabilities >= top_p] = -torch.inf
    return ranked.scatter(1, order, ranked)


def approximate_filter(logits, top_k, top_p):
    """In batches of 4 to 16, it compares fp32 logits with their bf16 maximum, and loses it if it was rounded down."""
    if 4 <= len(logits) <= 16:
        logits = logits.masked_fill(logits > logits.bfloat16().max(-1, keepdim=True).values, -torch.inf)
    return exact_filter(logits, top_k, top_p)


def audit(fn):
    return audit_sampler(fn, vocab_size=VOCAB, batch_sizes=(1, 2, 8, 32))


def pools(tiny, limits=LIMITS, **options):
    return cluster_of({name: Engine(tiny, context_limit=limit) for name, limit in limits.items()}, **options)


def test_a_router_whose_affinity_leads_into_the_long_pool_is_caught(tiny, tiny_folder, monkeypatch):
    (prompt,) = prompts(40)
    with pools(tiny) as cluster:
        router, choose = cluster.router, cluster.router._choose
        prober = ClusterProber(cluster, "d-short", "p-short")
        reference = CanaryReference.record(prober, CANARIES)
        (long,) = cluster.generate([prompt + [1] * SHORT], 4)
        (short,) = cluster.generate([prompt], 12)
        assert [request.placements[0].workers for request in (long, short)] == [(*LIMITS,)[2:], (*LIMITS,)[:2]]
        assert diagnose(reference.check(prober), audit(exact_filter), router.stats().misrouted).healthy

        def sticky(role, pool, home, failed, shunned):
            stuck = long.placements[0].workers[role == "decode"]
            return choose(role, pool, home, failed, shunned) if stuck in failed else stuck

        monkeypatch.setattr(router, "_choose", sticky)
        for _ in range(3):
            (request,) = cluster.generate([prompt], 12)
            assert f"set up for a context of {LONG} tokens, not {SHORT}" in request.failures[0]
            assert request.placements[-1].workers == ("p-short", "d-short")
            assert [request.tokens] == plain_tokens(tiny_folder, [prompt], 12)
        assert cluster.status("d-long").transfers_completed == 1
        diagnosis = diagnose(reference.check(prober), audit(exact_filter), router.stats().misrouted)
        assert list(diagnosis.faults) == ["routing"]


def test_a_long_context_worker_listed_in_the_short_pool_serves_none_of_it(tiny):
    router = Router([SHORT, LONG])
    for name in ("d-long", "d-short", "p-short"):
        router.add(name, "prefill" if name[0] == "p" else "decode", SHORT)
    with pools(tiny, router=router) as cluster:
        reference = CanaryReference.record(ClusterProber(cluster, "d-short"), CANARIES)
        diagnosis = diagnose(reference.check(ClusterProber(cluster, "d-long")))
        assert list(diagnosis.faults) == ["routing"] and "context_limit" in diagnosis.faults["routing"]
        requests = [cluster.generate([prompt], 4)[0] for prompt in prompts(40) * 2 + prompts(40, 40, seed=1)]
        assert [[p.decode for p in r.placements] for r in requests] == [["d-long", "d-short"]] + [["d-short"]] * 3
        assert router.stats().misrouted == 1 and cluster.status("d-long").transfers_completed == 0
        settle(cluster)


def test_an_approximate_top_k_is_caught_by_the_audit_and_not_blamed_on_the_kv(tiny, tiny_folder):
    batch = prompts(*[20] * 8)
    expected = plain_tokens(tiny_folder, batch, 12)
    for fn, faults in ((exact_filter, []), (approximate_filter, ["sampler"])):
        engines = {name: Engine(tiny, sampler=lambda logits, fn=fn: fn(logits, 40, None).argmax(-1)) for name in "pd"}
        with cluster_of(engines) as cluster:
            reference = CanaryReference.record(prober := ClusterProber(cluster, "d", "p"), CANARIES)
            assert cluster.generate(batch[:1], 12)[0].tokens == expected[0]
            assert ([request.tokens for request in cluster.generate(batch, 12)] != expected) == bool(faults)
            report = audit(fn)
            assert list(diagnose(reference.check(prober), report, cluster.router.stats().misrouted).faults) == faults
    assert {failure.batch_size for failure in report.failures} == {8}
    assert any("dropped the likeliest token" in failure.faults for failure in report.failures)


def straying(stray, after):
    """A sampler that, after some steps, puts the tokens of `stray` on top."""
    script = iter([None] * after + stray)

    def sample(logits):
        if (token := next(script, None)) is not None:
            logits = logits.index_fill(1, torch.tensor(token), 1e4)
        return logits.argmax(-1)

    return sample


@pytest.fixture(scope="module")
def answer(smol):
    prompt = smol.chat(story(0)[0])
    return prompt, plain_tokens(DEFAULT_MODEL, [prompt], 12)[0]


@pytest.mark.parametrize("stray", [" สวัสดี", pytest.param("中", marks=pytest.mark.slow)], ids=["Thai", "Chinese"])
def test_stray_characters_stop_the_request_and_it_is_retried_elsewhere(smol, answer, tmp_path, stray):
    prompt, expected = answer
    engines = {
        name: tiered(smol, tmp_path / name, num_pages=16, num_host_pages=32) for name in ("p1", "p2", "d1", "d2")
    }
    engines["d1"].sampler = straying(smol.tokenizer.encode(stray), after=3)
    with cluster_of(engines, monitors=Monitors(smol.tokenizer)) as cluster:
        request = cluster.submit(prompt, 12)
        run_until(cluster, lambda: request.tokens)
        assert cached_anywhere(engines["p1"], prompt) and cached_anywhere(engines["d1"], prompt)
        run_until(cluster, lambda: request.done)
        assert [alarm.monitor for alarm in request.failures] == ["script"]
        assert [placement.workers for placement in request.placements] == [("p1", "d1"), ("p2", "d2")]
        assert request.tokens == expected
        settle(cluster)
        assert [name for name, engine in engines.items() if cached_anywhere(engine, prompt)] == ["p2", "d2"]
        (again,) = cluster.generate([prompt], 2)
        assert [placement.workers for placement in again.placements] == [("p2", "d2")]
    assert all(str(tokens)[1:-1] not in repr(request) for tokens in (prompt[-8:-5], expected[:3]))


@pytest.fixture
def poisoned(tiny, tiny_folder, tmp_path):
    """A prompt whose cached pages are damaged on the only prefill worker, with its right answer.

    The vocabulary makes a Thai letter of every token that the healthy answer and its prompt do not have.
    """
    prompt = prompts(10)[0] * 4
    (expected,) = plain_tokens(tiny_folder, [prompt], 20)
    monitors = Monitors([b"a " if token in expected + prompt else "ก".encode() for token in range(VOCAB)])
    engines = {name: tiered(tiny, tmp_path / name) for name in ("p", "d1", "d2")}
    (planted,) = engines["p"].start([prompt], 1)
    engines["p"].cache.tensor(0, "v")[planted.seq.pages[:2].tolist()] = 5
    engines["p"].release(planted)
    with cluster_of(engines, monitors=monitors) as cluster:
        yield cluster, prompt, expected


def test_a_retry_on_the_only_prefill_worker_does_not_reuse_its_damaged_pages(poisoned):
    cluster, prompt, expected = poisoned
    (request,) = cluster.generate([prompt], 20)
    assert [placement.workers for placement in request.placements] == [("p", "d1"), ("p", "d2")]
    assert request.tokens == expected


def test_damaged_kv_on_its_way_to_another_request_is_not_cached_again(poisoned, monkeypatch):
    """The follower's prefill has read the damaged pages, and its decode worker has room only after the alarm."""
    cluster, prompt, expected = poisoned
    decode, request = cluster.nodes["d1"], cluster.submit(prompt, 20)
    admit = decode._admit
    monkeypatch.setattr(
        decode, "_admit", lambda submit: (request.failures or not decode.cache.stats().held) and admit(submit)
    )
    follower = cluster.submit(prompt, 20)
    run_until(cluster, lambda: request.done and follower.done)
    assert [placement.workers for placement in follower.placements] == [("p", "d1")]
    assert request.tokens == follower.tokens == expected


def test_retries_are_bounded_and_no_tripped_output_is_returned(tiny):
    monitors = Monitors([b"a ", *["ก".encode()] * (VOCAB - 1)])
    with cluster_of({f"{role}{n}": Engine(tiny) for role in "pd" for n in range(4)}, monitors=monitors) as cluster:
        (request,) = cluster.generate([[0] * 40], 20)
        assert isinstance(request.error, NoWorker) and len(request.failures) == 3 and request.tokens == []
        settle(cluster)
        assert sum(cluster.status(name).pages.cached for name in cluster.nodes) == 0


def test_the_healthy_real_model_raises_nothing(smol, tmp_path):
    texts = [story(1)[0], "Translate into Chinese: good morning.", "Write a Python function that adds two numbers."]
    engines = {name: tiered(smol, tmp_path / name, num_pages=32, num_host_pages=64) for name in "pd"}
    with cluster_of(engines, monitors=Monitors(smol.tokenizer)) as cluster:
        tokens = smol.chat(texts[0])
        prober = ClusterProber(cluster, "d", "p", evict=True)
        reference = CanaryReference.record(prober, [Canary(tokens[:32], tokens[32:36])], rounds=1)
        requests = cluster.generate(map(smol.chat, texts), 16)
        assert all(request.tokens and not request.failures for request in requests)
        report = reference.check(prober)
        diagnosis = diagnose(report, audit(exact_filter), cluster.router.stats().misrouted)
        assert diagnosis.healthy and not diagnosis.unchecked and report.paths("passed") == list(PATHS)


def test_the_monitors_see_each_step_s_drafts(tiny, draft):
    monitors = Monitors(acceptance=Thresholds(1, max_accept_rate=0.96, after_tokens=24))
    for drafter, alarms in ((draft, []), (tiny, ["high_acceptance"])):
        with cluster_of({name: Engine(tiny, drafter) for name in "pd"}, monitors=monitors) as cluster:
            (request,) = cluster.generate(prompts(40), 40)
            assert [alarm.monitor for alarm in request.failures] == alarms
