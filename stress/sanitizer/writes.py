"""The sending end. A receiver has to take `Done` and `Drained` on trust, so they are checked here as they leave."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

from kvcache import CopyPlan, Fence
from stress.check.actor import source_line
from stress.check.findings import Access, Finding, Kind
from stress.check.journal import SENT
from stress.check.order import NO_CLOCK, Clock, Operation, join
from stress.sanitizer.pool import RealPool
from stress.sanitizer.tracker import Tracker, Watched
from transport import Sender
from transport.link import Writer
from transport.machines import Sending
from transport.messages import Done, Drained


class _Posted(Watched):
    """Looks pending until the worker's next poll. A link may carry out a small write at once, and that is luck."""

    __slots__ = ("_next_poll",)

    def __init__(self, tracker: Tracker, inner: Fence, clock: Clock, next_poll: Fence) -> None:
        super().__init__(tracker, inner, clock)
        self._next_poll: Fence | None = next_poll

    def blocker(self) -> Fence | None:
        return (self._next_poll and self._next_poll.blocker()) or super().blocker()

    def wait(self, timeout_s: float | None = None) -> bool:
        self._next_poll = None
        return super().wait(timeout_s)


class _Write(NamedTuple):
    op: Operation
    fence: Watched
    page: int
    step: int


class Writers:
    def __init__(self, pool: RealPool) -> None:
        self._pool = pool
        self._by_grant: WeakValueDictionary[tuple[str, int], _Writer] = WeakValueDictionary()
        self._next_poll = Fence()

    def on_poll(self) -> None:
        begun, self._next_poll = self._next_poll, Fence()
        begun.succeed()

    def open(self, name: str, inner: Writer, sender: Sender) -> Writer:
        """A ticket does not name its grant. The sender's books give only that name: the one grant about to write."""
        writer = _Writer(inner, name, self._pool, self._posted)
        for session in sender._sessions.values():
            for number, delivery in session._deliveries.items():
                if delivery.state is Sending.WRITING and delivery._writer is None:
                    self._by_grant[session.name, number] = writer
        return writer

    def on_promise(self, message: Done | Drained, step: int | None) -> None:
        if (writer := self._by_grant.pop((message.session, message.number), None)) is not None:
            writer.check_promise(f"{type(message).__name__} {message.number}", step)

    def _posted(self, fence: Fence, clock: Clock) -> Watched:
        return _Posted(self._pool.tracker, fence, clock, self._next_poll)


class _Writer:
    """A write reads its source until its fence has stopped. After a failure, its bytes may land yet."""

    def __init__(self, inner: Writer, name: str, pool: RealPool, posted: Callable[[Fence, Clock], Watched]) -> None:
        self._inner, self._name, self._pool, self._tracker = inner, name, pool, pool.tracker
        self._posted = posted
        self._writes: list[_Write] = []
        self._all = NO_CLOCK

    def write(self, plan: CopyPlan) -> Fence:
        fence, pool, tracker = self._inner.write(plan), self._pool, self._tracker
        if (touched := pool.touched(plan.src, plan.length)) is None:
            return fence
        page = int(touched.pages[-1])  # the first may be of a shared prefix
        with tracker.lock:
            op = tracker.begin(tracker.actor(self._name, pool.owners[page]))
            pool.report(op, touched, write=False)
            self._all = join(self._all, tracker.end(op))
            self._writes.append(_Write(op, self._posted(fence, op.clock), page, pool.journal.entries[-1].step))
        return self._writes[-1].fence

    def finish(self) -> Fence:
        return self._posted(self._inner.finish(), self._all)

    def close(self) -> None:
        self._inner.close()

    def check_promise(self, message: str, step: int | None) -> None:
        with self._tracker.lock:
            # Asking a fence would be an observation, so this reads only what the sender has already seen.
            if unproved := [w for w in self._writes if w.fence._error or not self._tracker.knows(w.op.clock)]:
                self._tracker.race(lambda: self._false_promise(unproved[0], message, step))

    def _false_promise(self, write: _Write, message: str, step: int | None) -> Finding:
        writer, sender = write.op.actor, self._tracker.actor(self._pool.worker, write.op.actor.request)
        return Finding(
            Kind.LATE_WRITE,
            f"{sender.name} sent {message}, and nothing shows that the write by {writer} had landed.",
            Access(
                writer.name,
                "was sending",
                writer.request,
                self._pool.name,
                write.page,
                source=source_line(writer.site),
                step=write.step,
            ),
            Access(sender.name, f"{SENT} {message}", sender.request, source=source_line(sender.site), step=step),
            f"the write by {writer} must succeed before {sender.name} tells its peer that no more bytes can land",
        )
