"""Pages that many machines share, in Mooncake Store."""

from hicache.shared.tier import SharedTier

__all__ = ["SharedTier"]
