"""Pools and pages for the tests of stores. A page's bytes follow from its key, so any hit can be checked."""

import hashlib
import time

import numpy as np

from hicache.disk import DiskTier
from hicache.disk.tier import folder_bytes
from kvcache import Component, Geometry, Layout, Pool
from kvcache.host import HostMemory

OWNER = "a model"
PAGE_BYTES = 1000  # a multiple of no block size
NUM_PAGES = 64


def make_pool(page_bytes=PAGE_BYTES, num_pages=NUM_PAGES):
    geometry = Geometry(Layout(1, (Component("kv", 1, page_bytes, "uint8"),)), num_pages, 1, page_first=True)
    return Pool(geometry, HostMemory(geometry.num_bytes), device=None)


def key(label):
    return hashlib.sha256(str(label).encode()).digest()


def chain(label, count):
    return [key(f"{label}/{n}") for n in range(count)]


def content(page_key, page_bytes=PAGE_BYTES):
    return np.resize(np.frombuffer(hashlib.shake_128(page_key).digest(1021), np.uint8), page_bytes)


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 0x80]))


def disk_tier(folder, num_pages, page_bytes=PAGE_BYTES):
    return DiskTier(folder, folder_bytes(num_pages, page_bytes, OWNER))


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return result


class User:
    """Opens a store on a pool of its own. Threads that share one pass a different `first` page each."""

    def __init__(self, store, owner=OWNER, page_bytes=PAGE_BYTES, num_pages=NUM_PAGES):
        self.store, self.page_bytes = store, page_bytes
        pool = make_pool(page_bytes, num_pages)
        self.rows = pool.memory.array.reshape(-1, page_bytes)
        store.open(pool, owner)

    def fill(self, keys, first=1):
        pages = np.arange(first, first + len(keys), dtype=np.int32)
        for page_key, page in zip(keys, pages, strict=True):
            self.rows[page] = content(page_key, self.page_bytes)
        return pages

    def write(self, keys, first=1):
        return self.store.write(keys, self.fill(keys, first))

    def read(self, keys, first=1):
        """Also checks every page that is served."""
        pages = np.arange(first, first + len(keys), dtype=np.int32)[::-1]
        self.rows[pages] = 0
        count, why = self.store.read(keys, pages)
        for page_key, page in zip(keys[:count], pages, strict=False):
            assert np.array_equal(self.rows[page], content(page_key, self.page_bytes)), "wrong bytes were served"
        return count, why

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.store.close()
