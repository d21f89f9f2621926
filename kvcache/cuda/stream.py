"""A `kvcache.Stream` on CUDA."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvcache.cuda.event import CudaEvent, recorded
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.kernels import ENGINE_BYTES, Kernels, Launch
from kvcache.cuda.staging import Staging, Table
from kvcache.device import Memory
from kvcache.errors import InvalidArgument, InvalidState, OperationFailed
from kvcache.fence import Fence
from kvcache.geometry import Offsets
from kvcache.plan import CopyPlan

log = logging.getLogger("kvfence")

# Only `close` shows that a stream's copies have stopped. Until then, dropping it must not free their buffers.
_OPEN: set["CudaStream"] = set()


class CudaStream:
    """One thread queues its work. It is not ordered with the default stream.

    A copy runs on at most `max_blocks` thread blocks, which leaves the other multiprocessors to the model. Between
    host and GPU, a plan whose fragments average `engine_bytes` or more goes to the copy engine instead.
    Work that cannot be queued fails, once any part of it that was queued has stopped.
    """

    def __init__(
        self, device: Gpu, max_blocks: int = 32, engine_bytes: int = ENGINE_BYTES, urgent: bool = False
    ) -> None:
        self._device, self._cuda = device, device.cupy.cuda
        self._kernels = Kernels(device, max_blocks, engine_bytes)
        self._staging = Staging(device)
        with device.current():
            self._stream = self._open(urgent)
        self._serial = 0
        self._fault_logged = False
        self._kernel_error: BaseException | None = None
        self._in_use: list[Table | Memory] = []  # by work that no recorded event covers yet
        self._in_flight: deque[tuple[Fence, list[Table | Memory]]] = deque()
        _OPEN.add(self)

    def launch(self, kernel: Callable[[], object]) -> Fence:
        with self._queueing():
            try:
                kernel()
            except Exception as error:
                log.exception("a kernel on GPU %d failed", self._device.index)
                self._kernel_error = self._kernel_error or error
            return self._keep_until(self._record())

    def copy(self, plan: CopyPlan, src: Memory, dst: Memory) -> Fence:
        """Both memories must be mapped for this device. A plan that does not fit them fails, and moves no byte."""
        return self.copy_each([plan], src, dst)[0]

    def copy_each(self, plans: Sequence[CopyPlan], src: Memory, dst: Memory) -> list[Fence]:
        """The plans share one check and one upload, which leaves a launch and an event for each."""
        if not plans:
            return []
        with self._queueing():
            self._in_use += src, dst
            try:
                rows, launches = self._kernels.copies(plans, src, dst)
                address = self._upload(rows).address
            except (InvalidArgument, RuntimeError) as error:
                if len(plans) > 1:  # each failure is its own
                    return [self.copy(plan, src, dst) for plan in plans]
                return [self._keep_until(self._record(_failure(error)))]
            events = [self._record(_attempt(launch, address)) for launch in launches]
            self._keep_until(events[-1])
            return [*events]

    def checksum(self, memory: Memory, offsets: Offsets, lengths: Offsets, out: list[int]) -> Fence:
        """`out` gets the number when the fence is first seen to have succeeded."""
        with self._queueing():
            self._in_use.append(memory)
            try:
                rows, launch = self._kernels.checksum(memory, offsets, lengths)
            except InvalidArgument as error:
                return self._keep_until(self._record(error))
            return self.reduce(rows, launch, out.append)

    def reduce(self, rows: Sequence[Offsets], launch: Launch, on_result: Callable[[int], object]) -> Fence:
        """Launch a kernel on a table of these rows, and bring back the table's first word, with no synchronization."""
        with self._queueing():
            try:
                table = self._upload(rows)
                launch(table.address)
                self._move(table.host_address, table.address, table.words.itemsize)
            except RuntimeError as error:
                return self._keep_until(self._record(_failure(error)))
            # The table is released only after this event has been seen to stop, so the word is still there.
            return self._keep_until(self._record(on_success=lambda: on_result(int(table.words[0]))))

    def record(self) -> Fence:
        with self._device.current():
            return self._record()

    def wait(self, event: Fence) -> None:
        self._check_open()
        with self._device.current():
            recorded(event).hold_back(self._stream)

    def synchronize(self) -> None:
        """Block until the work queued so far has finished. Any thread may call it."""
        try:
            with self._device.current():
                for stream in self._all():
                    stream.synchronize()
        except RuntimeError as error:
            raise OperationFailed(f"GPU {self._device.index} failed, and its copies may not have stopped") from error

    def close(self) -> None:
        """Finish the queued work, and let go of what it used."""
        self.synchronize()
        self._retire()
        self._in_use.clear()
        self._staging.close()
        _OPEN.discard(self)

    def _open(self, urgent: bool) -> Any:
        return self._cuda.Stream(non_blocking=True, priority=-1 if urgent else 0)

    def _target(self) -> Any:
        """The CuPy stream that takes new work."""
        return self._stream

    def _all(self) -> Sequence[Any]:
        """The CuPy streams that may hold earlier work."""
        return (self._stream,)

    def _check_open(self) -> None:
        if self not in _OPEN:
            raise InvalidState("this stream is closed")

    @contextmanager
    def _queueing(self) -> Iterator[None]:
        self._check_open()
        with self._device.current(), self._target():
            self._retire()
            yield

    def _upload(self, rows: Sequence[Offsets]) -> Table:
        table = self._staging.take(sum(map(len, rows)))
        self._in_use.append(table)
        np.concatenate(rows, out=table.words)
        if len(table.words):
            self._move(table.address, table.host_address, table.words.nbytes)
        return table

    def _move(self, dst: int, src: int, num_bytes: int) -> None:
        runtime = self._device.runtime
        runtime.memcpyAsync(dst, src, num_bytes, runtime.memcpyDefault, self._cuda.get_current_stream().ptr)

    def _record(self, error: BaseException | None = None, on_success: Callable[[], object] | None = None) -> CudaEvent:
        try:
            marks = [stream.record(self._cuda.Event(disable_timing=True)) for stream in self._all()]
        except RuntimeError as cause:
            marks = None  # the work may be running, and nothing will say when it stops
            if not self._fault_logged:  # after a fault, every record fails
                self._fault_logged = True
                log.error("GPU %d cannot record an event, so pages drain for good: %s", self._device.index, cause)
        self._serial += 1
        return CudaEvent(self._device, marks, self, self._serial, self._kernel_error or error, on_success)

    def _keep_until(self, event: CudaEvent) -> Fence:
        """Every call that queues work ends here, with its last event."""
        if event.marks is not None and self._in_use:
            self._in_flight.append((event, self._in_use))
            self._in_use = []
        return event

    def _retire(self) -> None:
        while self._in_flight and self._in_flight[0][0].stopped:
            for used in self._in_flight.popleft()[1]:
                if isinstance(used, Table):
                    used.release()


def _attempt(launch: Launch, table: int) -> BaseException | None:
    try:
        launch(table)
    except RuntimeError as error:
        return _failure(error)
    return None


def _failure(error: Exception) -> Exception:
    return error if isinstance(error, InvalidArgument) else OperationFailed(f"the work could not be launched: {error}")
