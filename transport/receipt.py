"""One grant at the receiver: it carries out the actions of `machines.RECEIVING`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kvcache import Fence
from kvcache.fence import PolledFence
from kvcache.timers import Timer
from transport import machines
from transport.endpoint import Endpoint, log
from transport.errors import LinkError, TransferError
from transport.link import Extents
from transport.machines import Event, Receiving
from transport.messages import Abort, Dial, Done, Grant
from transport.peer import InboundSession

if TYPE_CHECKING:
    from transport.receiver import Transfer


class Receipt:
    def __init__(
        self, endpoint: Endpoint, transfer: "Transfer", session: InboundSession, planes: list[int], checksum: bool
    ) -> None:
        self.state = Receiving.GRANTED
        self._endpoint, self._transfer, self._session = endpoint, transfer, session
        self._planes, self._checksum = planes, checksum
        self._window = session.inbound.open(self._extents)
        self._number = session.next_number
        session.next_number += 1
        session.receipts[self._number] = self
        session.asking[self._number] = None
        self._cause: TransferError | Dial | Done | None = None  # of the event in hand
        self._done: Done | None = None
        self._retry = endpoint.retry(lambda: self.step(Event.RETRY))
        self._deadline = Timer()

    def step(self, event: Event, cause: TransferError | Dial | Done | None = None) -> None:
        if (move := machines.RECEIVING.get((self.state, event))) is not None:
            self.state, actions = move
            self._cause = cause
            for action in actions:
                getattr(self, action)()

    def send_grant(self) -> None:
        transfer, session = self._transfer, self._session
        grant = Grant(
            session.name,
            self._number,
            session.floor,
            transfer.request_id,
            transfer.digest,
            transfer.start,
            transfer.pages.astype("<i4").tobytes(),
            self._planes,
            self._window.ticket,
            self._checksum,
        )
        self._endpoint.send(session.address, grant)

    def answer_dial(self) -> None:
        assert isinstance(self._cause, Dial)
        try:
            self._window.answer(self._cause.data)
        except LinkError as error:
            self._transfer.abort(error)
        else:
            self.send_grant()

    def send_abort(self) -> None:
        session = self._session
        self._endpoint.send(session.address, Abort(session.name, self._number, session.floor))

    def start_deadline(self) -> None:
        self._retry.cancel()  # it may have backed off a long way while the request queued
        self._retry = self._endpoint.retry(lambda: self.step(Event.RETRY))
        self._deadline = self._endpoint.timers.after(self._endpoint.timeouts.abort_s, lambda: self.step(Event.DEADLINE))

    def stop_asking(self) -> None:
        self._retry.cancel()
        self._deadline.cancel()
        self._session.asking.pop(self._number, None)

    def revoke(self) -> None:
        self._endpoint.counts["revocations"] += 1
        revoked = self._window.revoke()
        self._watch(revoked, lambda: self.step(Event.REVOKED) if revoked.succeeded else None)

    def await_landing(self) -> None:
        assert isinstance(self._cause, Done)
        self._done = self._cause
        self._transfer.metadata = self._transfer.metadata or self._done.metadata
        landed = self._window.landed()
        if landed.succeeded:
            self.step(Event.LANDED)
        else:
            self._watch(landed, lambda: self._judge(landed, Event.LANDED))

    def verify(self) -> None:
        if not self._checksum:
            self.step(Event.VERIFIED)
            return
        pool, pages = self._endpoint.pool, self._transfer.pages
        plan = self._session.route.plan(np.zeros_like(pages), pages, self._planes)  # in the sender's order
        found: list[int] = []
        summed = pool.device.write_back.checksum(pool.memory, plan.dst, plan.length, found)

        def compare() -> None:
            if summed.succeeded and self._done is not None and found != [self._done.checksum]:
                self.step(Event.DAMAGED, LinkError(f"the checksum of the KV from {self._session.address} is wrong"))
            else:
                self._judge(summed, Event.VERIFIED)

        self._endpoint.watcher.watch(summed, compare)

    def give_up(self) -> None:
        assert isinstance(self._cause, TransferError)
        self._transfer.abort(self._cause)

    def stop(self) -> None:
        self.stop_asking()
        try:
            self._window.close()
        except LinkError as error:  # a fault of this machine's GPU: with no proof, the pages drain for good
            log.error("a transfer from %s cannot be ended: %s", self._session.address, error)
            return
        finally:
            self._session.remove(self._number)
        self._transfer.on_receipt_stopped(self)

    def _watch(self, fence: Fence, callback: Callable[[], object]) -> None:
        """Another proof may come first. The fence may then stay pending as long as the session, so stop asking it."""
        wanted = PolledFence(lambda: self.state is Receiving.STOPPED or fence.stopped) if fence.polled else fence
        self._endpoint.watcher.watch(wanted, callback)

    def _judge(self, fence: Fence, success: Event) -> None:
        if fence.succeeded:
            self.step(success)
        else:
            self.step(Event.DAMAGED, LinkError(f"the KV from {self._session.address} is unreadable: {fence.error}"))

    def _extents(self) -> Extents:
        route, pages = self._session.route, self._transfer.pages
        return route.dst.extents(pages, [route.overlap[plane][0] for plane in self._planes])
