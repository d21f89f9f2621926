"""The receiver's end of a session: it lends each grant a lane."""

import itertools
from collections.abc import Callable

from kvcache import Fence, all_of
from kvcache.fence import stopped_fence
from transport.errors import LinkError
from transport.link import Extents
from transport.links.rdma.messages import MAX_IDLE_LANES, MAX_LANES, Dial, Ticket
from transport.links.rdma.receiving import ReceivingEnd
from transport.links.wire import pack, unpack


class RdmaInbound:
    def __init__(self, make_end: Callable[[], ReceivingEnd]) -> None:
        self.broken = False
        self.make_end = make_end
        self.lanes: dict[int, ReceivingEnd] = {}
        self._idle: list[int] = []
        # A lane's number is its epoch: the one that replaces a revoked lane never has the same.
        self._lane_numbers, self._grants = itertools.count(1), itertools.count(1)

    def open(self, extents: Callable[[], Extents]) -> "_Window":
        """The extents are not enforced: the key covers the whole pool."""
        if self.broken:
            raise LinkError("the session is closed")
        lane = self._take_lane()
        end = self.lanes[lane]
        return _Window(self, Ticket(next(self._grants), lane, list(self.lanes), end.dial, end.pairs.endpoints))

    def close(self) -> None:
        self.broken = True
        self._idle.clear()
        for lane in list(self.lanes):
            self.drop(lane, "the session was closed")

    def give_back(self, lane: int) -> None:
        if lane in self.lanes and self.lanes[lane].is_reusable() and len(self._idle) < MAX_IDLE_LANES:
            self._idle.append(lane)
        else:
            self.drop(lane, "the window was closed")

    def drop(self, lane: int, reason: str) -> None:
        if end := self.lanes.pop(lane, None):
            end.destroy(reason)

    def _take_lane(self) -> int:
        while self._idle:
            lane = self._idle.pop()
            if self.lanes[lane].is_reusable():
                return lane
            self.drop(lane, "the lane failed while idle")
        if len(self.lanes) >= MAX_LANES:
            raise LinkError(f"a session can have at most {MAX_LANES} grants open")
        lane = next(self._lane_numbers)
        self.lanes[lane] = self.make_end()
        return lane


class _Window:
    def __init__(self, inbound: RdmaInbound, ticket: Ticket) -> None:
        self._inbound, self._ticket = inbound, ticket
        self._end = inbound.lanes[ticket.lane]
        self._replaced: list[Fence] = []
        self._landed: Fence | None = None
        self._revoked: Fence | None = None
        self._is_closed = False
        self.ticket = pack(ticket)

    def answer(self, dial: bytes) -> None:
        parsed, lane = unpack(dial, Dial), self._ticket.lane
        if parsed.lane != lane:
            raise LinkError("the peer dialled a lane that this grant does not have")
        if parsed.number <= self._end.dial or self._landed or self._is_closed or self._end.error:
            return
        if self._end.dial:
            # The sender has destroyed its side, and had not opened this grant. Reconnecting the same queue
            # pairs could let in packets of the old connection, so they are replaced.
            old, self._end = self._end, self._inbound.make_end()
            self._inbound.lanes[lane] = self._end
            self._replaced = [fence for fence in self._replaced if fence.pending]
            self._replaced.append(old.destroy("the sender has destroyed this lane"))
        try:
            self._end.pairs.connect(parsed.endpoints)
        except LinkError as error:
            self._inbound.drop(lane, str(error))
            raise
        self._end.dial = self._ticket.dial = parsed.number
        self._ticket.endpoints = self._end.pairs.endpoints
        self.ticket = pack(self._ticket)

    def landed(self) -> Fence:
        if self._landed is None:
            if self._is_closed:
                return stopped_fence(LinkError("the window is closed"))
            self._landed = self._end.landed(self._ticket.immediate)
        return self._landed

    def revoke(self) -> Fence:
        if self._revoked is None:
            if self._is_closed:  # which took proof. The lane may be another grant's by now.
                return stopped_fence()
            self._inbound.lanes.pop(self._ticket.lane, None)
            self._revoked = all_of([*self._replaced, self._end.destroy("the grant was revoked")])
        return self._revoked

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            # Without either fence the proof was the sender's word, which covers the NIC but not the GPU.
            flushed = any(fence and fence.succeeded for fence in (self._landed, self._revoked)) or self._end.flush()
            self._inbound.give_back(self._ticket.lane)
            if not flushed:  # returning would let the caller free the pages
                raise LinkError("the GPU could not flush the NIC's writes, so this grant's pages stay held")
