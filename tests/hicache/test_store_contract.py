"""The contract on each store. mooncake_cases.py runs it on a real Mooncake too."""

import pytest

from hicache.disk import DiskTier
from stress.choices import Choices
from stress.sim import Node, World
from stress.sim.store import Platter, SimStore
from tests.hicache.stand_in import StandIn
from tests.hicache.store_contract import StoreContract, ThreadedStoreContract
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


class TestSim(StoreContract):
    @pytest.fixture
    def new_store(self):
        self.world, self.platter = World(Choices(0)), Platter(200)
        return lambda: SimStore(Node(self.world, "worker"), self.platter)

    def damage(self, store, page_key):
        self.platter.pages[page_key] = b""
