"""Tiers below the device pool."""

from hicache.disk import DiskFollower, DiskTier, FolderRefused
from hicache.host import HostTier
from hicache.shared import SharedTier
from hicache.store import Store, StoreError

__all__ = ["DiskFollower", "DiskTier", "FolderRefused", "HostTier", "SharedTier", "Store", "StoreError"]
