"""Processes for the disk tier's tests: `python -m tests.hicache.disk_process NAME FOLDER ...`."""

import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from hicache.disk import DiskTier
from hicache.store import StoreError
from tests.hicache.stores import User, chain, disk_tier, key

BIG_PAGE_BYTES, CHAIN_PAGES, CAPACITY = 100_000, 8, 30
PROGRESS = np.dtype([("writing", "i8"), ("written", "i8"), ("dropped", "i8")])


def big_user(folder):
    return User(disk_tier(folder, CAPACITY, BIG_PAGE_BYTES), page_bytes=BIG_PAGE_BYTES)


def write_for_ever(folder, progress_path):
    """Numbered chains, each with a salt. Every eighth salt is dropped again."""
    progress, user, parent = np.memmap(progress_path, PROGRESS), big_user(folder), os.getppid()
    number = int(progress["written"][0])
    while os.getppid() == parent:
        number += 1
        user.store.salt(key(number), create=True)
        if number % 8 == 0:
            user.store.drop_salt(key(number))
            progress["dropped"] = number
        keys = chain(number, CHAIN_PAGES)
        pages = user.fill(keys)
        progress["writing"] = 1
        user.store.write(keys, pages)
        progress["writing"], progress["written"] = 0, number


def die_at_each_step(parent):
    """Folder n is left by a process that was killed at its nth call into `os`, from first creation to close."""
    for step in itertools.count():
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def watch(frame, event, function, step=step, calls=calls):
                if event == "c_call" and function.__module__ in ("posix", "fcntl") and next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)

            store = disk_tier(Path(parent) / str(step), 4)
            sys.setprofile(watch)
            with User(store) as user:
                store.salt(key(0), create=True)
                user.write(chain("a", 3))
                user.write(chain("b", 3))
            sys.setprofile(None)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


def hold(folder):
    with User(disk_tier(folder, 4)):
        print("open", flush=True)
        sys.stdin.read()


def fill_the_disk(mount):
    """`mount` is an empty tmpfs of 256 KiB."""
    folder, ballast = Path(mount) / "store", Path(mount) / "ballast"

    def fill():
        with pytest.raises(OSError, match="No space"):
            ballast.write_bytes(bytes(1 << 20))

    fill()
    with User(DiskTier(folder, 1 << 30), page_bytes=4096) as user:
        for change in (lambda: user.write(chain("a", 8)), lambda: user.store.salt(key(0), create=True)):
            with pytest.raises(StoreError, match="No space"):
                change()
        ballast.unlink()
        assert user.write(chain("a", 8)) == 8
        user.store.salt(key(0), create=True)

        fill()
        assert user.write(chain("b", 4)) == 4  # in place of old pages
        assert (user.read(chain("a", 8)), user.read(chain("b", 4))) == ((4, "absent"), (4, None))
        with pytest.raises(StoreError, match="No space"):
            user.write(chain("c", 20))
        assert user.read(chain("c", 20)) == (8, "absent")
        user.store.drop_salt(key(0))
        ballast.unlink()
        assert user.write(chain("c", 20)) == 12
    with User(DiskTier(folder, 1 << 30), page_bytes=4096) as user:
        assert (user.read(chain("c", 20)), user.store.salt(key(0), create=False)) == ((20, None), None)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
