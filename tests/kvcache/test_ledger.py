"""The ledger of holds, over an allocator that is not ours."""

import itertools

import numpy as np
import pytest

from kvcache import Fence, InvalidArgument, InvalidState, InvalidType, KVCache, OutOfPages, PageState, StaleHandle
from tests.kvcache.helpers import ForeignAllocator, counts, hit, prompt


@pytest.fixture
def engine():
    return ForeignAllocator(4)


def states(ledger):
    return "".join(ledger.state(page).name[0] for page in range(ledger.num_pages))


def test_pages_with_no_hold_are_free_at_once(engine):
    claim = engine.allocate(3)
    engine.ledger.release(claim[1:])
    assert states(engine.ledger) == "OFFF" and engine.free == [3, 1, 2]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("stop", [Fence.succeed, Fence.fail])
def test_a_page_is_freed_once_when_its_last_hold_ends(engine, order, stop):
    claim, ledger, fences = engine.allocate(4), engine.ledger, [Fence(), Fence(), Fence()]
    busy = {0: {0, 1}, 1: {1, 2}, 2: {2}}
    ledger.hold(claim[:2], until=fences[0])
    ledger.hold([2, 1], until=fences[1])
    ledger.release(claim[2:3], after=fences[2])
    ledger.release([0, 1, 3])
    assert states(ledger) == "DDDF"
    for n in order:
        stop(fences[n])
        ledger.poll()
        del busy[n]
        assert sorted(engine.free) == sorted({0, 1, 2, 3}.difference(*busy.values()))
        assert ledger.num_draining == 4 - len(engine.free)


def test_a_hold_that_ends_leaves_an_owned_page_owned(engine):
    done = Fence()
    engine.ledger.hold(engine.allocate(4), until=done)
    done.succeed()
    engine.ledger.poll()
    assert engine.free == [] and engine.ledger.state(0) == PageState.OWNED and engine.ledger.num_holds == 0


def test_a_hold_keeps_its_own_copy_of_the_ids(engine):
    engine.allocate(4)
    pages, done = np.array([0, 1], np.int32), Fence()
    engine.ledger.release(pages, after=done)
    pages[:] = 2, 3
    done.succeed()
    engine.ledger.poll()
    assert engine.free == [0, 1]


def test_a_stale_claim_cannot_touch_the_next_owners_pages(engine):
    ledger, old = engine.ledger, engine.allocate(4)
    ledger.release(old[:2])
    new = engine.allocate(2)
    assert new.pages.tolist() == [0, 1]
    for stale in (old, old[:1]):
        with pytest.raises(StaleHandle):
            ledger.release(stale)
        with pytest.raises(StaleHandle):
            ledger.hold(stale, until=Fence())
    ledger.release(old[2:])
    ledger.release(new)
    assert engine.free == [2, 3, 0, 1]


MISUSE = {
    "claim an owned page": (InvalidState, lambda ledger: ledger.claim([3, 0])),
    "claim a draining page": (InvalidState, lambda ledger: ledger.claim([3, 2])),
    "release a draining page": (StaleHandle, lambda ledger: ledger.release([0, 2])),
    "release a free page": (StaleHandle, lambda ledger: ledger.release([0, 3], after=Fence())),
    "hold a draining page": (StaleHandle, lambda ledger: ledger.hold([0, 2], until=Fence())),
    "hold a free page": (StaleHandle, lambda ledger: ledger.hold([0, 3], until=Fence())),
    "hold for ever": (InvalidArgument, lambda ledger: ledger.hold([0], until=None)),
    "listed twice": (InvalidArgument, lambda ledger: ledger.release([0, 1, 0])),
    "negative": (InvalidArgument, lambda ledger: ledger.claim([-1])),
    "past the end": (InvalidArgument, lambda ledger: ledger.release([0, 4])),
    "wraps in 32 bits": (InvalidArgument, lambda ledger: ledger.release([1 << 32])),
    "floats": (InvalidType, lambda ledger: ledger.release([0.0])),
    "not a fence": (InvalidType, lambda ledger: ledger.release([0], after=1.5)),
}


@pytest.mark.parametrize(("error", "misuse"), MISUSE.values(), ids=MISUSE)
def test_misuse_changes_nothing(engine, error, misuse):
    claim = engine.allocate(3)
    engine.ledger.release(claim[2:], after=Fence())
    with pytest.raises(error):
        misuse(engine.ledger)
    assert states(engine.ledger) == "OODF"
    engine.ledger.release(claim[:2])
    assert engine.free == [3, 0, 1]


@pytest.mark.parametrize("count", [32, 33, 500])
def test_few_pages_and_many_are_checked_and_held_alike(count):
    engine, done = ForeignAllocator(count + 1), Fence()
    ledger, pages = engine.ledger, engine.allocate(count).pages.tolist()
    for error, last in ((StaleHandle, count), (InvalidArgument, 0), (InvalidArgument, -1), (InvalidArgument, 1 << 32)):
        with pytest.raises(error):
            ledger.release([*pages[:-1], last], after=done)
    with pytest.raises(InvalidState):
        ledger.claim([count, *pages[1:]])
    assert states(ledger) == "O" * count + "F" and ledger.num_holds == 0
    ledger.release(pages, after=done)
    assert states(ledger) == "D" * count + "F" and engine.free == [count]
    done.succeed()
    ledger.poll()
    assert engine.free == [count, *pages] and ledger.num_holds == 0


@pytest.mark.parametrize("count", [32, 33])
@pytest.mark.parametrize(
    "form", [np.asarray, lambda ids: ids.astype(np.int32).repeat(2)[::2]], ids=["int64", "strided"]
)
def test_unchecked_ids_are_read_by_value(count, form):
    ledger, ids = ForeignAllocator(count + 1).ledger, np.arange(1, count + 1)
    ledger.own(form(ids))
    assert states(ledger) == "F" + "O" * count
    ledger.release(ledger.claim([0]), after=Fence())
    ledger.disown(form(ids))
    assert states(ledger) == "D" + "F" * count


def test_a_hold_on_a_caches_page_outlasts_its_eviction():
    cache, sent = KVCache(3, 4), Fence()
    seq = cache.acquire(prompt(0, 12))
    tail = seq.pages[2]
    seq.commit()
    cache.ledger.hold([tail], until=sent)
    seq.release()
    with pytest.raises(OutOfPages):
        cache.acquire(prompt(100, 12))
    assert hit(cache, prompt(0, 12)) == 12
    assert tail not in cache.acquire(prompt(100, 8)).pages and counts(cache) == (0, 0, 2, 1)
    sent.fail()
    assert cache.acquire([1]).pages.tolist() == [tail]
