"""A page is read, matched or stored before its write has succeeded."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import numpy as np

from hicache.lower import Lower
from hicache.prefetch import _Batch
from kvcache import Fence, Sequence
from kvcache.chain import Chain
from kvcache.fence import PolledFence
from kvcache.index import PrefixIndex
from kvcache.planes import Planes
from stress import Mutant, Sim, scenario
from stress.model import PAGE_BYTES, Forward
from stress.scenarios.read_before_ready import NO_INDEXER_WAIT, NO_LAYER_WAIT
from stress.scenarios.tiers.rig import Turn, Worker, disk_with, inside, job, nothing
from stress.sim.node import Node
from stress.sim.store import SimDiskTier

_commit, _commit_load, _read = Chain.commit, Chain.commit_load, Lower.read


def _store_and_commit(chain: Chain, num_whole: int, num_touched: int, after: Fence | None) -> None:
    if chain._store is not None:
        chain._store(chain.key, chain.pages[:num_whole])
    _commit(chain, num_whole, num_touched, after)


STORE_ON_COMMIT = Mutant(
    "store-on-commit",
    "The copy to the host starts as a commit is made, not once its kernels have succeeded.",
    lambda: inside(Sequence, "commit", Chain, "commit", _store_and_commit),
)


@scenario(
    name="offload-before-compute", mutants=[STORE_ON_COMMIT], report="https://github.com/vllm-project/vllm/pull/46278"
)
def offload_before_compute(sim: Sim) -> None:
    """Pages are copied to the host before their kernels have run, and a later request loads that copy."""
    worker = Worker(sim, num_pages=3, num_host_pages=4)
    worker.may_cancel(worker.submit(job("A", 1, 2)), chance=0.05)
    worker.serve(job("B", 3, 4))
    worker.serve(job("C", 1, 2))


class _Replayed(Turn):
    def launch(self, seq: Sequence, forward: Forward) -> None:
        self.worker.cache.wait_for_loads()
        self.worker.device.compute.launch(self.worker.captured(forward))


NO_GRAPH_WAIT = Mutant(
    "no-graph-wait",
    "A pass that reads every layer at once, as a replayed graph does, does not wait for the loads.",
    lambda: inside(Planes, "wait_for_loads", Planes, "_wait_for_load", nothing),
)


@scenario(
    name="read-before-load",
    mutants=[NO_INDEXER_WAIT, NO_LAYER_WAIT, NO_GRAPH_WAIT],
    report="https://github.com/sgl-project/sglang/pull/36743",
)
def read_before_load(sim: Sim) -> None:
    """A pass reads a prefix that is still arriving from the host, layer by layer or all layers at once."""
    worker = Worker(sim, num_pages=3, num_host_pages=2)
    worker.offload(job("first", 1, 2))
    worker.submit(job("A", 1, 2), _Replayed if sim.choose("the pass", ["by layer", "a graph"]) == "a graph" else Turn)
    worker.serve()


class _CommittedAhead(Turn):
    """Its scheduler commits the pages as it admits it, on a fence that stands for the pass to come."""

    _computed: Fence | None = None  # from its admission to its launch

    def admitted(self, seq: Sequence) -> None:
        if any(isinstance(turn, _CommittedAhead) and turn._computed is not None for turn in self.worker.turns):
            self.worker.count("admission before the twin's launch")
        self._computed = Fence()
        seq.commit(after=self._computed)
        super().admitted(seq)

    def launch(self, seq: Sequence, forward: Forward) -> None:
        computed, self._computed = self._computed, None
        forward.launch()
        if computed is not None:
            self.worker.process.when(self.worker.device.compute.record(), computed.succeed)
            self.worker.process.when(computed, self.worker.node.wake)

    def cancel(self) -> None:
        if self._computed is not None:
            self._computed.fail("cancelled before its launch")
        super().cancel()


def _publish_and_commit(chain: Chain, num_whole: int, num_touched: int, after: Fence | None) -> None:
    chain._store = None  # so that what goes wrong is the match, and not a copy to the host
    chain._publish(num_whole)
    _commit(chain, num_whole, num_touched, after)


MATCH_ON_COMMIT = Mutant(
    "match-on-commit",
    "Pages can be matched as soon as a commit is made, not once its fence has succeeded.",
    lambda: inside(Sequence, "commit", Chain, "commit", _publish_and_commit),
)


@scenario(
    name="published-before-computed",
    mutants=[MATCH_ON_COMMIT],
    report="https://github.com/vllm-project/vllm/pull/29387",
)
def published_before_computed(sim: Sim) -> None:
    """A request hits the pages of another in its own batch, which runs after it or is cancelled."""
    worker = Worker(sim, num_pages=4, num_host_pages=2)
    worker.may_cancel(worker.submit(job("A", 1), _CommittedAhead))
    worker.submit(job("B", 1), _CommittedAhead)
    worker.serve()


NO_PAGE_CHECKSUM = Mutant(
    "no-page-checksum",
    "The disk tier takes a page's record in the index as proof that the page is whole.",
    lambda: mock.patch("hicache.disk.pages.page_checksums", lambda keys, *where: np.zeros(len(keys), np.uint32)),
)


@scenario(name="torn-disk-read", mutants=[NO_PAGE_CHECKSUM], report="https://github.com/LMCache/LMCache/issues/207")
def torn_disk_read(sim: Sim) -> None:
    """A power cut leaves a page on the disk half written, and the restarted worker reads it."""
    with tempfile.TemporaryDirectory(prefix="kvfence-") as folder, ExitStack() as stack:

        def disk(node: Node) -> SimDiskTier:
            stack.close()  # a dead process has let go of the folder
            return stack.enter_context(closing(SimDiskTier(node, folder, 1 << 16)))

        worker = Worker(sim, num_pages=3, num_host_pages=4, disk=disk)
        sim.maybe("an early power cut", worker.process.crash, when=lambda: not worker.process.dead)
        worker.serve(job("A", 1, 2))
        worker.process.crash()
        # Pages are never synced, so any part of them may be lost, whatever the index says.
        written = (pages := Path(folder, "pages")).read_bytes()
        kept = sim.choose("the bytes that reached the disk", range(0, len(written) + 1, PAGE_BYTES // 2))
        pages.write_bytes(written[:kept].ljust(len(written), b"\0"))
        Worker(sim, num_pages=3, num_host_pages=4, disk=disk).serve(job("B", 1, 2))


def _commit_load_blindly(chain: Chain, num_pages: int, loaded: Fence) -> None:
    _commit_load(chain, num_pages, PolledFence(lambda: loaded.stopped))


def _read_blindly(lower: Lower, work: Callable[[], object], batch: _Batch) -> Fence:
    def read() -> None:
        work()
        batch.num_whole = batch.stop - batch.start

    return _read(lower, read, batch)


LOAD_ERROR_DROPPED = Mutant(
    "load-error-dropped",
    "A load from the host counts as good once it has stopped, even if it failed.",
    lambda: mock.patch.object(Chain, "commit_load", _commit_load_blindly),
)
FAILED_LOAD_KEPT = Mutant(
    "failed-load-kept",
    "A failed load fails its requests, but its pages can still be matched.",
    lambda: inside(PrefixIndex, "end_load", PrefixIndex, "_cut", nothing),
)
SHARED_LOAD_UNCHECKED = Mutant(
    "shared-load-unchecked",
    "A request that shares another's load does not fail with it.",
    lambda: mock.patch.object(PrefixIndex, "loading", lambda index, node: []),
)
READ_ERROR_DROPPED = Mutant(
    "read-error-dropped",
    "A read from the disk counts as whole once it has stopped.",
    lambda: mock.patch.object(Lower, "read", _read_blindly),
)


@scenario(
    name="failed-load-published",
    mutants=[LOAD_ERROR_DROPPED, FAILED_LOAD_KEPT, SHARED_LOAD_UNCHECKED, READ_ERROR_DROPPED],
    report="https://github.com/ai-dynamo/dynamo/issues/15079",
)
def failed_load_published(sim: Sim) -> None:
    """A read from the disk or a load from the host fails, and its pages are served all the same."""
    worker = Worker(sim, num_pages=4, num_host_pages=4, disk=disk_with(sim, job("first", 1, 2)))
    sim.allow("disk-read-error", "load-error", rate=0.2, at_most=1)
    worker.serve(job("A", 1, 2), job("B", 1, 2))
