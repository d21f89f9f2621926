"""Prefill workers in child processes that a test can kill or freeze, and KV that says which request it belongs to."""

import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvcache import KVCache, Layout
from kvcache.host import HostDevice
from kvfence import Network, PrefillWorker, Timeouts

NUM_LAYERS = 8
PAGE_SIZE = 4
PATIENCE_S = 120
_SEED_SHIFT = 32


@dataclass(frozen=True)
class Setup:
    link: str
    fragment_bytes: int  # of one page in one plane
    timeouts: Timeouts

    def cache(self, num_pages, device):
        layout = Layout.mha(NUM_LAYERS, 1, self.fragment_bytes // PAGE_SIZE, "uint8")
        return KVCache(num_pages, PAGE_SIZE, layout=layout, device=device)

    def network(self, rdma_devices):
        return Network(links=[self.link], rdma_devices=rdma_devices)


def prompt(seed, num_pages):
    return np.full(num_pages * PAGE_SIZE, seed)


def planes(cache):
    """Each plane as 64-bit words, with a row for each page."""
    arrays = (cache.array(layer, component.name) for layer, component in cache.layout.planes)
    return [array.reshape(len(array), -1).view(np.uint64) for array in arrays]


def _contents(cache, pages, seed):
    """Every word holds the seed and its own position in the request."""
    for n, plane in enumerate(planes(cache)):
        count = len(pages) * plane.shape[1]
        first = (seed << _SEED_SHIFT) + n * count
        yield plane, np.arange(first, first + count, dtype=np.uint64).reshape(len(pages), -1)


def fill(cache, pages, seed):
    for plane, words in _contents(cache, pages, seed):
        plane[pages] = words


def fraction_filled(cache, pages, seed):
    counts = [(np.count_nonzero(plane[pages] == words), words.size) for plane, words in _contents(cache, pages, seed)]
    return sum(right for right, _ in counts) / sum(size for _, size in counts)


def seed_of(word):
    return int(word) >> _SEED_SHIFT


def until(condition, what, between=lambda: time.sleep(0.001)):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        between()


class _Engine:
    """The commands that a child takes. It has one job at a time."""

    def __init__(self, worker):
        self._worker = worker

    def address(self):
        return self._worker.address

    def compute(self, seed, num_pages):
        self._job = self._worker.begin(str(seed), prompt(seed, num_pages))
        fill(self._worker.cache, self._job.seq.pages, seed)

    def send(self, layers):
        for layer in layers:
            self._job.send(layer=layer)

    def finish(self):
        self._job.finish()

    def is_idle(self):
        """Its writes have stopped, and all its pages are back."""
        pages = self._worker.cache.stats()
        return self._job.fence.stopped and not (self._worker.stats().open or pages.held or pages.draining)


def _serve(pipe, setup, num_pages, rdma_devices):
    # A copy that had every processor would be over before the test could see it start.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with (
        HostDevice() as device,
        PrefillWorker(setup.cache(num_pages, device), setup.network(rdma_devices), timeouts=setup.timeouts) as worker,
    ):
        engine = _Engine(worker)
        while True:
            worker.poll()
            if pipe.poll(0.003):
                try:
                    command, arguments, wants_answer = pipe.recv()
                except EOFError:
                    return
                answer = getattr(engine, command)(*arguments)
                if wants_answer:
                    pipe.send(answer)


class PrefillProcess:
    def __init__(self, setup, num_pages, rdma_devices):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, f"transport.links.{setup.link}"])
        self._pipe, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=_serve, args=(theirs, setup, num_pages, rdma_devices), daemon=True)
            self._process.start()
        self.address = self.ask("address")

    @property
    def exitcode(self):
        return self._process.exitcode

    def tell(self, command, *arguments):
        self._pipe.send((command, arguments, False))

    def ask(self, command, *arguments):
        self._pipe.send((command, arguments, True))
        assert self._pipe.poll(PATIENCE_S), f"the prefill process did not answer {command}"
        return self._pipe.recv()

    def is_frozen(self):
        """The kernel says that every thread has stopped."""
        try:
            tasks = list(Path(f"/proc/{self._process.pid}/task").iterdir())
            return {(task / "stat").read_text().rpartition(")")[2].split()[0] for task in tasks} == {"T"}
        except (FileNotFoundError, ProcessLookupError):  # a thread ended between the listing and the reading
            return False

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        until(self.is_frozen, "every thread has stopped")

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        """Returns at once: it is for the decode worker to find out when the process has gone."""
        self._process.kill()

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()
