"""Large reads go past the page cache, on several threads, unless it has them."""

import errno
import fcntl
import os
import threading
from contextlib import closing

import numpy as np
import pytest

from hicache.checksum import Pieces
from hicache.disk import pages as disk_pages
from tests.hicache.stores import OWNER, User, chain, disk_tier, flip

SIZE = (128 << 10) + 7  # so that no page is aligned
KEYS = chain("a", 60)
cold = pytest.mark.parametrize("cached", [False], indirect=True, ids=["cold"])


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture(params=[False, True], ids=["cold", "cached"])
def cached(tmp_path, monkeypatch, request):
    try:
        os.close(os.open(tmp_path / "probe", os.O_RDONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no direct I/O")
    monkeypatch.setattr("hicache.disk.pages.in_page_cache", lambda fd, position: request.param)
    return request.param


@pytest.fixture
def reads(cached, monkeypatch):
    """Where each read of pages began. All must take the expected way."""
    preadv, direct, positions = os.preadv, [], []

    def spy(fd, views, position):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/pages"):
            direct.append(is_direct(fd))
            positions.append(position)
        return preadv(fd, views, position)

    monkeypatch.setattr(os, "preadv", spy)
    yield positions
    assert set(direct) == {not cached}


@pytest.fixture
def user(tmp_path, cached):
    with User(disk_tier(tmp_path / "store", len(KEYS), SIZE), page_bytes=SIZE) as user:
        user.write(KEYS)
        yield user


def test_unsynced_writes_are_read_in_any_order_and_after_reuse(user, reads):
    assert user.read(KEYS) == user.read(KEYS[::-2] + KEYS[::2]) == (60, None)
    user.write(others := chain("b", 60))
    assert (user.read(others), user.read(KEYS)) == ((60, None), (0, "absent"))


def test_shuffled_pages_are_read_in_the_order_of_the_file(user, reads):
    assert user.read([KEYS[n] for n in np.random.default_rng(0).permutation(60)]) == (60, None)
    assert len(reads) == 4


@pytest.mark.parametrize("share", [0.03, 0.3, 1])
def test_scattered_pages_in_small_pieces_land_nowhere_else(tmp_path, reads, share):
    """Some of the gaps between them are read through."""
    count, sizes, rng = 3000, np.array([1, 4096, 903]), np.random.default_rng(0)
    memory = np.frombuffer(bytearray(rng.bytes(count * 5000)), np.uint8)
    keys, pages = chain("pieces", count), np.arange(count, dtype=np.int32)
    planes = [plane.reshape(count, -1) for plane in np.split(memory, count * sizes.cumsum()[:-1])]
    written, asked = np.hstack(planes), rng.permutation(count)[: int(share * count)]
    with closing(disk_tier(tmp_path / "store", count, 5000)) as tier:
        tier.open_pieces(Pieces(memory, count * (sizes.cumsum() - sizes), sizes, sizes, count - 1), OWNER)
        tier.write(keys, pages)
        memory[:] = 0
        assert tier.read([keys[n] for n in asked], pages[: len(asked)]) == (len(asked), None)
    found = np.hstack(planes)
    assert np.array_equal(found[: len(asked)], written[asked]) and not found[len(asked) :].any()


def test_a_bad_page_ends_the_prefix_where_it_was_asked_for(user, reads):
    flip(user.store.folder / "pages", 2 * SIZE)
    assert user.read(KEYS[::-1]) == (57, "damaged")


def test_an_altered_page_is_a_miss(user, reads):
    flip(user.store.folder / "pages", 40 * SIZE + 5)
    assert user.read(KEYS) == (40, "damaged")


def test_a_file_cut_inside_a_page_is_a_miss(user):
    user.read(KEYS)  # so the buffers have had the right bytes
    os.truncate(user.store.folder / "pages", 21 * SIZE + 777)
    assert user.read(KEYS) == (21, "damaged")


def test_an_error_in_one_batch_ends_the_prefix_there(user, monkeypatch):
    preadv = os.preadv

    def fail_the_second_batch(fd, views, position):
        if 15 * SIZE < position <= 16 * SIZE:
            raise OSError(errno.EIO, "injected")
        return preadv(fd, views, position)

    monkeypatch.setattr(os, "preadv", fail_the_second_batch)
    assert user.read(KEYS) == (16, "error")


def test_a_key_may_be_asked_for_twice(user, reads):
    assert user.read(KEYS[:30] + KEYS[29::-1]) == (60, None)


@pytest.mark.parametrize("bad_slot", [1, 7], ids=["in a gap", "in a page"])
def test_a_bad_sector_costs_no_page_that_lies_apart_from_it(tmp_path, cached, monkeypatch, bad_slot):
    def fail_there(fd, views, position):
        if position <= bad_slot * size + size // 2 < position + sum(map(len, views)):
            failed.append(position)
            raise OSError(errno.EIO, "injected")
        return preadv(fd, views, position)

    size, preadv, failed = 32 << 10, os.preadv, []
    with User(disk_tier(tmp_path / "store", len(KEYS), size), page_bytes=size) as user:
        user.write(KEYS)
        monkeypatch.setattr(os, "preadv", fail_there)
        healthy = KEYS[::2][:3] + KEYS[10::2]
        for _ in range(2):
            assert user.read([*healthy, KEYS[7]]) == ((28, "error") if bad_slot == 7 else (29, None))
        assert user.read(healthy) == (28, None)
    assert failed or (cached and bad_slot == 1)


@cold
@pytest.mark.parametrize("fault", ["refused", "short", "no buffer"])
def test_what_a_direct_read_cannot_do_goes_through_the_page_cache(user, monkeypatch, fault):
    """A file system may open a file for direct I/O, and still want larger blocks or return fewer bytes."""

    def refuse(*arguments):
        fired.append(fault)
        raise OSError(errno.ENOMEM if fault == "no buffer" else errno.EINVAL, "injected")

    def read(fd, views, position):
        if is_direct(fd):
            fired.append(fault)
            return preadv(fd, [views[0][:4096]], position) if fault == "short" else refuse()
        return preadv(fd, views, position)

    preadv, fired = os.preadv, []
    monkeypatch.setattr(
        *(("hicache.disk.direct.PrivateMemory", refuse) if fault == "no buffer" else ("os.preadv", read))
    )
    assert user.read(KEYS) == (60, None) and fired


@cold
def test_a_read_that_raises_has_waited_for_its_threads(user, monkeypatch):
    def check(*arguments):
        if threading.current_thread() is threading.main_thread():
            assert began.wait(60)
            raise MemoryError
        began.set()
        waited.append(waiting.wait(10))
        return checksums(*arguments)

    def wait(futures):
        waiting.set()
        helpers.extend(futures)
        return real_wait(futures)

    checksums, real_wait, waited, helpers = disk_pages.page_checksums, disk_pages.wait, [], []
    began, waiting = threading.Event(), threading.Event()
    monkeypatch.setattr(disk_pages, "page_checksums", check)
    monkeypatch.setattr(disk_pages, "wait", wait)
    with pytest.raises(MemoryError):
        user.read(KEYS)
    assert waited == [True] * 3 and all(helper.done() for helper in helpers)
