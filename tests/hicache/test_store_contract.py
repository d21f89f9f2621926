"""The contract on each store. mooncake_cases.py runs it on a real Mooncake too."""

import pytest

from hicache.disk import DiskTier
from tests.hicache.stand_in import StandIn
from tests.hicache.store_contract import ThreadedStoreContract
from tests.hicache.stores import content, flip


class TestDisk(ThreadedStoreContract):
    @pytest.fixture
    def new_store(self, tmp_path):
        return lambda: DiskTier(tmp_path / "store", 1 << 20)

    def damage(self, store, page_key):
        path = store.folder / "pages"
        flip(path, path.read_bytes().index(content(page_key).tobytes()))


class TestSharedOnAStandIn(ThreadedStoreContract):
    @pytest.fixture
    def new_store(self, monkeypatch):
        self.mooncake = StandIn(monkeypatch)
        return lambda: self.mooncake.tier(staging_bytes=10_000)  # three pages a batch

    def damage(self, store, page_key):
        self.mooncake.alter(page_key)
