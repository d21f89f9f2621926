"""The content checker: a stand-in model whose KV says whose it is, and that compares everything it reads."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache import CudaDevice, Device, Fence, KVCache, Layout, Sequence
from kvcache.tier import Tier
from stress.cuda_kernels import StandIn
from stress.journal import Journal
from stress.witness import Witness
from stress.workload import Request

LAYOUT = Layout.mla(num_layers=2, latent_dim=1, indexer_dim=1, dtype="fp32")
PAGE_SIZE = 64
PAGE_BYTES = PAGE_SIZE * LAYOUT.token_bytes
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values *= _ODD
    values ^= values >> np.uint64(32)
    values *= _ODD
    return values


@dataclass
class Job:
    """A request as the engines see it. Its name is unique in a run, while its id may be reused."""

    name: str
    request_id: str
    request: Request
    namespace: str = ""
    timeout_s: float | None = None

    @cached_property
    def tokens(self) -> NDArray[np.int64]:
        """The prompt, and then the output that the model will produce."""
        output = -1 - np.arange(max(self.request.num_output_tokens, 1))
        return np.concatenate((self.request.tokens(), output))

    @property
    def prompt(self) -> NDArray[np.int64]:
        return self.tokens[: self.request.num_prompt_tokens]

    def digests(self, weights_version: str) -> NDArray[np.uint32]:
        """For each position, a hash of the namespace, the weights version and the whole prefix."""
        if weights_version not in self._digests:
            seed = zlib.crc32(repr((self.namespace, weights_version)).encode())
            positions = np.arange(seed, seed + len(self.tokens), dtype=np.uint64)
            prefixes = _mix(positions * _ODD + self.tokens.view(np.uint64)).cumsum()
            self._digests[weights_version] = (prefixes >> np.uint64(32)).astype(np.uint32)
        return self._digests[weights_version]

    @cached_property
    def _digests(self) -> dict[str, NDArray[np.uint32]]:
        return {}


class Model:
    """A cache, and the kernels that run on it. Each head must take a multiple of four bytes."""

    def __init__(
        self,
        name: str,
        device: Device,
        num_pages: int,
        tier: Tier | None = None,
        layout: Layout = LAYOUT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.cache = cache = KVCache(
            num_pages, PAGE_SIZE, layout=layout, device=device, tier=tier, model="stand-in", clock=clock
        )
        assert cache.pool is not None
        self.layout = layout
        memory = cache.pool.memory
        self.witness = memory if isinstance(memory, Witness) else Witness(name, cache.pool.geometry)
        self.witness.watch(cache.ledger)
        self.stand_in = StandIn(device) if isinstance(device, CudaDevice) else None
        self.salts = []
        for layer, component in layout.planes:
            words = component.token_bytes // component.num_heads // 4
            names = [(layer, component.name, head, word) for head in component.heads for word in range(words)]
            self.salts.append(np.array([zlib.crc32(repr(name).encode()) for name in names], np.uint32))

    def acquired(self, job: Job, seq: Sequence, num_shared_tokens: int = 0) -> None:
        self.witness.allocated(job.name, seq.pages[num_shared_tokens // PAGE_SIZE :])
        if seq.cached_tokens > num_shared_tokens:
            self.witness.loading(job.name, seq.pages[num_shared_tokens // PAGE_SIZE : seq.cached_tokens // PAGE_SIZE])

    def num_leaked(self) -> int:
        """Empty the cache, and count the pages of every tier that do not come back."""
        self.cache.invalidate(self.cache.weights_version + "+")
        self.cache.poll()
        tiers: list[Any] = [self.cache, *filter(None, [self.cache.tier])]
        return sum(tier.num_pages - tier.stats().free for tier in tiers)


class Forward:
    """One pass: in every plane, it reads all the positions before `start`, and writes those up to `stop`."""

    def __init__(self, model: Model, job: Job, seq: Sequence, start: int, stop: int) -> None:
        self._story: Callable[[], list[str]] | None = None
        self._checks: list[Fence] = []  # on a GPU
        self._model, self._name, self._start = model, job.name, start
        self._digests = job.digests(model.cache.weights_version)[:stop, None]
        self._slots = seq.slots(start, stop)
        self._read = seq.pages[: -(-start // PAGE_SIZE)]
        self._written = seq.pages[start // PAGE_SIZE : -(-stop // PAGE_SIZE)]

    @property
    def story(self) -> Callable[[], list[str]] | None:
        """Set by the first read of wrong bytes."""
        for check in self._checks:  # asking brings back the verdict
            if check.error is not None:
                raise check.error
        return self._story

    def launch(self, layer: int | None = None) -> None:
        layout, stand_in = self._model.layout, self._model.stand_in
        kernel = self._kernel if stand_in is None else partial(self._queue_on_gpu, stand_in)
        for plane in range(len(layout.planes)) if layer is None else layout.planes_by_layer[layer]:
            where = layout.planes[plane]
            self._model.cache.launch(where.layer, where.component.name, partial(kernel, plane))

    def _kernel(self, plane: int, array: NDArray[Any]) -> None:
        witness, salt, start = self._model.witness, self._model.salts[plane], self._start
        pages = array.reshape(len(array), PAGE_SIZE, -1).view(np.uint32)
        expected = self._digests + salt
        if start:
            witness.kernel_access(self._name, plane, self._read, write=False)
            wrong = pages.take(self._read, axis=0).reshape(-1, len(salt))[:start] != expected[:start]
            if np.count_nonzero(wrong):
                self._found_wrong(witness.journal, plane, int(wrong.any(axis=1).argmax()))
        witness.kernel_access(self._name, plane, self._written, write=True)
        pages.reshape(-1, len(salt))[self._slots] = expected[start:]

    def _queue_on_gpu(self, stand_in: StandIn, plane: int, array: NDArray[Any]) -> None:
        witness, salt, start = self._model.witness, self._model.salts[plane], self._start
        so_far = Journal()  # by the time of the verdict, the pages may have moved on
        so_far.entries += witness.journal.entries
        pages = np.concatenate((self._read[: start // PAGE_SIZE], self._written))
        on_wrong = partial(self._found_wrong, so_far, plane)
        self._checks.append(stand_in.queue(array, salt, self._digests[:, 0], pages, start, on_wrong))
        witness.kernel_access(self._name, plane, self._written, write=True)

    def _found_wrong(self, journal: Journal, plane: int, position: int) -> None:
        if self._story is None:
            witness, page = self._model.witness, int(self._read[position // PAGE_SIZE])
            self._story = journal.storyteller(witness.reader(self._name), page, witness.plane_names[plane])
