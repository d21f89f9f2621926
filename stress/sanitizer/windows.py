"""The receiving end. Remote writes cannot be seen, so a grant counts as one write that lasts until there is proof.

The evidence is what crosses the channel and what the link's own fences say, never the protocol's state:
- the sender's `Done`, and then a landing that has succeeded;
- its `Done` or `Drained`, and then a `close` that has returned, which on a GPU flushes the NIC's writes;
- a revocation that has succeeded.
"""

from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from kvcache import CopyPlan, Fence
from stress.check.order import NO_CLOCK, Operation
from stress.sanitizer.pool import RealPool
from stress.sanitizer.tracker import Watched
from transport.link import Extents, Window
from transport.messages import Done, Drained, Grant


class _RemoteWrite:
    """All the windows of one transfer. Ranks may write different heads of one page, so they count as one writer."""

    def __init__(self, pool: RealPool) -> None:
        self._pool = pool
        self._op: Operation | None = None
        self._num_open = 0

    def add(self, name: str, grant: Grant, extents: Extents) -> None:
        pool, tracker = self._pool, self._pool.tracker
        with tracker.lock:
            if self._op is None:
                self._pages = np.frombuffer(grant.pages, "<i4")
                pool.granted[self._pages] = True
                actor = tracker.actor(name, grant.request_id)
                if (allocation := pool.sites[self._pages[0]]) is not None:  # a grant often leaves in a later poll
                    actor.request, actor.site = allocation.request or actor.request, allocation.site
                self._op = tracker.begin(actor)
            self._num_open += 1
            offsets, lengths = extents
            offsets, _, lengths = CopyPlan(offsets, offsets, lengths).merged()  # there is one for each page and plane
            if (touched := pool.touched(offsets, lengths)) is not None:
                pool.report(self._op, touched, write=True)
            tracker.end(self._op)

    def on_proof(self) -> None:
        assert self._op is not None
        self._num_open -= 1
        self._pool.partly_landed[self._pages] = self._num_open > 0
        if not self._num_open:
            self._pool.tracker.observe(self._op.clock)


class Windows:
    def __init__(self, pool: RealPool) -> None:
        self.pool = pool
        self.about_to_grant: _Window | None = None
        self._opening: _RemoteWrite | None = None
        self._granted: WeakValueDictionary[tuple[str, int], _Window] = WeakValueDictionary()

    def open(self, name: str, opened: Callable[..., Window], extents: Callable[[], Extents]) -> Window:
        """A transfer opens all its windows before it sends anything, and the next cannot begin meanwhile."""
        window = opened(extents)
        self._opening = self._opening or _RemoteWrite(self.pool)
        return _Window(self, window, name, extents, self._opening)

    def on_sent(self, grant: Grant | None) -> None:
        """A grant is made from its window's ticket, so it belongs to the window whose ticket was just read."""
        window, self.about_to_grant, self._opening = self.about_to_grant, None, None
        if grant is not None and window is not None and (grant.session, grant.number) not in self._granted:
            self._granted[grant.session, grant.number] = window
            window.on_granted(grant)

    def on_promise(self, message: Done | Drained) -> None:
        if (window := self._granted.get((message.session, message.number))) is not None:
            window.promised = True


class _Window:
    def __init__(
        self, windows: Windows, inner: Window, name: str, extents: Callable[[], Extents], write: _RemoteWrite
    ) -> None:
        self.tracker = windows.pool.tracker
        self.promised = False  # the sender has said that its writes have landed, and that no more will start
        self._windows, self._inner, self._name, self._extents, self._write = windows, inner, name, extents, write
        self._writable = False

    @property
    def ticket(self) -> bytes:
        self._windows.about_to_grant = self
        return self._inner.ticket

    def answer(self, dial: bytes) -> None:
        self._inner.answer(dial)

    def landed(self) -> Fence:
        landed = self._inner.landed()
        return _Proof(self, landed) if self.promised else landed  # on some links it only takes the sender's word

    def revoke(self) -> Fence:
        return _Proof(self, self._inner.revoke())

    def close(self) -> None:
        self._inner.close()
        if self.promised:
            self.on_proof()

    def on_granted(self, grant: Grant) -> None:
        self._writable = True
        self._write.add(self._name, grant, self._extents())

    def on_proof(self) -> None:
        with self.tracker.lock:
            if self._writable:
                self._writable = False
                self._write.on_proof()


class _Proof(Watched):
    __slots__ = ("_window",)

    def __init__(self, window: _Window, inner: Fence) -> None:
        super().__init__(window.tracker, inner, NO_CLOCK)
        self._window = window

    def _on_seen(self, error: BaseException | None) -> None:
        if error is None:
            self._window.on_proof()
