"""The fence for a point on CUDA streams."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvcache.cuda.gpu import Gpu
from kvcache.errors import InvalidArgument, OperationFailed
from kvcache.fence import Fence, PolledFence

_SETTLING = threading.RLock()


class CudaEvent(PolledFence):
    """Its CUDA events are its own, and are recorded once, so no wait or query can ever see later work.

    `marks` is None if they could not be recorded: CUDA would report such an event as done. A query that gives an
    error says "not done", so after a fault on the device the fence stays pending.
    """

    __slots__ = ("_on_success", "_outcome", "marks", "origin", "serial")

    def __init__(
        self,
        device: Gpu,
        marks: Sequence[Any] | None,
        origin: object,
        serial: int,
        outcome: BaseException | None,
        on_success: Callable[[], object] | None,
    ) -> None:
        """Of two events with one `origin`, that with the higher `serial` also stands for the other."""
        super().__init__(partial(_reached, device, marks))
        self.marks, self.origin, self.serial = marks, origin, serial
        self._outcome, self._on_success = outcome, on_success

    def hold_back(self, stream: Any) -> None:
        for mark in self.marks or ():
            stream.wait_event(mark)

    def _settle(self, error: BaseException | None = None) -> None:
        with _SETTLING:  # two threads may see the end at once
            on_success, self._on_success = self._on_success, None
            if on_success is not None and self._outcome is None:
                on_success()
            super()._settle(self._outcome)


def recorded(event: Fence) -> CudaEvent:
    if not isinstance(event, CudaEvent):
        raise InvalidArgument("a stream can wait only for an event recorded on its own device")
    if event.marks is None:
        raise OperationFailed("the GPU could not record this event, so nothing can be ordered after it")
    return event


def _reached(device: Gpu, marks: Sequence[Any] | None) -> bool:
    with device.beside_capture():
        return marks is not None and all(mark.done for mark in marks)
