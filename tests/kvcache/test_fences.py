"""What `after=` accepts, and when a cache notices that it has stopped."""

import contextlib
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hicache import HostTier
from kvcache import Fence, HostDevice, InvalidState, KVCache, Layout, OperationFailed, OutOfPages, all_of
from kvcache.fence import as_fence
from kvcache.watcher import MAX_CALLBACKS_PER_NOTICE, MAX_FRUITLESS_QUERIES_PER_NOTICE
from tests.kvcache.helpers import FakeEvent, counts, hit, prompt, wait

TOKENS = prompt(0, 8)


def committed(after):
    """A cache of two pages, both being written until `after`, and that sequence's fence."""
    cache = KVCache(2, 4)
    seq = cache.acquire(TOKENS)
    seq.commit(after=after)
    fence = seq.fence()
    seq.release()
    return cache, fence


def state(fence):
    return fence.pending, fence.stopped, fence.succeeded, fence.failed


def test_a_fence_stops_once():
    good, bad = Fence(), Fence()
    assert state(good) == (True, False, False, False) and not good.wait(0)
    good.succeed()
    bad.fail("torn")
    for again in (good.succeed, good.fail, bad.succeed, bad.fail):
        with pytest.raises(InvalidState):
            again()
    assert state(good) == (False, True, True, False) and good.error is None
    assert state(bad) == (False, True, False, True) and isinstance(bad.error, OperationFailed)


def test_a_list_has_stopped_only_when_every_member_has():
    fence, future, event = Fence(), Future(), FakeEvent()
    cache, outcome = committed([fence, [future, None], (event,)])
    fence.fail(error := OSError())
    future.set_result(None)
    assert outcome.pending and counts(cache) == (0, 0, 0, 2)
    event.succeed()
    assert outcome.error is error and counts(cache) == (2, 0, 0, 0)


@pytest.mark.parametrize("kind", [Fence, FakeEvent])
@pytest.mark.parametrize("later_commit", [False, True])
def test_one_operation_for_a_commit_and_the_release_keeps_every_page(kind, later_commit):
    cache, done, later = KVCache(3, 4), kind(), Fence()
    seq, done_fence = cache.acquire(prompt(0, 12)), as_fence(done)
    seq.commit(4, after=done_fence)
    if later_commit:
        seq.commit(8, after=later)
    seq.release(after=done_fence)
    assert counts(cache) == (0, 0, 0, 3)
    done.succeed()
    assert counts(cache) == ((1, 0, 0, 2) if later_commit else (2, 1, 0, 0))
    later.succeed()
    assert counts(cache) == ((1, 2, 0, 0) if later_commit else (2, 1, 0, 0))


def test_a_tier_that_raises_at_the_commit_does_not_keep_the_release_from_ending():
    with HostDevice() as device, mock.patch.object(HostTier, "store", side_effect=MemoryError):
        cache, done = KVCache(4, 4, layout=Layout.mha(1, 1, 4, "fp16"), device=device, tier=HostTier(8)), Fence()
        seq = cache.acquire(prompt(0, 9))
        seq.commit(after=done)
        seq.release(after=done)
        done.succeed()
        with pytest.raises(MemoryError):
            cache.poll()
        assert counts(cache) == (2, 2, 0, 0)


def test_a_wait_returns_only_once_the_cache_can_notice_the_fence():
    cache, done, waking, go = KVCache(1, 4), Fence(), threading.Event(), threading.Event()
    cache.acquire([0]).release(after=done)
    cache.ledger.watcher.wake_with(lambda: (waking.set(), go.wait(60)))  # holds the resolver in its callback
    with ThreadPoolExecutor(2) as threads:
        threads.submit(done.succeed)
        assert waking.wait(60) and done.stopped
        waited = threads.submit(lambda: (done.wait(), go.is_set()))
        with contextlib.suppress(TimeoutError):
            waited.result(0.05)  # room for a wait that would return too soon
        go.set()
    assert waited.result() == (True, True) and counts(cache) == (1, 0, 0, 0)


def test_an_empty_list_stands_for_no_work():
    cache, fence = committed([])
    assert fence.succeeded and hit(cache, TOKENS) == 8


def test_a_derived_fence_cannot_be_resolved_by_hand():
    both = all_of([Fence(), Fence()])
    with pytest.raises(InvalidState):
        both.succeed()
    assert both.pending


@pytest.mark.parametrize(
    ("stop", "error"),
    [
        (lambda future: future.set_result(False), type(None)),
        (lambda future: future.set_exception(OSError()), OSError),
        (Future.cancel, CancelledError),
    ],
    ids=["result", "exception", "cancelled"],
)
@pytest.mark.parametrize("early", [False, True])
def test_future(stop, error, early):
    future = Future()
    if early:
        stop(future)
    cache, fence = committed(future)
    if not early:
        assert hit(cache, TOKENS) == 0 and counts(cache) == (0, 0, 0, 2)
        stop(future)
    assert type(fence.error) is error
    assert counts(cache) == ((0, 2, 0, 0) if fence.succeeded else (2, 0, 0, 0))


