"""A stand-in for Mooncake's client, which opens no socket, and fails when told to."""

import ctypes

from hicache.shared import SharedTier
from hicache.shared.client import NOT_FOUND, NOT_READY, TOO_LARGE, Mooncake
from hicache.store import StoreError

HAS_LEASE, TRANSFER_FAILED, RPC_FAILED = -706, -800, -900


class StandIn:
    def __init__(self, monkeypatch):
        self.values, self.unfinished, self.registered = {}, set(), []
        self.up, self.num_starts, self.num_probes, self.num_closes = True, 0, 0, 0
        monkeypatch.setattr(Mooncake, "probe", self._probe)
        monkeypatch.setattr(Mooncake, "start", self._start)
        monkeypatch.setattr(Mooncake, "put_config", lambda _, evict_last: None)

    def tier(self, **options):
        return SharedTier(host="127.0.0.1", **{"timeout_s": 60} | options)

    def name(self, key):
        (name,) = (name for name in self.values if name.endswith(key.hex()))
        return name

    def alter(self, key):
        value = self.values[self.name(key)]
        self.values[self.name(key)] = bytes([value[0] ^ 1]) + value[1:]

    def _probe(self, timeout_s):
        self.num_probes += 1
        if not self.up:
            raise StoreError("no master answers")

    def _start(self):
        self.num_starts += 1
        return self

    def register_buffer(self, address, size):
        self.registered.append(range(address, address + size + 1))
        return 0

    def batch_is_exist(self, keys):
        return [int(key in self.values) if self.up else RPC_FAILED for key in keys]

    def batch_get_into(self, keys, addresses, sizes):
        self._check(addresses, sizes)
        return list(map(self._get, keys, addresses, sizes))

    def batch_put_from(self, keys, addresses, sizes, config):
        self._check(addresses, sizes)
        for key, address, size in zip(keys, addresses, sizes, strict=True):
            if key not in self.unfinished:
                self.values.setdefault(key, ctypes.string_at(address, size))
        return [0] * len(keys)

    def batch_remove(self, keys, force):
        return [self._remove(key) if force else HAS_LEASE for key in keys]

    def close(self):
        self.num_closes += 1
        return 0

    def _check(self, addresses, sizes):
        for address, size in zip(addresses, sizes, strict=True):
            assert any(address in span and address + size in span for span in self.registered)

    def _get(self, key, address, size):
        if (value := self.values.get(key)) is None:
            return NOT_READY if key in self.unfinished else NOT_FOUND
        if len(value) > size:
            return TOO_LARGE
        ctypes.memmove(address, value, len(value))
        return len(value)

    def _remove(self, key):
        if not self.up:
            return RPC_FAILED
        if key in self.unfinished:
            return NOT_READY
        return 0 if self.values.pop(key, None) else NOT_FOUND
