"""Tiers below the device pool."""

from hicache.disk import DiskTier, FolderRefused
from hicache.host import HostTier
from hicache.shared import SharedTier
from hicache.store import Store, StoreError

__all__ = ["DiskTier", "FolderRefused", "HostTier", "SharedTier", "Store", "StoreError"]
