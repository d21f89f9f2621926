"""The compute stream, which on a GPU is the engine's own: whichever is current at each call."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvcache.cuda.event import CudaEvent, recorded
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.stream import CudaStream
from kvcache.errors import InvalidState
from kvcache.fence import Fence

_CAPTURE_IMPLICIT = 906  # cudaErrorStreamCaptureImplicit


@dataclass
class _EngineStream:
    stream: Any
    num_waits: int = 0  # how many of the compute stream's waits it has been given


@dataclass(frozen=True)
class _Handle:
    """A raw stream, in the protocol by which CuPy takes one."""

    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class ComputeStream(CudaStream):
    """An engine may run its forward pass on one stream and its scheduler on another, or fork in mid-layer.

    So every stream that has been current at a call is remembered. An event covers all of them, and each is given
    every earlier wait when it is next current. The order of the engine's own work among them is left to it.
    torch never destroys its streams. One that is wrapped as an `ExternalStream` must outlive the device.
    """

    def __init__(self, device: Gpu) -> None:
        super().__init__(device)
        self._known: dict[int, _EngineStream] = {}
        self._awaited: dict[object, CudaEvent] = {}  # the latest from each stream, which stands for its earlier ones
        self._num_waits = 0

    def record(self) -> Fence:
        with self._device.current():
            self._adopt()
            self._refuse_capture(self._all())
            return self._record()

    def wait(self, event: Fence) -> None:
        self._check_open()
        event = recorded(event)
        with self._device.current():
            current = self._adopt()
            self._await(event)
            self._catch_up(current)

    def order_caller(self, arrays: bool) -> None:
        with self._device.current():
            self._catch_up(self._adopt(arrays))

    def _open(self, urgent: bool) -> Any:
        return self._cuda.Stream.null

    def _target(self) -> Any:
        self._catch_up(current := self._adopt())
        self._refuse_capture(self._all())
        return current[0].stream

    def _all(self) -> Sequence[Any]:
        return [each.stream for each in list(self._known.values())]  # a copy, since any thread may synchronize

    def _keep_until(self, event: CudaEvent) -> Fence:
        if event.marks is not None:  # work queued through this object keeps its order across a switch of streams
            self._await(event)
        return super()._keep_until(event)

    def _adopt(self, arrays: bool = False) -> list[_EngineStream]:
        """torch's current stream, and then CuPy's if the caller has chosen one or is about to use it."""
        torch = sys.modules.get("torch")  # until torch has started on CUDA, its stream can only be the default
        started = torch is not None and torch.cuda.is_initialized()
        pointer = torch.cuda.current_stream(self._device.index).cuda_stream if torch and started else 0
        current = [self._known.get(pointer) or _EngineStream(self._cuda.Stream.from_external(_Handle(pointer)))]
        of_cupy = self._cuda.get_current_stream()
        if of_cupy.ptr != pointer and (of_cupy.ptr or arrays):
            current.append(self._known.get(of_cupy.ptr) or _EngineStream(of_cupy))
        self._refuse_capture([each.stream for each in current])
        for each in current:
            self._known[each.stream.ptr] = each
        return current

    def _await(self, event: CudaEvent) -> None:
        if (latest := self._awaited.get(event.origin)) is None or latest.serial < event.serial:
            self._awaited[event.origin] = event
            self._num_waits += 1

    def _catch_up(self, current: list[_EngineStream]) -> None:
        for each in current:
            if each.num_waits < self._num_waits:
                for event in self._awaited.values():
                    event.hold_back(each.stream)
                each.num_waits = self._num_waits

    def _refuse_capture(self, streams: Sequence[Any]) -> None:
        if any(map(_is_capturing, streams)):
            raise InvalidState(
                "the engine's stream is capturing a CUDA graph, whose replays would skip the cache's waits and events. "
                "Take the tensors before capture, call wait_for_loads() before each replay, and commit after it"
            )


def _is_capturing(stream: Any) -> bool:
    try:
        return bool(stream.is_capturing())
    except RuntimeError as error:
        # CuPy's error for a spoiled capture has no status. Any other is a fault, after which no event completes.
        return getattr(error, "status", None) in (None, _CAPTURE_IMPLICIT)
