"""Real parts with faults injected: a channel that loses and repeats, and a store whose I/O fails."""

from collections.abc import Sequence
from dataclasses import dataclass

from hicache.store import Lane, Store, StoreError
from kvcache import Memory, Pool
from kvcache.ledger import Pages
from stress.choices import Faults
from transport import Network, Wiring


@dataclass(frozen=True)
class LossyNetwork:
    network: Network
    faults: Faults

    def wire(self, memory: Memory, listen: bool) -> Wiring:
        wiring = self.network.wire(memory, listen)
        send = wiring.channel.send

        def lossy_send(peer: str, data: bytes) -> None:
            if not self.faults.fires("lost-message"):
                for _ in range(1 + self.faults.fires("repeated-message")):
                    send(peer, data)

        wiring.channel.send = lossy_send  # type: ignore[method-assign]
        return wiring


class FaultyStore(Store):
    """A failed read leaves wrong bytes in the pages that it does not vouch for. A failed write keeps only a part."""

    def __init__(self, store: Store, faults: Faults) -> None:
        self.name, self.local = store.name, store.local
        self._store, self._faults = store, faults

    def open(self, pool: Pool, owner: str) -> None:
        self._store.open(pool, owner)
        self._rows = pool.memory.array.reshape(-1, int(pool.geometry.strides[0]))

    def read(self, keys: Sequence[bytes], pages: Pages) -> tuple[int, str | None]:
        count, reason = self._store.read(keys, pages)
        if count and self._faults.fires(f"{self.name}-read-error"):
            self._rows[pages[count // 2 :]] = 0xEE
            return count // 2, "error"
        return count, reason

    def write(self, keys: Sequence[bytes], pages: Pages) -> int:
        if self._faults.fires(f"{self.name}-write-error"):
            self._store.write(keys[: len(keys) // 2], pages[: len(keys) // 2])
            raise StoreError("the write failed (injected)")
        return self._store.write(keys, pages)

    def salt(self, first_page: bytes, create: bool) -> bytes | None:
        return self._store.salt(first_page, create)

    def drop_salt(self, first_page: bytes) -> None:
        self._store.drop_salt(first_page)

    def present(self, keys: Sequence[bytes]) -> list[bool]:
        return self._store.present(keys)

    def close(self) -> None:
        self._store.close()

    def lane(self, name: str) -> Lane:
        return self._store.lane(name)
