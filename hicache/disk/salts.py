"""The salts of a folder. Losing one only costs the hits under it, so only a drop waits for the disk."""

import secrets
import zlib

import numpy as np

from hicache.disk.table import RECORD, Records, Table
from hicache.store import SALT_BYTES, StoreError


def _checksums(records: Records) -> list[int]:
    return [zlib.crc32(key + salt) for key, salt in zip(records["key"].tolist(), records["salt"].tolist(), strict=True)]


def valid_salts(records: Records) -> list[bool]:
    valid: list[bool] = (records["checksum"] == _checksums(records)).tolist()
    return valid


class Salts:
    def __init__(self, fd: int, changes_fd: int | None, capacity: int) -> None:
        self.table = Table(fd, changes_fd, capacity, valid_salts)

    def get(self, name: bytes) -> bytes | None:
        return self.table.salt(name)

    def create(self, name: bytes) -> bytes:
        record = np.array([(name, 0, 0, 0, secrets.token_bytes(SALT_BYTES))], RECORD)
        record["checksum"] = _checksums(record)
        with self.table.writing([name]) as room:
            self.table.add([name], room.slots, record[: len(room.slots)])
            salt = self.get(name)  # another thread's, if that came first
        if salt is None:
            raise room.no_space or StoreError("other threads took the room for a new salt, or dropped it")
        self.table.flush()
        return salt

    def drop(self, name: bytes) -> None:
        """Syncs even if the name is unknown: the file may still hold a salt that was evicted or failed to drop."""
        self.table.forget([name])
        self.table.flush(durably=True)
