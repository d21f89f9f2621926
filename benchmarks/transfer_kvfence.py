"""kvfence's ends for transfer.py: the public workers, timed until the request is `ready`."""

import itertools
import time

import numpy as np
from transfer_ends import NUM_LAYERS, End

from kvcache import CudaDevice, HostDevice, KVCache, Layout
from kvfence import DecodeWorker, Network, PrefillWorker

HEAD_DIM = 128
SHAPES = {4: (16, 1), 32: (16, 8), 128: (64, 8)}  # by a fragment's KiB: tokens in a page, and bf16 KV heads
WAIT_S = 0.01
FORWARD_PASS_S = 0.003  # a grant that takes longer than this to arrive counts against kvfence


class Kvfence(End):
    def __init__(self, work, sender, exchange, link):
        self._network = Network(links=[link])
        self._device = CudaDevice() if link == "cuda-ipc" else HostDevice()
        if link == "cuda-ipc":
            self.xp, self.synchronize = self._device.gpu.cupy, self._device.gpu.runtime.deviceSynchronize
        self._request_ids = map(str, itertools.count())
        super().__init__(work, sender, exchange)

    def allocate(self):
        page_size, num_heads = SHAPES[self.work.fragment_bytes >> 10]
        layout = Layout.mha(NUM_LAYERS, num_heads, HEAD_DIM, "bf16")
        self._cache = KVCache(self.work.plane_rows - 1, page_size, layout=layout, device=self._device)
        # Other requests keep the odd pages. The last page to be freed is the first to be handed out.
        fillers = {int(seq.pages[0]): seq for seq in (self._cache.acquire([0]) for _ in range(self._cache.num_pages))}
        for page in self.work.pages(self.sender, self.work.num_pages)[::-1].tolist():
            fillers[page].release()
        return self._cache.pool.memory.array

    def open(self, exchange):
        self._worker = (PrefillWorker if self.sender else DecodeWorker)(self._cache, self._network)
        self._prefill = exchange(self._worker.address if self.sender else None)

    def prepare(self, num_pages):
        self._request_id = next(self._request_ids)
        self._tokens = np.arange(num_pages * self._cache.page_size)
        self._request = None

    def agree_on_pages(self):
        """In serving, the grant travels while prefill computes."""
        self._request = self._begin()
        until = time.monotonic() + FORWARD_PASS_S
        while time.monotonic() < until:
            self._worker.poll(FORWARD_PASS_S)

    def send(self):
        job = self._request or self._begin()
        job.finish()
        self._await(job)

    def receive(self):
        self._request = self._request or self._begin()
        self._await(self._request)

    def reset(self):
        if not self.sender:
            self._pages = self._request.seq.pages
            self._request.seq.release()
        if not np.array_equal(self._pages, self.work.pages(self.sender, len(self._tokens) // self._cache.page_size)):
            raise RuntimeError("the request did not get the scattered pages that the other contenders use")
        self._cache.invalidate(self._cache.weights_version)  # or the next request would be a hit

    def _begin(self):
        if not self.sender:
            return self._worker.receive(self._request_id, self._tokens, self._prefill)
        job = self._worker.begin(self._request_id, self._tokens)
        self._pages = job.seq.pages
        return job

    def _await(self, request):
        while not self._worker.poll(WAIT_S):
            pass
        if request.error is not None:
            raise request.error
