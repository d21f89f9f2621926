"""One grant at the sender: it carries out the actions of `machines.SENDING`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kvcache import Fence, KVFenceError
from transport import machines
from transport.errors import Aborted, BadMessage, LinkError, TransferError
from transport.link import Writer
from transport.machines import Event, Sending
from transport.messages import Done, Drained, Failed, Grant, explain
from transport.offer import Offer

if TYPE_CHECKING:
    from transport.sender import Sender
    from transport.session import OutboundSession


class Delivery:
    """Once it has stopped, it stays to repeat its answer until the receiver's floor has passed it."""

    def __init__(self, sender: "Sender", session: "OutboundSession", number: int) -> None:
        self.state = Sending.NEW
        self.session = session
        self.key: tuple[str, bytes] | None = None
        self.offer: Offer | None = None
        self._sender, self._number = sender, number
        self._error: TransferError | None = None
        self._metadata = b""
        self._checksum: list[int] = []
        self._writer: Writer | None = None
        self._num_chunks = 0
        self._num_in_flight = 0
        self._finishing = False

    @property
    def running(self) -> bool:
        return self.state in (Sending.WAITING, Sending.WRITING)

    def step(self, event: Event, error: TransferError | None = None) -> None:
        if (move := machines.SENDING.get((self.state, event))) is not None:
            if move[0] is not self.state:
                self._error = error or self._error
            self.state, actions = move
            for action in actions:
                getattr(self, action)()

    def on_grant(self, grant: Grant) -> None:
        if self.state is Sending.NEW:
            route = self.session.route
            pages = np.frombuffer(grant.pages, "<i4", len(grant.pages) // 4)
            known_planes = len(route.overlap.keys() & grant.planes) == len(grant.planes)
            if len(grant.pages) % 4 or not (known_planes and route.dst.has_pages(pages)):
                self.step(Event.ABORT, BadMessage("the grant names pages or planes that do not exist"))
                return
            self.key, self._grant, self._pages = (grant.request_id, grant.digest), grant, pages
        self.step(Event.GRANT)

    def find_offer(self) -> None:
        self.session.num_open += 1
        self._sender.match_grant(self)

    def start_writing(self) -> None:
        assert self.offer is not None
        try:
            if self._grant.start + len(self._pages) != len(self.offer.pages):
                raise BadMessage("the grant is not as long as the prompt")
            self._writer = self.session.outbound.open(self._grant.ticket)
        except (BadMessage, LinkError) as error:
            self.step(Event.ABORT, error)
        self.pump()

    def pump(self) -> None:
        """Post the chunks that are ready, and then the end."""
        offer, writer = self.offer, self._writer
        if self.state is not Sending.WRITING or self._finishing or offer is None or writer is None:
            return
        grant, pages, route = self._grant, self._pages, self.session.route  # a `_post` that fails can stop it
        for chunk in offer.chunks[self._num_chunks :]:
            start, planes = max(chunk.start, grant.start), [plane for plane in grant.planes if plane in chunk.planes]
            if start < chunk.stop and planes:
                targets = pages[start - grant.start : chunk.stop - grant.start]
                self._post(partial(writer.write, route.plan(offer.pages[start : chunk.stop], targets, planes)))
        self._num_chunks = len(offer.chunks)
        if offer.complete:
            self._finishing, self._metadata = True, offer.metadata or b""
            if grant.checksum:
                pool, plan = self._sender.pool, route.plan(offer.pages[grant.start :], pages, grant.planes)
                self._post(partial(pool.device.write_back.checksum, pool.memory, plan.src, plan.length, self._checksum))
            self._post(writer.finish)
            if not self._num_in_flight:
                self._on_none_in_flight()

    def await_quiet(self) -> None:
        if not self._num_in_flight:
            self.step(Event.QUIET)

    def give_up(self) -> None:
        assert self.offer is not None
        self.offer.abort(self._error)

    def answer(self) -> None:
        name, reason = (self.session.name, self._number), explain(self._error)
        if self.state is Sending.DONE:
            self.session.send(Done(*name, self._metadata, self._checksum[0] if self._checksum else None))
        else:
            self.session.send(Drained(*name, reason) if self.state is Sending.DRAINED else Failed(*name, reason))

    def stop(self) -> None:
        if self._writer is not None:
            self._writer.close()
        if self.key is not None:
            self.session.num_open -= 1
            self._sender.unmatch_grant(self)
            del self._grant, self._pages
        if (offer := self.offer) is not None:
            self.offer = self._writer = None
            offer.on_delivery_stopped()
        if self.state is Sending.FAILED and not self.session.link.revocable:
            self.session.close(Aborted("a write failed"))  # on such a link, that is the receiver's only way to proof

    def _post(self, start: Callable[[], Fence]) -> None:
        if self.state is not Sending.WRITING:
            return
        try:
            fence = start()
        except KVFenceError as error:
            self.step(Event.SEND_ERROR, LinkError(f"a write failed: {error}"))
            return
        if not fence.succeeded:  # a small write may have already, and the answer then need not wait for a poll
            self._num_in_flight += 1
            self._sender.watcher.watch(fence, partial(self._on_stopped, fence))

    def _on_stopped(self, fence: Fence) -> None:
        self._num_in_flight -= 1
        if fence.failed:
            self.step(Event.SEND_ERROR, LinkError(f"a write failed: {fence.error}"))
        if not self._num_in_flight:
            self._on_none_in_flight()

    def _on_none_in_flight(self) -> None:
        self.step(Event.COMPLETE if self._finishing and self.state is Sending.WRITING else Event.QUIET)
