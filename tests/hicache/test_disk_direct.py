"""Large reads go past the page cache, on several threads, unless it has them."""

import errno
import fcntl
import os
from contextlib import closing

import numpy as np
import pytest

from hicache.checksum import Pieces
from tests.hicache.stores import OWNER, User, chain, disk_tier, flip

SIZE = (128 << 10) + 7  # so that no page is aligned
KEYS = chain("a", 60)


@pytest.fixture(params=[False, True], ids=["cold", "cached"])
def reads(tmp_path, monkeypatch, request):
    """Where each read of pages began."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_RDONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no direct I/O")
    preadv, direct, positions = os.preadv, [], []

    def spy(fd, views, position):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/pages"):
            direct.append(bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
            positions.append(position)
        return preadv(fd, views, position)

    monkeypatch.setattr(os, "preadv", spy)
    monkeypatch.setattr("hicache.disk.pages.in_page_cache", lambda fd, position: request.param)
    yield positions
    assert set(direct) == {not request.param}


@pytest.fixture
def user(tmp_path, reads):
    with User(disk_tier(tmp_path / "store", len(KEYS), SIZE), page_bytes=SIZE) as user:
        user.write(KEYS)
        yield user


def test_unsynced_writes_are_read_in_any_order_and_after_reuse(user):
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


def test_a_bad_page_ends_the_prefix_where_it_was_asked_for(user):
    flip(user.store.folder / "pages", 2 * SIZE)
    assert user.read(KEYS[::-1]) == (57, "damaged")


def test_an_altered_page_is_a_miss(user):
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
