"""A paged KV cache in which a page changes hands only on proof."""

from kvcache.allocator import Stats
from kvcache.cache import KVCache, Match
from kvcache.cuda.device import CudaDevice
from kvcache.device import Device, Memory, Pool, Stream
from kvcache.errors import (
    InvalidArgument,
    InvalidState,
    InvalidType,
    KVFenceError,
    OperationFailed,
    OutOfPages,
    SequenceTooLong,
    StaleHandle,
    Unavailable,
)
from kvcache.fence import Fence, all_of
from kvcache.geometry import Geometry
from kvcache.host import HostDevice
from kvcache.layout import Component, Layout, Shard
from kvcache.ledger import Claim, Ledger, PageState
from kvcache.plan import CopyPlan, Route
from kvcache.sequence import Sequence
from kvcache.tier import Prefetch, TierStats

__all__ = [
    "Claim",
    "Component",
    "CopyPlan",
    "CudaDevice",
    "Device",
    "Fence",
    "Geometry",
    "HostDevice",
    "InvalidArgument",
    "InvalidState",
    "InvalidType",
    "KVCache",
    "KVFenceError",
    "Layout",
    "Ledger",
    "Match",
    "Memory",
    "OperationFailed",
    "OutOfPages",
    "PageState",
    "Pool",
    "Prefetch",
    "Route",
    "Sequence",
    "SequenceTooLong",
    "Shard",
    "StaleHandle",
    "Stats",
    "Stream",
    "TierStats",
    "Unavailable",
    "all_of",
]
