"""Virtual time, and the processes that live in it. No threads, no wall clock, no unordered iteration."""

import heapq
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kvcache import Fence
from kvcache.fence import DerivedFence
from stress.choices import Choices, Faults
from stress.order import NO_CLOCK, Clock, Operation, OrderChecker, join

if TYPE_CHECKING:
    from stress.sim.channel import SimChannel
    from stress.sim.link import SimLink
    from stress.sim.memory import SimMemory

Task = Callable[[], object]
_JITTER = (1, 0, 1, 2, 8)
_TEARDOWN_S = 0.05
_FORGET_S = 30.0  # longer than any message is delayed


class World:
    def __init__(self, choices: Choices, fault_rates: Mapping[str, float] | None = None) -> None:
        self.now = 0.0
        self.choose = choices.choose
        self.faults = Faults(choices, fault_rates or {})
        self.checker = OrderChecker()
        self.num_races = 0
        self.first_race: str | None = None
        self.kernel: Operation | None = None  # the one that is running
        self.channels: dict[str, SimChannel] = {}
        self.links: dict[int, SimLink] = {}
        self.writing: dict[object, str | None] = {}  # the requests that have writes on a link
        self.mid_write: Callable[[Node, str | None], object] = lambda sender, request: None  # a place for faults
        self._serial = 0
        self._timers: list[tuple[float, int, Task]] = []
        self._runnable: list[Task] = []

    def clock(self) -> float:
        return self.now

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def at(self, time: float, task: Task) -> None:
        if time <= self.now:
            self._runnable.append(task)
        else:
            self._serial += 1
            heapq.heappush(self._timers, (time, self._serial, task))

    def forget_later(self, table: dict[int, Any], key: int) -> None:
        """Drop what has ended, once no message can name it. It would keep a dead worker's pools alive."""
        self.at(self.now + _FORGET_S, lambda: table.pop(key, None))

    def jittered(self, duration_s: float) -> float:
        """When something that usually takes this long, and starts now, ends."""
        return self.now + duration_s * _JITTER[self.choose(len(_JITTER))]

    def run(self, duration_s: float, until: Callable[[], object] = lambda: False) -> bool:
        """Run for that long, or until the condition holds. Says whether it does."""
        end, timers, runnable = self.now + duration_s, self._timers, self._runnable
        while not until():
            if not runnable:
                if not timers or timers[0][0] > end:
                    self.now = end
                    return False
                self.now = timers[0][0]
                while timers and timers[0][0] == self.now:
                    runnable.append(heapq.heappop(timers)[2])
            runnable.pop(self.choose(len(runnable)) if len(runnable) > 1 else 0)()
        return True


class Node:
    """One process. `on_wake` is its scheduler's loop body."""

    def __init__(self, world: World, name: str) -> None:
        self.world = world
        self.name = name
        self.known: Clock = NO_CLOCK  # what its scheduler has observed
        self.stalled_until = 0.0
        self.dead = False
        self.exited = False  # the kernel has finished tearing it down
        self.memories: list[SimMemory] = []
        self.on_wake: Task = lambda: None
        self._waking = False

    def at(self, time: float, task: Task) -> None:
        """Run a task of this process: never once it is dead, and not while it is stalled."""

        def run() -> None:
            if self.stalled_until > self.world.now:
                self.world.at(self.stalled_until, run)
            elif not self.dead:
                task()

        self.world.at(time, run)

    def wake(self) -> None:
        if not self._waking:
            self._waking = True
            self.at(self.world.now, self._wake)

    def observe(self, clock: Clock) -> None:
        self.known = join(self.known, clock)

    def stall(self, duration_s: float) -> None:
        self.stalled_until = max(self.stalled_until, self.world.now + duration_s)

    def crash(self) -> None:
        self.dead = True
        self.stalled_until = 0.0
        for memory in self.memories:
            memory.forget()
        for number, link in self.world.links.items():
            if link.node is self:
                self.world.forget_later(self.world.links, number)
        self.world.at(self.world.jittered(_TEARDOWN_S), lambda: setattr(self, "exited", True))

    def _wake(self) -> None:
        self._waking = False
        self.on_wake()


class Completion(DerivedFence):
    """The end of a simulated operation. It orders the node's scheduler only once that has asked and seen it."""

    __slots__ = ("_asked", "_node", "_outcome", "clock", "waiters")

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.clock: Clock | None = None  # set when the operation stops
        self.waiters: list[Task] = []
        self._node = node
        self._asked = False
        self._outcome: BaseException | None = None

    def complete(self, clock: Clock, error: BaseException | None = None) -> None:
        self.clock, self._outcome = clock, error
        if self._asked:
            self._node.wake()
        while self.waiters:
            self.waiters.pop()()

    def blocker(self) -> Fence | None:
        if self.clock is None:
            self._asked = True
            return self
        if not self._stopped:
            self._node.observe(self.clock)
            self._settle(self._outcome)
        return None
