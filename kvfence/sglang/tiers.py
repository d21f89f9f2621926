"""One host pool's stores, asked in turn. A store that fails costs only hits."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hicache import DiskFollower, DiskTier, SharedTier, Store, StoreError
from hicache.store import page_keys
from kvcache.ledger import Pages
from kvfence.sglang.identity import Identity
from kvfence.sglang.pools import HostPages

log = logging.getLogger("kvfence")

_ROOT = hashlib.sha256(b"sglang").digest()  # SGLang does not say which page is first, so one salt covers them all


class Tiers:
    def __init__(self, pages: HostPages, identity: Identity) -> None:
        self.pages, self._identity = pages, identity
        self._disk: DiskTier | DiskFollower | None = None
        self._shared: SharedTier | None = None
        self._trouble: dict[str, str] = {}

    def open_disk(self, parent: str, max_bytes: int) -> None:
        """Call it again to change `max_bytes`."""
        if self._disk is not None:
            self._disk.close()
        owner, name, writes, followed = self._identity
        folder = Path(parent, name)
        self._disk = DiskTier(folder, max_bytes, followed=followed) if writes else DiskFollower(folder)
        self._disk.open_pieces(self.pages, owner)

    def open_shared(self, tier: SharedTier) -> None:
        self._shared = tier
        tier.open_pieces(self.pages, self._identity.owner)

    def present(self, names: list[bytes]) -> list[bool]:
        found = [False] * len(names)
        for store in self._stores():
            missing = [n for n, hit in enumerate(found) if not hit]
            with self._tolerating(store):
                if missing and (salt := store.salt(_ROOT, create=False)) is not None:
                    hits = store.present(page_keys(salt, [names[n] for n in missing]))
                    for n, hit in zip(missing, hits, strict=True):
                        found[n] = hit
        return found

    def read(self, names: list[bytes], pages: Pages) -> int:
        """How many leading pages are whole and verified. Each store goes on from where another stopped."""
        done, stopped_at = 0, dict.fromkeys(self._stores(), -1)
        while done < len(names) and (store := next((s for s, at in stopped_at.items() if at < done), None)):
            with self._tolerating(store):
                if (salt := store.salt(_ROOT, create=False)) is not None:
                    count, why = store.read(page_keys(salt, names[done:]), pages[done:])
                    done += count
                    if why == "damaged":
                        log.warning("the %s tier had a damaged page of the %s pool", store.name, self.pages.name)
            stopped_at[store] = done
        return done

    def write(self, names: list[bytes], pages: Pages, parent: list[bytes]) -> list[bool]:
        """Which pages a store now has. `parent` has the name of the page before the first, if SGLang gave it."""
        kept = np.zeros(len(names), np.bool_)
        for store in self._stores(writable=True) if names else ():
            with self._tolerating(store):
                if (salt := store.salt(_ROOT, create=True)) is not None:
                    keys = page_keys(salt, names)
                    store.write(keys, pages)
                    if parent and isinstance(store, DiskTier):
                        store.link(page_keys(salt, parent)[0], keys[0])
                    kept |= store.present(keys)
        flags: list[bool] = kept.tolist()
        return flags

    def clear(self) -> list[StoreError]:
        """Tries every store, and returns the errors of those that may still have their pages."""
        errors = []
        for store in self._stores(writable=True):
            try:
                store.drop_salt(_ROOT)
            except StoreError as error:
                errors.append(error)
        return errors

    def close(self) -> None:
        for store in self._stores():
            store.close()

    def _stores(self, writable: bool = False) -> list[Store]:
        disk = None if writable and not self._identity.writes else self._disk
        return [store for store in (disk, self._shared) if store is not None]

    @contextmanager
    def _tolerating(self, store: Store) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if self._trouble.get(store.name) != str(error):
                log.warning("the %s pool misses in the %s tier: %s", self.pages.name, store.name, error)
            self._trouble[store.name] = str(error)
