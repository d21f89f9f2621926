"""The content checker: a stand-in model whose KV says whose it is, and that compares everything it reads."""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hicache import HostTier
from kvcache import CudaDevice, Device, Fence, KVCache, Layout, Ledger, Pool, Sequence
from stress.check.actor import Actor
from stress.check.findings import Finding, Findings
from stress.check.observer import Observer
from stress.check.witness import Witness
from stress.cuda_kernels import StandIn
from stress.workload import Request

if TYPE_CHECKING:
    from stress.sanitizer import Sanitizer

LAYOUT = Layout.mla(num_layers=2, latent_dim=1, indexer_dim=1, dtype="fp32")
PAGE_SIZE = 64
PAGE_BYTES = PAGE_SIZE * LAYOUT.token_bytes
_ODD = np.uint64(0x9E3779B97F4A7C15)


@cache
def _weights(num_bits: int) -> NDArray[np.uint64]:
    """An odd random number for each position below 2**num_bits. Each table begins with the shorter ones."""
    values = np.arange(1, 1 + (1 << num_bits), dtype=np.uint64)
    for _ in range(3):
        values *= _ODD
        values ^= values >> np.uint64(32)
    return values | np.uint64(1)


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
            terms = self.tokens.view(np.uint64) + np.uint64((seed + 1) * int(_ODD) % 2**64)
            terms *= _weights(len(terms).bit_length())[: len(terms)]
            prefixes = np.add.accumulate(terms, out=terms)
            prefixes >>= np.uint64(32)
            self._digests[weights_version] = prefixes.astype(np.uint32)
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
        tier: HostTier | None = None,
        layout: Layout = LAYOUT,
        clock: Callable[[], float] = time.monotonic,
        **options: Any,
    ) -> None:
        """`options` are the cache's."""
        self.cache = cache = KVCache(
            num_pages, PAGE_SIZE, layout=layout, device=device, tier=tier, model="stand-in", clock=clock, **options
        )
        assert cache.pool is not None
        self.name, self.layout = name, layout
        self.sanitizer: Sanitizer | None = options.get("sanitizer")
        self._witnesses: list[Witness] = []
        self.witness = self._watch(cache.pool, cache.ledger, "pool", Observer(clock))
        if tier is not None:
            self._watch(tier._pool, tier._allocator.ledger, "host pool", self.witness.observer)
        self.stand_in = StandIn(device) if isinstance(device, CudaDevice) else None
        self.salts = []
        for layer, component in layout.planes:
            words = component.token_bytes // component.num_heads // 4
            names = [(layer, component.name, head, word) for head in component.heads for word in range(words)]
            self.salts.append(np.array([zlib.crc32(repr(name).encode()) for name in names], np.uint32))

    @contextmanager
    def admitting(self, job: Job) -> Iterator[None]:
        """Around a call that allocates the job's pages, so that they, and its loads and grants, bear the job's name."""
        self.witness.admitting = job.name
        try:
            with self.sanitizer.request(job.name) if self.sanitizer else nullcontext():
                yield
        finally:
            self.witness.admitting = None

    def acquire(self, job: Job, **options: Any) -> Sequence:
        shared = self.cache.match(job.prompt, job.namespace).hits["device"]
        with self.admitting(job):
            seq = self.cache.acquire(job.prompt, job.namespace, **options)
        self.acquired(job, seq, min(shared, seq.cached_tokens))
        return seq

    def acquired(self, job: Job, seq: Sequence, num_shared_tokens: int) -> None:
        """Note the load, if the acquisition began one."""
        if seq.cached_tokens > num_shared_tokens:
            self.witness.loading(job.name, seq.pages[num_shared_tokens // PAGE_SIZE : seq.cached_tokens // PAGE_SIZE])

    def leaks(self) -> Findings:
        """Empty the cache, and find the pages of every tier that do not come back."""
        self.cache.invalidate(self.cache.weights_version + "+")
        self.cache.poll()
        found = Findings()
        for witness in self._witnesses:
            found.add(witness.leaks())
        return found

    def _watch(self, pool: Pool, ledger: Ledger, kind: str, observer: Observer) -> Witness:
        name, memory = f"{self.name}'s {kind}", pool.memory
        witness = memory if isinstance(memory, Witness) else Witness(observer, self.name, name, pool.geometry)
        witness.watch(ledger)
        self._witnesses.append(witness)
        return witness


class Forward:
    """One pass: in every plane, it reads all the positions before `start`, and writes those up to `stop`."""

    def __init__(self, model: Model, job: Job, seq: Sequence, start: int, stop: int) -> None:
        self._wrong: Callable[[], Finding] | None = None
        self._checks: list[Fence] = []  # on a GPU
        self._model, self._name, self._start = model, job.name, start
        self._digests = job.digests(model.cache.weights_version)[:stop, None]
        self._slots = seq.slots(start, stop)
        self._read = seq.pages[: -(-start // PAGE_SIZE)]
        self._written = seq.pages[start // PAGE_SIZE : -(-stop // PAGE_SIZE)]

    @property
    def wrong(self) -> Callable[[], Finding] | None:
        """Set by the first read of wrong bytes. Call it for the explanation."""
        for check in self._checks:  # asking brings back the verdict
            if check.error is not None:
                raise check.error
        return self._wrong

    def launch(self, layer: int | None = None) -> None:
        layout, stand_in = self._model.layout, self._model.stand_in
        kernel = self._kernel if stand_in is None else partial(self._queue_on_gpu, stand_in)
        for plane in range(len(layout.planes)) if layer is None else layout.planes_by_layer[layer]:
            where = layout.planes[plane]
            actor = self._model.witness.observer.actor(f"{self._model.name}'s compute stream", self._name)
            self._model.cache.launch(where.layer, where.component.name, partial(kernel, actor, plane))
            if (sanitizer := self._model.sanitizer) is not None:
                sanitizer.declare(where.layer, where.component.name, reads=self._read, writes=self._written)

    def _kernel(self, actor: Actor, plane: int, array: NDArray[Any]) -> None:
        witness, salt, start = self._model.witness, self._model.salts[plane], self._start
        pages = array.reshape(len(array), PAGE_SIZE, -1).view(np.uint32)
        if start:
            reader = witness.kernel_access(actor, plane, self._read, write=False)
            found = pages.take(self._read, axis=0).reshape(-1, len(salt))[:start]
            found -= salt
            wrong = found != self._digests[:start]
            if np.count_nonzero(wrong):
                self._found_wrong(witness.snapshot(), reader, plane, int(wrong.any(axis=1).argmax()))
        witness.kernel_access(actor, plane, self._written, write=True)
        pages.reshape(-1, len(salt))[self._slots] = self._digests[start:] + salt

    def _queue_on_gpu(self, stand_in: StandIn, actor: Actor, plane: int, array: NDArray[Any]) -> None:
        witness, salt, start = self._model.witness, self._model.salts[plane], self._start
        pages = np.concatenate((self._read[: start // PAGE_SIZE], self._written))
        on_wrong = partial(self._found_wrong, witness.snapshot(), actor, plane)  # by the verdict, pages may move on
        self._checks.append(stand_in.queue(array, salt, self._digests[:, 0], pages, start, on_wrong))
        witness.kernel_access(actor, plane, self._written, write=True)

    def _found_wrong(
        self, explain: Callable[[Actor, int, int], Finding], reader: Actor, plane: int, position: int
    ) -> None:
        self._wrong = self._wrong or partial(explain, reader, int(self._read[position // PAGE_SIZE]), plane)
