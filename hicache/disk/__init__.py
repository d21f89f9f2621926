"""Pages in a local folder, which outlive the process."""

from hicache.disk.folder import FolderRefused
from hicache.disk.tier import DiskTier

__all__ = ["DiskTier", "FolderRefused"]
