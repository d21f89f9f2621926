"""The disk tier's bound, order of eviction, and concurrency."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from hicache.disk import DiskTier
from hicache.disk.table import RECORD
from kvcache import InvalidArgument, InvalidState
from tests.hicache.stores import OWNER, User, chain, disk_tier, key, make_pool

A, B, C = (chain(label, 4) for label in "abc")


def held(user, *chains):
    """How many pages of each chain are here. They must be its first ones."""
    found = [user.store.present(keys) for keys in chains]
    assert all(flags == sorted(flags, reverse=True) for flags in found)
    return [sum(flags) for flags in found]


def used_bytes(folder):
    """Whole blocks, as common file systems count them."""
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in [folder, *folder.iterdir()])


def test_pages_and_salts_together_stay_within_the_bound(tmp_path):
    with User(DiskTier(tmp_path, 100_000)) as user:
        for label in range(300):
            user.store.salt(key(label), create=True)
            user.write(chain(label, 3))
            assert used_bytes(tmp_path) <= 100_000
        assert used_bytes(tmp_path) > 90_000
        assert [user.store.salt(key(label), create=False) is None for label in (0, 299)] == [True, False]


def test_a_salt_in_use_outlives_newer_ones(tmp_path):
    with User(disk_tier(tmp_path, 3)) as user:
        salt = user.store.salt(key("hot"), create=True)
        for label in range(10):
            user.store.salt(key(label), create=True)
            assert user.store.salt(key("hot"), create=False) == salt


def test_the_end_of_the_oldest_prefix_goes_first(tmp_path):
    with User(disk_tier(tmp_path, 10)) as user:
        for keys in (A, B, C):
            user.write(keys)
        assert held(user, A, B, C) == [2, 4, 4]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("use", "left"),
    [
        (lambda user: user.read(A), [4, 1]),
        (lambda user: user.read(A[2:]), [4, 1]),
        (lambda user: user.write(A), [4, 1]),
        (lambda user: user.store.present(A), [1, 4]),
    ],
    ids=["read", "read the end", "write again", "present"],
)
def test_using_a_page_renews_its_whole_prefix(tmp_path, use, left, restart):
    with User(disk_tier(tmp_path, 8)) as user:
        user.write(A[:2])
        user.write(A)
        user.write(B)
        use(user)
        if restart:
            user.store.close()
            user = User(user.store)
        user.write(C[:3])
        assert held(user, A, B) == left


@pytest.mark.parametrize("restart", [False, True])
def test_many_reads_keep_their_order_and_leave_a_writer_little_to_do(tmp_path, monkeypatch, restart):
    """What they leave is done under the lock that a scheduler's lookups take."""
    monkeypatch.setattr("hicache.disk.table.MAX_UNORDERED", 8)
    keys, rng = chain("single", 40), np.random.default_rng(0)
    with User(disk_tier(tmp_path, 40)) as user:
        for page_key in keys:
            user.write([page_key])
        for n in rng.integers(40, size=100):
            keys.append(keys.pop(n))
            assert user.read(keys[-1:]) == (1, None)
            assert len(user.store._contents.pages.table._touched) <= 8
        if restart:
            user.store.close()
            user = User(user.store)
        for count in range(1, 41):
            user.write([key(count)])
            assert user.store.present(keys) == [False] * count + [True] * (40 - count)


def test_a_prefix_longer_than_the_store_keeps_its_start(tmp_path):
    with User(disk_tier(tmp_path, 3)) as user:
        assert [user.write(A[:2]), user.write(A), user.write(A)] == [2, 1, 0]
        assert user.read(A) == (3, "absent")


def test_it_reopens_smaller_and_larger(tmp_path):
    with User(disk_tier(tmp_path, 40)) as user:
        user.write(A + chain("long", 30))
        salt = user.store.salt(key(0), create=True)
    with User(disk_tier(tmp_path, 3)) as user:
        assert used_bytes(tmp_path) <= user.store.max_bytes
        assert user.read(A) == (3, "absent")
    with User(disk_tier(tmp_path, 8)) as user:
        assert [user.write(A), user.write(B), user.read(A + B)] == [1, 4, (8, None)]
        assert user.store.salt(key(0), create=False) == salt


@pytest.mark.parametrize(("page_bytes", "count"), [(1, 3000), (700_001, 20), (9_000_000, 2)])
def test_requests_of_many_batches(tmp_path, page_bytes, count):
    keys = chain("a", count)
    with User(disk_tier(tmp_path, count, page_bytes), page_bytes=page_bytes, num_pages=count) as user:
        assert user.write(keys) == count
        assert user.read(keys) == user.read(keys[::2] + keys[1::2]) == (count, None)


