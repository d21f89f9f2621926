"""Damaged files, and disks that fail or fill up."""

import errno
import os
import resource
import shutil
import threading
from contextlib import contextmanager

import pytest

from hicache.disk import pages
from hicache.store import StoreError
from tests.hicache.namespaces import python, run, unshare
from tests.hicache.stores import PAGE_BYTES, User, chain, disk_tier, flip, key

A, B = chain("a", 4), chain("b", 4)


@pytest.fixture
def user(tmp_path):
    with User(disk_tier(tmp_path / "store", 6)) as user:
        user.write(A)
        user.salt = user.store.salt(key(0), create=True)
        yield user


@contextmanager
def reopened_copy(user, edit=lambda folder: None):
    """The files as a process that was killed now would leave them."""
    copy = user.store.folder.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    edit(shutil.copytree(user.store.folder, copy))
    with User(disk_tier(copy, 6)) as reopened:
        yield reopened


@contextmanager
def failing(name, skip=0):
    real, calls = getattr(os, name), []

    def call(*arguments, **options):
        calls.append(name)
        if len(calls) > skip:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, name, call)
        yield
    assert len(calls) > skip, "the fault never fired"


def assert_works(user):
    keys = chain("fresh", 6)
    assert (user.write(keys), user.read(keys)) == (6, (6, None))


@pytest.mark.parametrize("length", [0, 1, PAGE_BYTES, 4 * PAGE_BYTES - 1])
def test_a_truncated_page_is_damaged_even_if_the_pool_still_holds_it(user, length):
    os.truncate(user.store.folder / "pages", length)
    assert user.store.read(A, user.fill(A)) == (length // PAGE_BYTES, "damaged")
    assert user.write(A) == 4 - length // PAGE_BYTES
    assert user.read(A) == (4, None)


def test_a_whole_page_under_another_key_is_damaged(user):
    def rename(folder):
        (folder / "index").write_bytes((folder / "index").read_bytes().replace(A[1], B[1]))

    with reopened_copy(user, rename) as copy:
        assert copy.read([B[1]]) == (0, "damaged")


def test_each_altered_byte_of_an_index_record(user):
    """A lost key leaves nothing to call damaged. The stamp and the parent only order evictions."""
    for position in range(64):
        with reopened_copy(user, lambda folder, at=64 + position: flip(folder / "index", at)) as copy:
            assert copy.read(A[1:]) == (
                (0, "absent") if position < 32 else (0, "damaged") if 40 <= position < 44 else (3, None)
            )
            assert_works(copy)


def test_each_altered_byte_of_a_salt(user):
    for position in range(64):
        with reopened_copy(user, lambda folder, at=position: flip(folder / "salts", at)) as copy:
            covered = position not in [*range(32, 40), *range(44, 48)]
            assert copy.store.salt(key(0), create=False) == (None if covered else user.salt)


@pytest.mark.parametrize("name", ["pages", "index", "salts"])
@pytest.mark.parametrize(
    "edit",
    [
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 41),
        lambda path: path.write_bytes(b"\xff" * 9999),
    ],
    ids=["deleted", "empty", "truncated", "junk"],
)
def test_a_ruined_file_costs_only_its_own_hits(user, name, edit):
    with reopened_copy(user, lambda folder: edit(folder / name)) as copy:
        assert copy.read(A)[0] == (4 if name == "salts" else 0)
        assert copy.store.salt(key(0), create=False) == (None if name == "salts" else user.salt)
        assert_works(copy)


@pytest.mark.parametrize(
    "edit",
    [lambda path: path.write_bytes(path.read_bytes() * 2), lambda path: flip(path, 0)],
    ids=["doubled", "renamed"],
)
def test_a_drop_also_erases_records_that_were_rejected(user, edit):
    with reopened_copy(user, lambda folder: edit(folder / "salts")) as copy:
        copy.store.drop_salt(key(0))
        assert user.salt not in (copy.store.folder / "salts").read_bytes()


