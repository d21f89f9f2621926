"""A CUDA stream that executes copy plans, each with one launch of the kernel in `copy_plan.cu`."""

from collections import deque
from importlib.resources import files
from typing import Any

import numpy as np

from kvcache.checks import integer
from kvcache.cuda.gpu import Gpu
from kvcache.device import Memory
from kvcache.errors import InvalidArgument, InvalidState, OperationFailed, Unavailable
from kvcache.fence import Fence, PolledFence
from kvcache.geometry import Offsets
from kvcache.plan import CopyPlan

TILE_BYTES = 8192  # what a warp copies at a time
_BLOCK_WARPS = 16
_WARP_LANES = 32

# Only `close` shows that a stream's copies have stopped. Until then, dropping it must not free their buffers.
_OPEN: set["CudaStream"] = set()


def kernel_source() -> str:
    return files("kvcache.cuda").joinpath("copy_plan.cu").read_text()


class _CudaEvent(PolledFence):
    """`event.done` is false while a query gives an error, so after a fault on the device this stays pending."""

    __slots__ = ("_outcome", "event")

    def __init__(self, event: Any, outcome: BaseException | None) -> None:
        """`event` is None if it could not be recorded. CUDA would report such an event as done."""
        super().__init__(lambda: event is not None and event.done)
        self.event, self._outcome = event, outcome

    def _settle(self, error: BaseException | None = None) -> None:
        super()._settle(self._outcome)


class CudaStream:
    """The copies and events of a `kvcache.Stream`. It is not ordered with the default stream.

    A copy runs on at most `max_blocks` thread blocks, which leaves the other multiprocessors to the model.
    """

    def __init__(self, device: Gpu, max_blocks: int = 32) -> None:
        self._device, self._cuda = device, device.cupy.cuda
        self._max_blocks = integer(max_blocks, "max_blocks", low=1)
        self._kernel = device.cupy.RawKernel(kernel_source(), "copy_plan")
        try:
            with device.current():
                self._kernel.compile()
                self._stream = self._cuda.Stream(non_blocking=True)
        except (RuntimeError, self._cuda.compiler.CompileException) as error:
            raise Unavailable(f"CuPy could not load the copy kernel, which needs NVRTC ({error})") from error
        self._in_use: list[object] = []  # by work queued since the last recorded event
        self._in_flight: deque[tuple[Fence, list[object]]] = deque()
        _OPEN.add(self)

    def copy(self, plan: CopyPlan, src: Memory, dst: Memory) -> Fence:
        """Both memories must be mapped for this device. A plan that does not fit them fails, and moves no byte."""
        self._check_open()
        while self._in_flight and self._in_flight[0][0].stopped:
            self._in_flight.popleft()
        if not (_fits(plan.src, plan.length, src) and _fits(plan.dst, plan.length, dst)):
            return self._record(InvalidArgument("a fragment of this plan is outside its memory"))
        try:
            if plan.length.any():
                self._launch(plan, src, dst)
        except (RuntimeError, MemoryError) as error:
            return self._record(OperationFailed(f"the copy could not be launched: {error}"))
        return self._record(None)

    def record(self) -> Fence:
        self._check_open()
        return self._record(None)

    def wait(self, event: Fence) -> None:
        self._check_open()
        if not isinstance(event, _CudaEvent) or event.event is None:
            raise InvalidArgument("a stream can wait only for an event recorded on its own device")
        with self._device.current():
            self._stream.wait_event(event.event)

    def synchronize(self) -> None:
        """Block until the work queued so far has finished. Any thread may call it."""
        try:
            self._stream.synchronize()
        except RuntimeError as error:
            raise OperationFailed(f"GPU {self._device.index} failed, and its copies may not have stopped") from error

    def close(self) -> None:
        """Finish the queued work, and let go of what it used."""
        self.synchronize()
        self._in_use.clear()
        self._in_flight.clear()
        _OPEN.discard(self)

    def _check_open(self) -> None:
        if self not in _OPEN:
            raise InvalidState("this stream is closed")

    def _launch(self, plan: CopyPlan, src: Memory, dst: Memory) -> None:
        count, runtime = len(plan.length), self._device.runtime
        table_bytes = 4 * count * 8
        with self._device.current(), self._stream:
            # An upload from pageable memory could block. Both buffers come from CuPy's pools, which hand them out
            # again as soon as they are dropped, so they are held from before the upload until after the kernel.
            staged, uploaded = self._cuda.alloc_pinned_memory(table_bytes), self._cuda.alloc(table_bytes)
            self._in_use += staged, uploaded, src, dst
            table = np.frombuffer(staged, np.int64, 4 * count).reshape(4, count)
            table[0], table[1], table[2] = plan
            np.cumsum(-(-table[2] // TILE_BYTES), out=table[3])
            runtime.memcpyAsync(uploaded.ptr, staged.ptr, table_bytes, runtime.memcpyHostToDevice, self._stream.ptr)
            num_blocks = min(-(-int(table[3, -1]) // _BLOCK_WARPS), self._max_blocks)
            arguments = map(np.int64, (src.address, dst.address, uploaded.ptr, count, TILE_BYTES))
            self._kernel((num_blocks,), (_BLOCK_WARPS * _WARP_LANES,), tuple(arguments))

    def _record(self, outcome: BaseException | None) -> Fence:
        try:
            with self._device.current():
                event = self._stream.record(self._cuda.Event(disable_timing=True))
        except RuntimeError:
            return _CudaEvent(None, outcome)  # the work may be running, and nothing will say when it stops
        fence = _CudaEvent(event, outcome)
        if self._in_use:
            self._in_flight.append((fence, self._in_use))
            self._in_use = []
        return fence


def _fits(offsets: Offsets, lengths: Offsets, memory: Memory) -> bool:
    if offsets.shape != lengths.shape:
        return False
    return bool(((offsets >= 0) & (lengths >= 0) & (lengths <= memory.array.nbytes - offsets)).all())
