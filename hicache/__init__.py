"""Tiers below the device pool."""

from hicache.host import HostTier

__all__ = ["HostTier"]