@pytest.mark.parametrize("call", ["preadv", "pwritev"])
def test_short_reads_and_writes_are_continued(tmp_path, monkeypatch, call):
    real, cut = getattr(os, call), []

    def short(fd, views, position):
        cut.append(len(views) > 2)
        return real(fd, [views[0], *(view[:7] for view in views[1:2])], position)

    with User(disk_tier(tmp_path, 4)) as user:
        monkeypatch.setattr(os, call, short)
        assert (user.write(A), user.read(A)) == (4, (4, None))
    assert any(cut)


class Stall:
    """Holds up the first call of a function in `os`."""

    def __init__(self, monkeypatch, name):
        self.reached, self.released, real = threading.Event(), threading.Event(), getattr(os, name)

        def stalled(*arguments):
            if not self.reached.is_set():
                self.reached.set()
                assert self.released.wait(60)
            return real(*arguments)

        monkeypatch.setattr(os, name, stalled)


def test_slots_being_read_are_not_overwritten(tmp_path, monkeypatch):
    with User(disk_tier(tmp_path, 6)) as user, ThreadPoolExecutor(1) as thread:
        user.write(A)
        stall = Stall(monkeypatch, "preadv")
        read = thread.submit(user.read, A, first=20)
        assert stall.reached.wait(60)
        written = [user.write(B), user.write(C)]
        stall.released.set()
        assert (written, read.result()) == ([2, 2], (4, None))
        assert user.write(B) == 4


@pytest.mark.parametrize("call", ["posix_fallocate", "pwritev", "fdatasync"])
def test_a_stalled_write_holds_up_no_lookup_or_read(tmp_path, monkeypatch, call):
    with User(disk_tier(tmp_path, 8)) as user, ThreadPoolExecutor(1) as thread:
        user.write(A)
        salt = user.store.salt(key(0), create=True)
        stall = Stall(monkeypatch, call)
        write = thread.submit(lambda: (user.store.drop_salt(key(1)), user.write(B, first=20)))
        assert stall.reached.wait(60)
        seen = user.store.salt(key(0), create=False), held(user, A, B), user.read(A)
        stall.released.set()
        assert (seen, write.result()) == ((salt, [4, 0], (4, None)), (None, 4))


def test_threads_that_evict_each_other_see_no_damage_and_lose_no_slot(tmp_path):
    def work(first):
        rng, reasons = np.random.default_rng(first), Counter()
        for _ in range(200):
            user.write(chain(rng.integers(6), rng.integers(1, 7)), first)
            reasons[user.read(chain(rng.integers(6), 2), first)[1]] += 1
        return reasons

    with User(disk_tier(tmp_path, 12)) as user, ThreadPoolExecutor(3) as threads:
        assert set(sum(threads.map(work, [1, 11, 21]), Counter())) == {None, "absent"}
        assert user.write(chain("all", 12)) == 12


@pytest.mark.parametrize("count", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_opening_reads_the_index_in_one_call_and_no_page(tmp_path, monkeypatch, count):
    with User(disk_tier(tmp_path, count)):
        pass
    records = np.zeros(count, RECORD)
    records["key"] = np.frombuffer(np.random.default_rng(0).bytes(32 * count), "V32")
    records.tofile(tmp_path / "index")
    real, sizes = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *arguments: sizes.append(real(*arguments)) or sizes[-1])
    with User(disk_tier(tmp_path, count)) as user:
        assert all(user.store.present(records["key"][::97].tolist()))
    assert sum(sizes) == max(sizes) == records.nbytes


def test_misuse_gets_a_typed_error(tmp_path):
    pool = make_pool()
    for bad in (
        lambda: DiskTier("", 1 << 20),
        lambda: DiskTier(None, 1 << 20),
        lambda: DiskTier(tmp_path, 1e9),
        lambda: DiskTier(tmp_path, 1000).open(pool, OWNER),
        lambda: disk_tier(tmp_path, 4).open(replace(pool, geometry=replace(pool.geometry, page_first=False)), OWNER),
    ):
        with pytest.raises(InvalidArgument):
            bad()
    assert not list(tmp_path.iterdir())
    with User(disk_tier(tmp_path, 4)) as user:
        for keys, pages in [(A, [1]), ([b"short"], [1]), (A[:1], [65]), (A[:1], [-1])]:
            for call in (user.store.read, user.store.write):
                with pytest.raises(InvalidArgument):
                    call(keys, np.array(pages, np.int32))
        with pytest.raises(InvalidState, match="already open"):
            user.store.open(pool, OWNER)
    with pytest.raises(InvalidState, match="not open"):
        user.read(A)