@pytest.mark.parametrize("call", ["pwritev", "fdatasync"])
def test_a_drop_that_failed_is_written_again(user, call):
    path = user.store.folder / "salts"
    before = path.read_bytes()
    with failing(call), pytest.raises(StoreError, match="Input/output"):
        user.store.drop_salt(key(0))
    assert user.store.salt(key(0), create=False) is None
    path.write_bytes(before)  # Linux may discard what it could not sync
    user.store.drop_salt(key(0))
    with reopened_copy(user) as copy:
        assert copy.store.salt(key(0), create=False) is None


def test_a_drop_reaches_a_salt_that_was_evicted_only_in_memory(user):
    for label in range(1, 6):
        user.store.salt(key(label), create=True)
    with failing("pwritev"), pytest.raises(StoreError):
        user.store.salt(key(6), create=True)
    assert user.salt in (user.store.folder / "salts").read_bytes()
    user.store.drop_salt(key(0))
    assert user.salt not in (user.store.folder / "salts").read_bytes()


@pytest.mark.parametrize("skip", range(3), ids=["erasing records", "pages", "new records"])
def test_a_write_that_fails_leaves_it_consistent(user, skip):
    with failing("pwritev", skip), pytest.raises(StoreError, match="Input/output"):
        user.write(B)
    with reopened_copy(user) as copy:
        for each in (user, copy):
            assert each.read(A)[0] >= 2
            assert {each.read([page_key])[1] for page_key in A + B} == {None, "absent"}
            assert_works(each)


def test_a_page_survives_one_failed_read_but_not_two_in_a_row(user):
    for _ in range(2):
        with failing("preadv"):
            assert user.read(A) == (0, "error")
        assert user.read(A) == (4, None)
    with failing("preadv"):
        assert user.read(A) == user.read(A) == (0, "error")
    assert (user.write(A), user.read(A)) == (4, (4, None))


def test_a_failed_hint_costs_nothing(user):
    with failing("posix_fadvise"):
        assert user.read(A[::2]) == (2, None)


@pytest.mark.parametrize("call", ["mkdir", "fsync", "rename", "preadv"])
def test_a_disk_that_fails_at_open_is_used_once_it_works(tmp_path, call):
    with failing(call):
        user = User(disk_tier(tmp_path / "store", 6))
        assert (user.store.present(A), user.read(A), user.store.salt(key(0), False)) == (
            [False] * 4,
            (0, "error"),
            None,
        )
        for change in (lambda: user.write(A), lambda: user.store.drop_salt(key(0))):
            with pytest.raises(StoreError, match="Input/output"):
                change()
    with user:
        assert_works(user)


def test_close_frees_the_folder_on_a_failing_disk(user):
    user.read(A)
    with failing("pwritev"):
        user.store.close()
    assert User(user.store).read(A) == (4, None)


def test_a_limit_on_file_size(user):
    keys, limits = chain("long", 6), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * PAGE_BYTES + 1, limits[1]))
    try:
        with pytest.raises(StoreError, match="too large"):
            user.write(keys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (user.read(keys), user.write(keys), user.read(keys)) == ((4, "absent"), 2, (6, None))


def test_a_full_file_system(tmp_path):
    mount = ["sh", "-c", 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"', tmp_path]
    run([*unshare("--mount"), *mount, *python("tests.hicache.disk_process", "fill_the_disk", tmp_path)])


def test_a_batch_whose_thread_could_not_start_never_touches_the_pool(tmp_path, monkeypatch):
    """An executor queues the work first, so a thread that starts later would find it."""

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def touch(*arguments):
        touched.append(len(arguments[0]))
        return checksums(*arguments)

    checksums, touched = pages.page_checksums, []
    size = pages.MIN_BATCH_BYTES  # so that each page is a batch
    with User(disk_tier(tmp_path / "store", 6, size), page_bytes=size) as user:
        user.write(A)
    with User(disk_tier(tmp_path / "store", 6, size), page_bytes=size) as user:
        monkeypatch.setattr(pages, "page_checksums", touch)
        monkeypatch.setattr(pages, "in_page_cache", lambda fd, position: False)
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="new thread"):
            patch.setattr(threading.Thread, "start", refuse)
            user.read(A[:3])
        assert user.read(A) == (4, None)
    assert touched == [1] * 4