def test_a_running_future_stays_pending_when_asked_to_cancel():
    future = Future()
    future.set_running_or_notify_cancel()
    cache, fence = committed(future)
    assert not future.cancel() and fence.pending and counts(cache) == (0, 0, 0, 2)


def test_an_event_whose_query_raises_is_pending():
    event = FakeEvent()
    event.done, event.error = True, RuntimeError("device lost")
    cache, fence = committed(event)
    with pytest.raises(OutOfPages):
        cache.acquire([9])
    assert event.num_queries and fence.pending and hit(cache, TOKENS) == 0
    event.error = None
    assert hit(cache, TOKENS) == 8


def test_an_error_that_is_falsy_still_fails_later_commits():
    class Errors(Exception):
        def __len__(self):
            return len(self.args)

    cache, first = KVCache(2, 4), Fence()
    seq = cache.acquire(TOKENS)
    seq.commit(4, after=first)
    seq.commit(8)
    first.fail(Errors())
    assert hit(cache, TOKENS) == 0 and seq.fence().failed


def test_a_fence_that_stops_changes_nothing_until_the_owner_calls():
    cache, done = KVCache(2, 4), Fence()
    seq = cache.acquire(TOKENS)
    page = seq.pages[0]
    cache.ledger.hold(seq.pages, until=done)
    seq.release()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(done.succeed).result()
    assert cache.ledger.state(page).name == "DRAINING"
    assert counts(cache) == (2, 0, 0, 0)


def test_fences_resolved_by_other_threads_are_all_noticed():
    cache, fences = KVCache(3000, 1), []
    with ThreadPoolExecutor(4) as pool:
        for token in range(1000):
            fences.append(fence := Fence())
            seq = cache.acquire([token, 0, 0])
            seq.commit(2, after=pool.submit(fence.succeed if token % 2 else fence.fail))
            seq.commit(3, after=fence)
            seq.release(after=[fence, pool.submit(int)])
    cache.poll()
    assert counts(cache) == (500, 2500, 0, 0)


def test_wait_follows_every_kind_of_member():
    fence, event = Fence(), FakeEvent()
    _, outcome = committed([fence, event])
    assert not outcome.wait(0.001)
    thread = threading.Thread(target=lambda: (fence.succeed(), event.succeed()))
    thread.start()
    assert wait(outcome).succeeded
    thread.join()


def draining(kind, num_pages):
    cache, fences = KVCache(num_pages, 1), [kind() for _ in range(num_pages)]
    for fence in fences:
        cache.acquire([0]).release(after=fence)
    return cache, fences


@pytest.mark.parametrize("kind", [Fence, FakeEvent])
def test_a_call_notices_a_bounded_number_but_all_before_it_refuses(kind):
    cache, fences = draining(kind, 1000)
    for fence in fences:
        fence.succeed()
    assert 0 < cache.stats().free <= MAX_CALLBACKS_PER_NOTICE
    seq = cache.acquire(prompt(0, 500))
    assert counts(cache) == (500, 0, 500, 0) and len(seq.pages) == 500


def test_growing_notices_every_fence_before_it_refuses():
    cache, fences = draining(Fence, 1000)
    for fence in fences:
        fence.succeed()
    assert len(cache.reserve([cache.acquire([0])], [1000])) == 999


def test_pending_events_cost_a_bounded_number_of_queries_and_starve_none():
    cache, events = draining(FakeEvent, 200)
    before = sum(event.num_queries for event in events)
    cache.match([0])
    assert sum(event.num_queries for event in events) - before <= MAX_FRUITLESS_QUERIES_PER_NOTICE
    events[100].succeed()
    assert max(cache.stats().free for _ in events) == 1


def test_auto_poll_cannot_be_switched_later():
    with pytest.raises(AttributeError):
        KVCache(2, 4).auto_poll = False


def test_without_auto_poll_only_poll_notices():
    cache, done = KVCache(2, 4, auto_poll=False), Fence()
    done.succeed()
    seq = cache.acquire(TOKENS)
    seq.commit(after=done)
    seq.release()
    with pytest.raises(OutOfPages):
        cache.acquire([9])
    assert hit(cache, TOKENS) == 0 and counts(cache) == (0, 0, 0, 2)
    cache.poll()
    assert hit(cache, TOKENS) == 8


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.permutations(range(12)), st.lists(st.sampled_from([Fence, FakeEvent]), min_size=12, max_size=12))
def test_ranks_that_poll_together_agree_whatever_order_their_fences_stop_in(order, kinds):
    def run(order, kinds):
        cache, fences = KVCache(16, 2, auto_poll=False), [kind() for kind in kinds]
        for n in range(4):
            seq = cache.acquire([0, 0, n % 2, 0, n, 0, 0])
            seq.commit(4, after=fences[3 * n])
            seq.commit(after=fences[3 * n + 1])
            seq.release(after=[fences[3 * n + 2], fences[0]])
        for n in order:
            fences[n].succeed()
            cache.stats()
        cache.poll()
        return counts(cache), cache.acquire(prompt(5, 32)).pages.tolist()

    assert run(order, kinds) == run(range(12), [Fence] * 12)
