"""The sender's end of a session: which lanes it has, and which grant each may carry."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvcache import CopyPlan, Fence, InvalidState
from transport.errors import LinkError
from transport.links.rdma.messages import MAX_IDLE_LANES, Dial, Ticket
from transport.links.rdma.sending import SendingEnd
from transport.links.wire import pack, unpack


@dataclass
class _Lane:
    """It outlives its queue pairs, for as long as the receiver has the lane, to remember which grants are spent."""

    end: SendingEnd | None = None
    dial: int = 0
    is_connected: bool = False
    newest_grant: int = 0
    opened_grant: int = 0
    num_writers: int = 0

    @property
    def live_end(self) -> SendingEnd | None:
        return self.end if self.end and self.end.error is None else None

    @property
    def is_idle(self) -> bool:
        return self.live_end is not None and not self.num_writers and self.opened_grant == self.newest_grant

    def destroy(self, reason: str) -> None:
        if self.end:
            self.end.destroy(reason)
        self.end = None


class RdmaOutbound:
    def __init__(self, description: bytes, make_end: Callable[[], SendingEnd]) -> None:
        self.description = description
        self.broken = False
        self._make_end = make_end
        self._lanes: dict[int, _Lane] = {}
        self._dials = itertools.count(1)
        self._newest_grant = 0
        self._live_lanes: set[int] = set()

    def dial(self, ticket: bytes) -> bytes | None:
        """A ticket that is spent or out of date needs no dial: `open` refuses it."""
        parsed, lane = self._read(ticket)
        if lane is None:
            return None
        if (end := lane.live_end) is None:
            end = lane.end = self._make_end()
            lane.dial, lane.is_connected = next(self._dials), False
        return None if lane.is_connected else pack(Dial(lane.dial, parsed.lane, end.pairs.endpoints))

    def open(self, ticket: bytes) -> "_Writer":
        parsed, lane = self._read(ticket)
        if lane is None:
            raise LinkError("this grant has been used, withdrawn or revoked")
        if (end := lane.live_end) is None or not lane.is_connected:
            raise LinkError("this grant's lane is not connected")
        lane.opened_grant = parsed.grant
        lane.num_writers += 1  # the receiver may have had its proof, and moved on, before the last writer closed
        return _Writer(end, parsed.immediate, partial(self._release, lane))

    def close(self) -> None:
        self.broken = True
        while self._lanes:
            self._lanes.popitem()[1].destroy("the session was closed")

    def _read(self, data: bytes) -> tuple[Ticket, _Lane | None]:
        """Learn what a ticket says. The lane is None unless the grant can still be opened."""
        if self.broken:
            raise LinkError("the session is closed")
        ticket = unpack(data, Ticket)
        if ticket.lane not in ticket.live_lanes:
            raise LinkError("the peer's ticket names a lane that it does not have")
        if ticket.grant > self._newest_grant:
            # Every lane here came from an earlier grant. So if this one does not list it, it has been destroyed.
            self._newest_grant, self._live_lanes = ticket.grant, set(ticket.live_lanes)
            for number in self._lanes.keys() - self._live_lanes:
                self._lanes.pop(number).destroy("the receiver has destroyed this lane")
        if ticket.lane not in self._live_lanes:
            return ticket, None
        lane = self._lanes.setdefault(ticket.lane, _Lane())
        # A grant that was opened once never gets other queue pairs: its first writes may still be on their way.
        if ticket.grant < lane.newest_grant or ticket.grant <= lane.opened_grant:
            return ticket, None
        lane.newest_grant = ticket.grant
        if (end := lane.live_end) and not lane.is_connected and ticket.dial == lane.dial:
            try:
                end.pairs.connect(ticket.endpoints)
            except LinkError as error:
                lane.destroy(str(error))
                raise
            lane.is_connected = True
        return ticket, lane

    def _release(self, lane: _Lane) -> None:
        lane.num_writers -= 1
        if lane.is_idle and sum(other.is_idle for other in self._lanes.values()) > MAX_IDLE_LANES:
            lane.destroy("the lane was idle")  # if the receiver offers it again, a new dial replaces both ends


class _Writer:
    def __init__(self, end: SendingEnd, immediate: int, release: Callable[[], None]) -> None:
        self._end, self._immediate, self._release = end, immediate, release
        self._finished: Fence | None = None
        self._is_closed = False

    def write(self, plan: CopyPlan) -> Fence:
        return self._send(plan)

    def finish(self) -> Fence:
        self._finished = self._finished or self._send(self._immediate)
        return self._finished

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._release()

    def _send(self, work: CopyPlan | int) -> Fence:
        if self._finished or self._is_closed:
            raise InvalidState("this writer has finished")
        return self._end.send(work)
