"""Which prefixes can be restored, given which pages each pool has."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransferResult

from hicache.checksum import num_leading
from kvcache import InvalidArgument


def restorable(keys: list[str], transfers: Sequence[Any], present: Callable[[str, list[str]], list[bool]]) -> Any:
    """A window or a recurrent state exists only at some lengths, so the ranks need every length that would do."""
    count = num_leading(present(PoolName.KV, keys))
    usable, longest = set(range(1, count + 1)), {PoolName.KV: count}
    for transfer in transfers:
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            needed = count
        elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
            needed = len(transfer.keys or ()) or 1
        else:
            raise InvalidArgument(f"kvfence does not support the hit policy {transfer.hit_policy.value}")
        enough, last_gap = [], 0
        for length, here in enumerate(present(transfer.name, keys[:count]), 1):
            if not here:
                last_gap = length
            elif not last_gap or length - last_gap >= needed:
                enough.append(length)
        usable.intersection_update(enough)
        longest[transfer.name] = max(enough, default=0)
    # A pool with no hit is left out, as SGLang's own back ends do.
    verdicts = {name: pages for name, pages in longest.items() if pages}
    return PoolTransferResult(max(usable, default=0), verdicts, sorted(usable))
