"""SGLang's `HiCacheStorage` interface.

SGLang looks up, reads and writes on a thread each, and frees the host pages when a call has returned. A store has
stopped touching them by then, whatever it returns or raises. The scheduler's thread registers, clears and closes.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from hicache import SharedTier, StoreError
from hicache.checksum import num_leading
from hicache.disk.tier import folder_bytes
from kvcache import InvalidArgument, InvalidState
from kvcache.ledger import Pages
from kvfence.sglang.hits import restorable
from kvfence.sglang.identity import identify, needs_own_copies
from kvfence.sglang.pools import HostPages
from kvfence.sglang.settings import parse
from kvfence.sglang.tiers import Tiers
from kvfence.sglang.weights import Weights

_KV = "kv"


class KVFenceStorage(HiCacheStorage):
    rank_keyed_mha_drafts = True  # so SGLang has every rank write its own heads of a draft, also beside MLA

    def __init__(self, storage_config: Any, factory_options: object = None) -> None:
        self._config, self._settings = storage_config, parse(storage_config.extra_config)
        # SGLang reads this next. Without it, it would copy every page to and from a tensor of its own.
        storage_config.extra_config.setdefault("interface_v1", 1)
        self.requires_rank_local_backup = needs_own_copies(storage_config, self._settings)
        self._names = Weights().page_names
        self._tiers: dict[str, Tiers] = {}
        self._asking, self._reading, self._writing = (threading.RLock() for _ in range(3))  # a store's three lanes

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.mem_pool_host = mem_pool_host
        self._register(_KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if (host_pool_name, host_pool) != (_KV, getattr(self, "mem_pool_host", None)):  # that one comes both ways
            self._register(str(host_pool_name), host_pool)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return num_leading(self._present(_KV, keys))

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        return restorable(keys, pool_transfers or (), self._present)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._get(_KV, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._set(_KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {t.name: self._get(t.name, t.keys, t.host_indices) if t.keys else [] for t in transfers}

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {t.name: self._set(t.name, t.keys, t.host_indices, extra_info) if t.keys else [] for t in transfers}

    def batch_get(
        self, keys: list[str], target_locations: Sequence[torch.Tensor], target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        found: list[torch.Tensor | None] = []
        with self._reading, self._writing:  # both use the spare pages
            tiers = self._pool(_KV)
            for names, pages, targets in _in_spare_pages(tiers.pages, self._names(keys), target_locations):
                count = tiers.read(names, pages)
                for row, target in zip(tiers.pages.spare[:count], targets, strict=False):
                    found.append(target.copy_(torch.from_numpy(row).view(target.dtype).view(target.shape)))
                if count < len(names):
                    break
        return found + [None] * (len(keys) - len(found))

    def batch_set(
        self, keys: list[str], values: Sequence[torch.Tensor], target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        with self._writing:
            tiers, parent = self._pool(_KV), list[bytes]()
            for names, pages, sources in _in_spare_pages(tiers.pages, self._names(keys), values):
                for row, source in zip(tiers.pages.spare, sources, strict=False):
                    torch.from_numpy(row).view(source.dtype).view(source.shape).copy_(source)
                if not all(tiers.write(names, pages, parent)):
                    return False
                parent = names[-1:]
        return True

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: torch.Tensor, target_sizes: Any = None) -> torch.Tensor | None:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: torch.Tensor, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """Once every rank has returned, no page stored so far matches again, even after a crash."""
        with self._asking:
            if errors := [error for tiers in self._tiers.values() for error in tiers.clear()]:
                raise StoreError(f"kvfence's pages may not be cleared: {errors[0]}")

    def close(self) -> None:
        with self._asking, self._reading, self._writing:
            while self._tiers:
                self._tiers.popitem()[1].close()

    def _register(self, name: str, pool: Any) -> None:
        """A draft model's pools come after `on_host_pools_registered`, so every pool divides the disk anew."""
        with self._asking, self._reading, self._writing, self._closing_on_error():
            if name in self._tiers:
                raise InvalidState(f"SGLang has already registered a {name} pool")
            pages, disk, shared = HostPages(name, pool), self._settings.disk, self._settings.shared
            tiers = self._tiers[name] = Tiers(pages, identify(self._config, pages, self.requires_rank_local_backup))
            if disk is not None:
                self._divide_disk(disk)
            if shared is not None:
                once = shared | {"segment_bytes": 0} if len(self._tiers) > 1 else shared  # a rank lends its memory once
                tiers.open_shared(SharedTier(**once))

    def _divide_disk(self, folder: str) -> None:
        """In the proportions of the host pools, so that no pool forgets a prefix long before the others."""
        sizes = {t: folder_bytes(t.pages.num_pages, t.pages.page_bytes, "") for t in self._tiers.values()}
        for tiers, size in sizes.items():
            try:
                tiers.open_disk(folder, int(self._settings.disk_gib * (1 << 30)) * size // sum(sizes.values()))
            except InvalidArgument as error:
                raise InvalidArgument(f"disk_gib leaves too little for the {tiers.pages.name} pool: {error}") from None

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """SGLang does not close a back end that refuses an extra pool, which would leave its folders locked."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _pool(self, name: str) -> Tiers:
        if name not in self._tiers:
            raise InvalidState(f"kvfence has no {name} pool: SGLang did not register one, or the back end is closed")
        return self._tiers[name]

    def _present(self, name: str, keys: list[str]) -> list[bool]:
        with self._asking:
            return self._pool(name).present(self._names(keys))

    def _get(self, name: str, keys: list[str], host_indices: torch.Tensor) -> list[bool]:
        with self._reading:
            tiers = self._pool(name)
            count = tiers.read(self._names(keys), tiers.pages.pages(host_indices, len(keys)))
        return [True] * count + [False] * (len(keys) - count)

    def _set(self, name: str, keys: list[str], host_indices: torch.Tensor, extra_info: Any) -> list[bool]:
        parent = self._names(extra_info.prefix_keys[-1:]) if extra_info and extra_info.prefix_keys else []
        with self._writing:
            tiers = self._pool(name)
            return tiers.write(self._names(keys), tiers.pages.pages(host_indices, len(keys)), parent)


def _in_spare_pages(
    pool: HostPages, names: list[bytes], tensors: Sequence[torch.Tensor]
) -> Iterator[tuple[list[bytes], Pages, Sequence[torch.Tensor]]]:
    if len(tensors) != len(names) or any(tensor.nbytes != pool.page_bytes for tensor in tensors):
        raise InvalidArgument(f"each key needs a tensor of {pool.page_bytes} bytes")
    step = len(pool.spare)
    for start in range(0, len(names), step):
        batch = names[start : start + step]
        yield batch, pool.num_pages + np.arange(len(batch), dtype=np.int32), tensors[start : start + step]
