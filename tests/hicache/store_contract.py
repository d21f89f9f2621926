"""What every `Store` must do. To add one, subclass `StoreContract` with a `new_store` fixture and `damage`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hicache.store import SALT_BYTES, StoreError
from tests.hicache.stores import User, chain, content, key


class StoreContract:
    @pytest.fixture
    def new_store(self):
        """A function that returns an unopened store with room for 200 pages. All of one test's share their contents."""
        raise NotImplementedError

    def damage(self, store, page_key):
        """Alter the stored bytes of a page."""
        raise NotImplementedError

    @pytest.fixture
    def user(self, new_store):
        with User(new_store()) as user:
            yield user

    def test_a_read_fills_its_own_pages_and_no_others(self, user):
        keys = chain("a", 5)
        assert user.write(keys) == 5
        user.rows[:] = 7
        pages = np.array([64, 3, 4, 20, 1], np.int32)
        assert user.store.read(keys, pages) == (5, None)
        assert np.array_equal(user.rows[pages], [content(page_key) for page_key in keys])
        assert (np.delete(user.rows, pages, axis=0) == 7).all()

    def test_a_write_changes_no_page_and_keeps_a_copy(self, user):
        keys = chain("a", 5)
        pages = user.fill(keys)
        before = user.rows.copy()
        user.store.write(keys, pages)
        assert np.array_equal(user.rows, before)
        user.rows[:] = 0
        assert user.read(keys) == (5, None)

    def test_a_read_stops_at_the_first_absent_page(self, user):
        keys = chain("a", 6)
        assert user.read(keys) == (0, "absent")
        user.write(keys[:3] + keys[4:])
        assert user.store.present(keys) == [True, True, True, False, True, True]
        assert user.read(keys) == (3, "absent")
        assert user.read(keys[4:]) == (2, None)

    def test_a_write_counts_only_new_pages(self, user):
        keys = chain("a", 6)
        assert [user.write(keys[:2]), user.write(keys), user.write(keys)] == [2, 4, 0]
        assert user.read(keys) == (6, None)

    def test_nothing_is_a_valid_request(self, user):
        assert (user.write([]), user.read([]), user.store.present([])) == (0, (0, None), [])

    def test_keys_may_hold_any_bytes(self, user):
        keys = [bytes(32), b"\xff" * 32, b"a" + bytes(31), bytes(31) + b"a"]
        assert user.write(keys) == 4
        assert user.read(keys) == (4, None)

    def test_a_damaged_page_is_a_miss_and_can_be_written_again(self, user):
        keys = chain("a", 5)
        user.write(keys)
        self.damage(user.store, keys[2])
        assert user.read(keys) == (2, "damaged")
        assert user.store.present(keys) == [True, True, False, True, True]
        assert user.write(keys) == 1
        assert user.read(keys) == (5, None)

    def test_a_salt_is_made_once_and_only_on_request(self, user):
        assert user.store.salt(key(1), create=False) is None
        salt = user.store.salt(key(1), create=True)
        assert type(salt) is bytes and len(salt) == SALT_BYTES
        assert user.store.salt(key(1), create=False) == user.store.salt(key(1), create=True) == salt
        assert user.store.salt(key(2), create=True) != salt
        assert user.store.present([key(1)]) == [False]

    def test_a_dropped_salt_is_gone(self, user):
        dropped, kept = (user.store.salt(key(n), create=True) for n in range(2))
        for name in (key(0), key(0), key("never made")):
            user.store.drop_salt(name)
        assert user.store.salt(key(0), create=False) is None
        assert user.store.salt(key(0), create=True) != dropped
        assert user.store.salt(key(1), create=False) == kept

    def test_pages_salts_and_drops_outlive_a_restart(self, new_store):
        keys = chain("a", 5)
        with User(new_store()) as user:
            user.write(keys)
            kept, _ = (user.store.salt(key(n), create=True) for n in range(2))
            user.store.drop_salt(key(1))
        with User(new_store()) as user:
            assert user.read(keys) == (5, None)
            assert [user.store.salt(key(n), create=False) for n in range(2)] == [kept, None]

    def test_a_lane_keeps_its_order_and_survives_an_error(self, user):
        def fail():
            raise StoreError("full")

        keys, results, lane = chain("a", 3), [], user.store.lane("test")
        fences = [
            lane.submit(work) for work in (lambda: user.write(keys), fail, lambda: results.append(user.read(keys)))
        ]
        lane.close()
        assert [fence.failed for fence in fences] == [False, True, False]
        assert results == [(3, None)]


class ThreadedStoreContract(StoreContract):
    """The part for stores whose lanes are real threads."""

    def test_all_who_make_a_salt_at_once_get_the_same(self, user):
        barrier = threading.Barrier(3, timeout=60)

        def make(name):
            barrier.wait()
            return user.store.salt(name, create=True)

        with ThreadPoolExecutor(3) as threads:
            for name in chain("salt", 20):
                assert len(set(threads.map(make, [name] * 3))) == 1

    def test_three_lanes_read_and_write_the_same_keys(self, user):
        def work(first):
            for label in range(20):
                keys = chain(label, 8)
                user.read(keys, first)
                user.write(keys, first)

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(work, [1, 9, 17]))
        assert [user.read(chain(label, 8)) for label in range(20)] == [(8, None)] * 20
