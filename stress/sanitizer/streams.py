"""Watches a real stream. It is changed in place, so an engine's own waits and copies on it are seen as well."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvcache import CopyPlan, Fence, Memory, Stream
from kvcache.geometry import Offsets
from stress.check.order import NO_CLOCK, Operation, join
from stress.sanitizer.pool import RealPool, Touched
from stress.sanitizer.tracker import Tracker, Watched, intercept


class StreamWatch:
    """Each call reaches the stream first, so work that it refuses is never reported."""

    def __init__(self, tracker: Tracker, stream: Stream, title: str, pools: Mapping[Memory, RealPool]) -> None:
        self.name = f"{tracker.name}'s {title} stream"
        self.clock = NO_CLOCK  # what is ordered before the next work
        self._tracker, self._pools = tracker, pools
        self._copying = False  # a stream's `copy` and `copy_each` may call each other
        self._launched: Watched | None = None
        self._recorded: Watched | None = None
        for method in ("launch", "copy", "copy_each", "checksum", "record", "wait"):
            intercept(stream, method, getattr(self, f"_{method}"))
        for method in ("synchronize", "close"):
            if hasattr(stream, method):
                intercept(stream, method, self._finish)

    def queue_kernel(self, request: str | None, report: Callable[[Operation], object]) -> None:
        """A declared kernel. If it was launched through this stream, its fence has to cover it."""
        self._queue(request, report)
        if self._launched is not None:
            self._launched.clock = self.clock
            if self._launched._stopped:
                self._tracker.observe(self.clock)
            self._launched = None

    def _queue(self, request: str | None, report: Callable[[Operation], object]) -> None:
        op = self._tracker.begin(self._tracker.actor(self.name, request), self.clock)
        report(op)
        self.clock = self._tracker.end(op)

    def _event(self, fence: Fence) -> Watched:
        self._launched = None
        return self._tracker.watched(fence, self.clock)

    def _launch(self, launch: Callable[..., Fence], kernel: Callable[[], object]) -> Fence:
        self._launched = event = self._event(launch(kernel))
        return event

    def _copy(self, copy: Callable[..., Fence], plan: CopyPlan, src: Memory, dst: Memory) -> Fence:
        return self._copy_each(lambda *_: [copy(plan, src, dst)], [plan], src, dst)[0]

    def _copy_each(
        self, copy_each: Callable[..., list[Fence]], plans: Sequence[CopyPlan], src: Memory, dst: Memory
    ) -> list[Fence]:
        if self._copying:
            return copy_each(plans, src, dst)
        self._copying = True
        try:
            fences = copy_each(plans, src, dst)
        finally:
            self._copying = False
        source, destination = self._pools.get(src), self._pools.get(dst)
        events: list[Fence] = []
        for plan, fence in zip(plans, fences, strict=True):
            self._report_copy(plan, source, destination)
            events.append(self._event(fence))
        return events

    def _checksum(
        self, checksum: Callable[..., Fence], memory: Memory, offsets: Offsets, lengths: Offsets, out: list[int]
    ) -> Fence:
        fence = checksum(memory, offsets, lengths, out)
        # One rank's heads are summed while another's still land in the same pages, which a cell cannot tell apart.
        if (pool := self._pools.get(memory)) is not None:
            touched = pool.touched(offsets, lengths)
            if touched is not None and not pool.partly_landed[touched.pages[0]]:
                self._report([(pool, touched, False)])
        return self._event(fence)

    def _report_copy(self, plan: CopyPlan, source: RealPool | None, destination: RealPool | None) -> None:
        sides = []
        for pool, offsets, write in ((source, plan.src, False), (destination, plan.dst, True)):
            if pool is not None:
                if (touched := pool.touched(offsets, plan.length)) is None:
                    return
                sides.append((pool, touched, write))
        if sides:
            self._report(sides)

    def _report(self, sides: list[tuple[RealPool, Touched, bool]]) -> None:
        def report(op: Operation) -> None:
            for pool, touched, write in sides:
                pool.report(op, touched, write)

        named, touched, _ = min(sides, key=lambda side: side[0].geometry.page_first)  # requests own device pages
        self._queue(named.owners[touched.pages[0]], report)

    def _record(self, record: Callable[[], Fence]) -> Fence:
        clock = self.clock  # first, since any thread may record
        fence, event = record(), self._recorded
        if event is None or event.inner is not fence or event.clock is not clock:  # an idle stream may repeat its event
            self._recorded = event = self._tracker.watched(fence, clock)
        return event

    def _wait(self, wait: Callable[[Fence], None], event: Fence) -> None:
        if isinstance(event, Watched) and event.tracker is self._tracker:
            wait(event.inner)
            self.clock = join(self.clock, event.clock)
        else:
            wait(event)
        self._launched = None

    def _finish(self, finish: Callable[[], Any]) -> None:
        clock = self.clock
        finish()
        self._tracker.observe(clock)
