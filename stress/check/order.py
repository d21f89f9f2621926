"""The order checker: happens-before over the accesses that devices and links report.

It finds a race even in a schedule where the bytes came out right. Edges are program order on a stream or
queue pair, a stream's wait, an observed completion, and a message. Time is not one.

An operation's stamp is its serial number and a lane. A clock holds the newest stamp that it knows in each
lane. An operation may take any lane whose last operation it knows of, so a lane is a chain in
happens-before order, and the lanes needed follow the concurrency of a run and not its length.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stress.check.actor import Actor

Clock = NDArray[np.int64]
Cells = NDArray[np.int64]
_LANE_BITS = 16
_LANE_MASK = (1 << _LANE_BITS) - 1
_MIN_SWEEP = 20_000
NO_CLOCK: Clock = np.zeros(0, np.int64)


def join(a: Clock, b: Clock) -> Clock:
    """Clocks are never changed in place, so they can be shared."""
    if len(a) != len(b):
        if len(a) < len(b):
            a, b = b, a
        if not len(b):
            return a
        b = _padded(b, len(a))
    return a if a is b else np.maximum(a, b)


def _padded(clock: Clock, num_lanes: int) -> Clock:
    """Many times as quick as `np.pad`."""
    wider = np.zeros(num_lanes, np.int64)
    wider[: len(clock)] = clock
    return wider


class Operation(NamedTuple):
    actor: Actor
    stamp: int
    clock: Clock  # pass it on only once the operation has stopped


class Race(NamedTuple):
    cell: int
    first: Actor
    first_wrote: bool
    second: Actor
    second_wrote: bool


class Shadow:
    """For each cell of one memory: its last write, and the reads since then that no later read has ordered."""

    def __init__(self, num_cells: int) -> None:
        self.write = np.zeros(num_cells, np.int64)
        self.reads = [np.zeros(num_cells, np.int64)]  # a cell uses one only if it uses all before it


class OrderChecker:
    def __init__(self) -> None:
        self.shadows: dict[Shadow, None] = {}
        self._last: Clock = np.zeros(16, np.int64)
        self._serial = 0
        self._after_all = 0  # the newest stamp, if its operation comes after every other and so cannot race
        self._actors: dict[int, Actor] = {}
        self._running: set[int] = set()
        self._sweep_at = _MIN_SWEEP

    def shadow(self, num_cells: int) -> Shadow:
        shadow = Shadow(num_cells)
        self.shadows[shadow] = None
        return shadow

    def begin(self, actor: Actor, known: Clock) -> Operation:
        """Start an operation that comes after everything in `known`."""
        if len(self._actors) >= self._sweep_at:
            self._sweep()
        clock = self._widened(known).copy()
        usable = clock >= self._last
        lane = int(usable.argmax())
        if not usable[lane]:
            lane = len(clock)
            self._last = _padded(self._last, 2 * lane)
            clock = self._widened(clock)
        self._serial += 1
        clock[lane] = self._last[lane] = stamp = self._serial << _LANE_BITS | lane
        self._after_all = stamp if np.count_nonzero(usable) == len(usable) else 0
        self._actors[stamp] = actor
        self._running.add(stamp)
        return Operation(actor, stamp, clock)

    def end(self, op: Operation) -> Clock:
        self._running.discard(op.stamp)
        return op.clock

    def access(self, op: Operation, shadow: Shadow, cells: Cells, write: bool) -> Race | None:
        """Record an access, and return the first earlier one that conflicts and is not ordered before it."""
        clock = self._widened(op.clock)
        may_race = op.stamp != self._after_all
        race = self._conflict(op, clock, cells, shadow.write.take(cells), True, write) if may_race else None
        if write:
            shadow.write[cells] = op.stamp
            for reads in shadow.reads:
                stamps = reads.take(cells)
                (used,) = stamps.nonzero()
                if not len(used):
                    break
                if may_race:
                    race = race or self._conflict(op, clock, cells, stamps, False, True)
                cells = cells.take(used)
                reads[cells] = 0
            return race
        if not may_race:
            shadow.reads[0][cells] = op.stamp
            return None
        for reads in shadow.reads:
            stamps = reads.take(cells)
            unordered = clock.take(stamps & _LANE_MASK) < stamps
            if not np.count_nonzero(unordered):
                reads[cells] = op.stamp
                return race
            reads[cells[~unordered]] = op.stamp
            cells = cells[unordered]
        shadow.reads.append(np.zeros(len(shadow.write), np.int64))  # unlike zeros_like, it touches no memory
        shadow.reads[-1][cells] = op.stamp
        return race

    def unordered_write(self, known: Clock, shadow: Shadow, cells: Cells) -> tuple[int, Actor] | None:
        """The first cell that a read after `known` would race on, and its writer. Nothing is recorded."""
        op = Operation(Actor(""), 0, self._widened(known))
        race = self._conflict(op, op.clock, cells, shadow.write.take(cells), True, False)
        return None if race is None else (race.cell, race.first)

    def _conflict(
        self, op: Operation, clock: Clock, cells: Cells, stamps: Clock, wrote: bool, writes: bool
    ) -> Race | None:
        unordered = clock.take(stamps & _LANE_MASK) < stamps
        if not np.count_nonzero(unordered):
            return None
        first = unordered.argmax()
        return Race(int(cells[first]), self._actors[int(stamps[first])], wrote, op.actor, writes)

    def _widened(self, clock: Clock) -> Clock:
        return clock if len(clock) == len(self._last) else _padded(clock, len(self._last))

    def _sweep(self) -> None:
        """Forget the operations that no cell names, and free the lanes that only they used."""
        tables = [table for shadow in self.shadows for table in (shadow.write, *shadow.reads)]
        live = np.unique(np.concatenate([np.array([0, *self._running]), *(table[table > 0] for table in tables)]))[1:]
        self._actors = {stamp: self._actors[stamp] for stamp in live.tolist()}
        self._last[~np.isin(np.arange(len(self._last)), live & _LANE_MASK)] = 0
        self._sweep_at = max(_MIN_SWEEP, 2 * len(live))
