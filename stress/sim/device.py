"""A simulated device. Its copies start and finish separately, so they tear, and read their source as they run."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from kvcache import CopyPlan, Fence, Geometry, InvalidArgument, Memory, OperationFailed
from kvcache.geometry import Offsets
from kvcache.plan import execute
from stress.order import NO_CLOCK, Actor, Clock, Operation, join
from stress.sim.memory import SimMemory
from stress.sim.world import Completion, Node, World

_LAUNCH_S = 50e-6
_KERNEL_S = 2e-3
_COPY_S = 1e-3

# Work yields how long its next part takes, and returns its error.
_Work = Callable[[Operation], Generator[float, None, BaseException | None]]


def tear(world: World, plan: CopyPlan) -> tuple[CopyPlan, CopyPlan]:
    """The part of a plan that lands first, and the rest. Fragments are unordered, so either end may be first."""
    how = world.choose(6)
    cut = len(plan.length) * (how % 3) // 2
    front, back = (CopyPlan(*(side[part] for side in plan)) for part in (slice(cut), slice(cut, None)))
    return (front, back) if how < 3 else (back, front)


class SimStream:
    def __init__(self, node: Node, name: str) -> None:
        self._node, self._world = node, node.world
        self._name = f"{node.name}'s {name} stream"
        self._fault = f"{name}-error"
        self._queue: deque[tuple[_Work | Completion, Clock, Completion]] = deque()
        self._clock = NO_CLOCK
        self._kernel_error: BaseException | None = None
        self._last = Completion(node)
        self._last.complete(NO_CLOCK)

    def launch(self, kernel: Callable[[], object]) -> Fence:
        def work(op: Operation) -> Generator[float, None, None]:
            yield _KERNEL_S
            self._world.kernel = op
            try:
                kernel()
            except Exception as error:
                self._kernel_error = self._kernel_error or error
            self._world.kernel = None

        return self._queue_work(work)

    def copy(self, plan: CopyPlan, src: Memory, dst: Memory) -> Fence:
        source, destination = cast(SimMemory, src), cast(SimMemory, dst)

        def work(op: Operation) -> Generator[float, None, BaseException | None]:
            fails = self._world.faults.fires(self._fault)
            for part, duration_s in zip(tear(self._world, plan), (_LAUNCH_S, _COPY_S), strict=True):
                yield duration_s
                if len(part.length):
                    op.actor.request = destination.owner_at(part.dst)
                    source.touch(op, part.src, part.length, write=False)
                    destination.touch(op, part.dst, part.length, write=True)
                    execute(part, source.array, destination.array)
                if fails:
                    return OperationFailed("the copy failed (injected)")
            return None

        return self._queue_work(work)

    def copy_each(self, plans: Sequence[CopyPlan], src: Memory, dst: Memory) -> list[Fence]:
        return [self.copy(plan, src, dst) for plan in plans]

    def checksum(self, memory: Memory, offsets: Offsets, lengths: Offsets, out: list[int]) -> Fence:
        def work(op: Operation) -> Generator[float, None, None]:
            yield _COPY_S
            cast(SimMemory, memory).touch(op, offsets, lengths, write=False)
            out.append(zlib.crc32(gather(memory, offsets, lengths).data))

        return self._queue_work(work)

    def record(self) -> Fence:
        return self._last

    def wait(self, event: Fence) -> None:
        if not isinstance(event, Completion):
            raise InvalidArgument("a stream can wait only for an event recorded on its own device")
        self._queue_work(event)

    def _queue_work(self, work: _Work | Completion) -> Fence:
        self._last = event = Completion(self._node)
        self._queue.append((work, self._node.known, event))
        if len(self._queue) == 1:
            self._start()
        return event

    def _start(self) -> None:
        while self._queue:
            work, known, _ = self._queue[0]
            known = join(self._clock, known)
            if not isinstance(work, Completion):
                op = self._world.checker.begin(Actor(self._name), known)
                self._advance(op, work(op))
                return
            if work.clock is None:
                work.waiters.append(self._start)
                return
            self._finish(join(known, work.clock), None)

    def _advance(self, op: Operation, parts: Generator[float, None, BaseException | None]) -> None:
        try:
            self._node.at(self._world.jittered(next(parts)), lambda: self._advance(op, parts))
        except StopIteration as end:
            self._finish(self._world.checker.end(op), end.value)
            self._start()

    def _finish(self, clock: Clock, error: BaseException | None) -> None:
        self._clock = clock
        self._queue.popleft()[2].complete(clock, self._kernel_error or error)


def gather(memory: Memory, offsets: Offsets, lengths: Offsets) -> NDArray[np.uint8]:
    """The fragments' bytes, end to end."""
    packed = np.empty(lengths.sum(), np.uint8)
    execute(CopyPlan(offsets, lengths.cumsum() - lengths, lengths), memory.array, packed)
    return packed


class SimDevice:
    def __init__(self, node: Node, cell_bytes: int | None = None) -> None:
        """Ranks that write different heads of one page need `cell_bytes` as small as a head."""
        self._node, self._cell_bytes = node, cell_bytes
        self.compute = SimStream(node, "compute")
        self.load = SimStream(node, "load")
        self.write_back = SimStream(node, "write-back")

    def allocate(self, geometry: Geometry) -> SimMemory:
        return SimMemory(self._node, f"{self._node.name}'s", geometry, self._cell_bytes)

    def allocate_host(self, geometry: Geometry) -> SimMemory:
        return SimMemory(self._node, f"{self._node.name}'s host", geometry, self._cell_bytes)

    def order_caller(self, arrays: bool = False) -> None:
        event = self.compute.record()
        self._node.world.run(float("inf"), lambda: event.stopped)
