"""The sanitizer on real links: between workers in this process, and through the testbed on real processes."""

import gc
import json
from contextlib import ExitStack
from unittest import mock

import pytest

from kvcache.fence import stopped_fence
from stress.api.mutant import FENCED
from stress.cluster import Cluster
from stress.cuda import CudaBackend
from stress.report import write_html
from stress.scenarios import variant
from stress.scenarios.pd_abort import DEAD, FREE_ON_ABORT, STALLED, pd_abort
from stress.setting import Setting
from stress.traces import read_trace
from tests.gpu.fake_cuda import FakeCuda, device_in_child
from tests.kvcache.helpers import gated
from tests.stress.sanitized import A, B, Pair, compute, kinds
from transport.delivery import Delivery
from transport.machines import Receiving
from transport.offer import Offer

HERE = "sanitized.py:"
LINKS = ["shm", "tcp"]


def granted(pair, name="A"):
    """A request whose grant has gone out, to a prefill worker that is not polled again unless the test says so."""
    request = pair.receive(name, B)
    pair.until(lambda: request.transfer.receipts)
    return request


def freed(pair):
    return pair.decode.cache.stats().free == 4


@pytest.mark.parametrize("link", [*LINKS, pytest.param("rdma", marks=pytest.mark.rdma)])
@pytest.mark.parametrize("mutant", ["free-on-abort", "free-on-timer", "fenced"])
def test_pages_freed_without_proof_are_found_though_no_byte_is_late(link, mutant):
    with variant(mutant), Pair(link) as pair:
        granted(pair).abort()
        can_end_alone = mutant != "fenced" or link != "shm"  # a revocation is proof, and on shm only the peer has any
        pair.until(lambda: freed(pair), [pair.decode] if can_end_alone else None)
        assert pair.transfer("B", A).ready
        findings = pair.decode.cache.sanitizer.findings
        pair.prefill.cache.sanitizer.check()
    assert [found.kind for found in findings] == ([] if mutant == "fenced" else ["late-write"])
    for found in findings:
        assert (found.first.actor, found.first.request, found.second.request) == (f"a peer's {link} link", "A", "B")
        assert HERE in found.first.source and HERE in found.second.source
        assert "must stop before decode frees page" in found.missing


@pytest.mark.parametrize("link", LINKS)
def test_an_acknowledgement_that_nobody_acts_on_is_no_proof(link, tmp_path):
    with variant("free-on-abort"), Pair(link) as pair:
        sanitizer = pair.decode.cache.sanitizer
        granted(pair).abort()
        pair.until(lambda: any(entry.text.startswith("Drained") for entry in sanitizer.run().history.entries))
        pair.decode.cache.acquire(A)
        assert kinds(pair.decode.cache) == ["late-write"]
    write_html(page := tmp_path / "race.html", sanitizer.run(), "Freed on abort", [])
    assert "must stop before decode frees page" in page.read_text()


def test_closing_a_window_is_no_proof_without_the_sender_s_word():
    with Pair("shm") as pair:
        (request := granted(pair)).abort()
        request.transfer.receipts[0].stop()
        pair.until(lambda: freed(pair), [pair.decode])
        pair.decode.cache.acquire(A)
        assert kinds(pair.decode.cache) == ["late-write"]


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_transfers_and_aborts_raise_no_alarm(link, num_ranks):
    with Pair(link, num_ranks, checksum=True) as pair:
        for n in range(3):
            seq = pair.transfer("r", [n, *A]).seq
            compute(pair.decode.cache, seq, declare=True)
            seq.release()
            pair.until(lambda: not any(worker.cache.stats().draining for worker in (*pair.ranks, pair.decode)))
            granted(pair, "r").abort()
            pair.until(lambda: freed(pair))
        pair.check()


def test_nothing_is_kept_of_transfers_that_have_ended():
    def num_objects_after(num_transfers):
        for n in range(num_transfers):
            pair.transfer("r", [num_transfers, n, *A]).seq.release()
        gc.collect()
        return sum(str(type(item).__module__).startswith("stress.sanitizer") for item in gc.get_objects())

    with Pair("shm") as pair:
        early = num_objects_after(2)
        assert num_objects_after(20) < early + 20


@pytest.mark.parametrize("mutated", [False, True])
def test_one_rank_s_proof_does_not_stand_for_another_s(mutated):
    with Pair("shm", num_ranks=2, checksum=True) as pair:
        request = granted(pair)
        pair.send("A", B, rank=0)
        pair.until(lambda: len(request.transfer.receipts) == 1)
        assert request.transfer.receipts[0].state is Receiving.GRANTED
        request.abort()
        if mutated:
            request.transfer.on_receipt_stopped(request.transfer.receipts[0])
        pair.until(lambda: freed(pair), [pair.decode] if mutated else None)
        pair.decode.cache.acquire(A)
        assert kinds(pair.decode.cache) == ["late-write"] * mutated
        pair.decode.endpoint.peers.clear()  # the mutated receipt could not be stopped again


@pytest.mark.parametrize("link", LINKS)
def test_a_sender_that_says_done_too_early_is_found_at_the_sender(link, tmp_path):
    post = Delivery._post
    done_on_post = mock.patch.object(Delivery, "_post", lambda d, start: post(d, lambda: start() and stopped_fence()))
    with done_on_post, Pair(link) as pair:
        granted(pair)
        job = pair.send("A", B)
        pair.until(lambda: job.fence.stopped)
        (found,) = pair.prefill.cache.sanitizer.findings
        assert (found.kind, found.first.request, found.second.verb) == ("late-write", "A", "sent Done 0")
        pair.prefill.cache.acquire(A)
        assert kinds(pair.prefill.cache)[1:] == ["source-reused"]
    write_html(page := tmp_path / "race.html", pair.prefill.cache.sanitizer.run(), "Done on post", [])
    assert "sent Done 0" in page.read_text()


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("posted_by_a_poll", [False, True])
def test_a_source_that_is_reused_during_its_send_is_found_however_small_the_write(link, posted_by_a_poll):
    with Pair(link) as pair:
        cache, sessions = pair.prefill.cache, pair.prefill.endpoint._sessions
        granted(pair)
        if not posted_by_a_poll:
            pair.until(lambda: any(session.num_open for session in sessions.values()))
        with mock.patch.object(cache.ledger, "hold") as skipped:
            job = pair.prefill.begin("A", B)
            job.finish()
        pair.until(lambda: job._offer.deliveries, [pair.prefill])
        cache.acquire(A)
        assert skipped.called and kinds(cache) == ["source-reused"]


def test_a_write_that_no_poll_has_seen_stops_when_its_worker_is_closed():
    with Pair("shm") as pair:
        granted(pair)
        job = pair.prefill.begin("A", B)
        job.finish()
        pair.until(lambda: job._offer.deliveries, [pair.prefill])
        assert job.fence.pending
        pair.prefill.close()
        assert job.fence.stopped


@pytest.mark.parametrize("declared", [False, True])
def test_a_send_that_does_not_wait_for_compute_needs_a_declaration(declared):
    add = Offer._add
    unordered = mock.patch.object(Offer, "_add", lambda o, pages, planes, _, *rest: add(o, pages, planes, None, *rest))
    with unordered, Pair("shm") as pair, gated(pair.prefill.cache.pool.device.compute):
        request = granted(pair)
        pair.send("A", B, declare=declared)
        pair.until(lambda: request.ready)
        assert kinds(pair.prefill.cache) == ["read-before-ready"] * declared


@pytest.mark.parametrize("link", LINKS)
def test_repro_reports_races_on_real_processes_even_where_the_bytes_are_right(kvfence, link):
    report = kvfence("repro", "--backend", "host", "--link", link, "--sanitize", "--runs", 1, "--json")
    variants = [variant for scenario in report["scenarios"] for variant in scenario["variants"]]
    assert report["order_checked"] is True
    racy = {variant["name"] for variant in variants if variant["races"]}
    assert racy == {"free-on-abort", "free-on-timer", "no-indexer-wait", "no-layer-wait"}
    (lucky,) = (case for v in variants for case in v["cases"] if (v["name"], case["name"]) == ("free-on-abort", DEAD))
    assert (lucky["corrupt"], lucky["races"]) == (0, 1)


@pytest.mark.parametrize("kind", ["fake-cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_late_write_over_cuda_ipc(kind):
    with ExitStack() as stack:
        if kind == "fake-cuda":
            stack.enter_context(FakeCuda().installed())
            stack.enter_context(mock.patch.object(CudaBackend, "make_device", staticmethod(device_in_child)))
        setting = Setting("cuda", "cuda-ipc", sanitize=True)
        mutated, real = (setting.run(pd_abort, mutant, STALLED, seed=0) for mutant in (FREE_ON_ABORT, FENCED))
    assert mutated.races == 1 and real.clean


@pytest.fixture
def trace(tmp_path):
    """Short prompts in more families than a device pool holds."""
    lines = [
        {"timestamp": n, "input_length": 600, "output_length": 5, "hash_ids": [1 + n * 7 % 24, 100 + n]}
        for n in range(150)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("link", LINKS)
def test_the_real_code_raises_no_alarm_under_every_fault(link, trace):
    """These are all the faults that real processes have, at rates that fit a short run."""
    rates = dict.fromkeys(["lost-message", "repeated-message", "cancel", "short-timeout"], 0.08)
    rates |= {"disk-read-error": 0.5, "disk-write-error": 0.2, "crash": 0.04, "stall": 0.02, "stall-before-write": 0.01}
    unfired = set(rates)
    for seed in range(6):
        with Setting("host", link, sanitize=True).open("fenced", seed, rates) as backend:
            result = Cluster(backend, read_trace(trace), {"host", "disk"}).run()
        assert result.found.clean and result.completed, result.found.story
        if not (unfired := unfired - result.faults.keys()):
            return
    pytest.fail(f"never fired: {unfired}")


def test_stress_counts_the_races_of_its_children(kvfence, trace):
    arguments = ("--backend", "host", "--sanitize", "--tiers", "host,disk", "--mutant", "no-indexer-wait")
    report = kvfence("stress", *arguments, "--trace", trace, "--json", status=1)
    assert report["order_checked"] is True and report["races"] > 0


def test_the_simulator_needs_no_sanitizer(kvfence):
    assert "always checks order" in kvfence("repro", "--sanitize", status=2).stderr
