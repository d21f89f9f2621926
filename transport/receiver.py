"""The decode side: grants pages to senders, and holds them until there is proof that no write can land."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvcache import Fence, InvalidArgument, Layout, Ledger, Pool, Route
from kvcache.checks import text
from kvcache.layout import MAX_RANKS
from kvcache.ledger import Pages
from transport.endpoint import Endpoint, Wiring
from transport.errors import Aborted, BadMessage, LinkError, Refused, TimedOut, TransferError
from transport.machines import Event
from transport.messages import HEADER, Dial, Done, Drained, Failed, Identity, Message, Refusal, Unknown, Welcome
from transport.peer import InboundSession, Peer
from transport.receipt import Receipt
from transport.timeouts import Timeouts


class Transfer:
    """One request's pages on their way in, from one sender or several ranks.

    `error` is set as soon as the request has failed. `fence` stops only once every sender has stopped.
    """

    def __init__(
        self,
        receiver: "Receiver",
        request_id: str,
        digest: bytes,
        sources: list[str],
        start: int,
        pages: Pages,
        on_outcome: Callable[[], object],
    ) -> None:
        self.request_id, self.digest, self.start, self.pages = request_id, digest, start, pages
        self.fence = Fence()
        self.error: TransferError | None = None
        self.metadata = b""
        self.receipts: list[Receipt] = []  # those that have not stopped
        self._receiver, self._sources, self._on_outcome = receiver, sources, on_outcome
        self._sessions: dict[str, InboundSession] = {}

    def abort(self, error: TransferError | None = None) -> None:
        """Does nothing to a transfer that has already succeeded or failed."""
        if self.error is not None or self.fence.stopped:
            return
        self.error = error or Aborted("the decode worker aborted the request")
        self._decide("failed")
        for source in self._sources:
            if (peer := self._receiver.peers.get(source)) is not None:
                peer.waiting.pop(self._on_greeted, None)
        if not self.receipts:
            self._receiver.on_stopped(self.fence, self.error)
        for receipt in list(self.receipts):
            receipt.step(Event.CANCEL)

    def begin(self, timeout_s: float) -> None:
        self._timeout = self._receiver.timers.after(timeout_s, lambda: self._time_out(timeout_s))
        self._on_greeted(None)

    def on_receipt_stopped(self, receipt: Receipt) -> None:
        self.receipts.remove(receipt)
        if not self.receipts:
            if self.error is None:
                self._decide("completed")
            self._receiver.on_stopped(self.fence, self.error)

    def _on_greeted(self, error: TransferError | None) -> None:
        if error is not None or self.error is not None:
            self.abort(error)
            return
        self._sessions = {source: session for source, session in self._sessions.items() if not session.lost}
        for source in self._sources:
            if source not in self._sessions:
                peer = self._receiver.peer(source)
                if (session := peer.recent_session()) is None:
                    peer.greet(self._on_greeted)
                else:
                    peer.waiting.pop(self._on_greeted, None)
                    self._sessions[source] = session
        if len(self._sessions) == len(self._sources):
            self._grant([self._sessions[source] for source in self._sources])

    def _grant(self, sessions: list[InboundSession]) -> None:
        receiver = self._receiver
        try:
            shares = _share(receiver.pool.geometry.layout, [session.route for session in sessions])
            for session, planes in zip(sessions, shares, strict=True):
                self.receipts.append(Receipt(receiver, self, session, planes, receiver.checksum))
        except (Refused, LinkError) as error:
            self.abort(error)
            return
        for receipt in self.receipts:
            receipt.send_grant()

    def _time_out(self, timeout_s: float) -> None:
        if silent := [source for source in self._sources if source not in self._sessions]:
            why = f"no answer from {', '.join(silent)}: is a prefill worker there, with the same secret?"
        else:
            why = "prefill is slow, or was not given this request id with the same tokens, namespace and extra keys"
        self.abort(TimedOut(f"request {self.request_id} timed out after {timeout_s:g} s: {why}"))

    def _decide(self, outcome: str) -> None:
        self._timeout.cancel()
        self._receiver.counts[outcome] += 1
        del self._receiver.transfers[self]
        self._on_outcome()


def _share(layout: Layout, routes: list[Route]) -> list[list[int]]:
    """Each sender's planes, such that every head of every plane comes from exactly one."""
    parts = [route.src.layout.part for route in routes]
    if len(parts) == parts[0].num_ranks == 1 and len(routes[0].overlap) == len(layout.planes):
        return [list(routes[0].overlap)]
    # Even a rank with nothing for us must be told so: each holds its pages until every decode rank has asked.
    group = [(rank, len(parts), parts[0].tp_size) for rank in range(len(parts))]
    if sorted((part.rank, part.num_ranks, part.tp_size) for part in parts) != group:
        raise Refused(
            f"prefill ranks {sorted(part.rank for part in parts)} of {parts[0].num_ranks} were given: "
            f"pass the addresses of all ranks of one prefill group"
        )
    shares: list[list[int]] = [[] for _ in routes]
    offers: list[dict[range, list[tuple[int, int]]]] = [{} for _ in layout.planes]
    for sender, route in enumerate(routes):
        for theirs, (ours, heads) in route.overlap.items():
            offers[ours].setdefault(heads, []).append((sender, theirs))
    for (layer, component), by_heads in zip(layout.planes, offers, strict=True):
        if sorted(head for heads in by_heads for head in heads) != list(component.heads):
            raise Refused(f"no prefill stage has layer {layer} {component.name}")
        for replicas in by_heads.values():  # taking turns among replicas spreads the load over their NICs
            sender, theirs = replicas[(layer + layout.part.rank) % len(replicas)]
            shares[sender].append(theirs)
    return shares


class Receiver(Endpoint):
    def __init__(
        self,
        pool: Pool,
        ledger: Ledger,
        identity: Callable[[], Identity],
        wiring: Wiring,
        timeouts: Timeouts,
        checksum: bool = False,
    ) -> None:
        super().__init__(pool, ledger, identity, wiring, timeouts)
        self.checksum = checksum
        self._descriptions = {name: link.describe() for name, link in self.links.items()}
        self.peers: dict[str, Peer] = {}
        self.transfers: dict[Transfer, None] = {}  # those that have neither succeeded nor failed

    def check_sources(self, sources: str | Sequence[str]) -> list[str]:
        given: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
        addresses = [text(address, "a prefill address") for address in given]
        for address in addresses:
            self.channel.check_peer(address)
        if not 0 < len(set(addresses)) == len(addresses) <= MAX_RANKS:
            raise InvalidArgument(f"a request needs from 1 to {MAX_RANKS} distinct prefill addresses")
        return addresses

    def receive(
        self,
        request_id: str,
        digest: bytes,
        sources: str | Sequence[str],
        start: int,
        pages: Pages,
        timeout_s: float | None = None,
        on_outcome: Callable[[], object] = lambda: None,
    ) -> Transfer:
        """Fill `pages` with the prompt's pages from `start` on. `on_outcome` must only take note.

        With no pages, and `start` at the prompt's end, it only tells the senders that they can let go of theirs.
        """
        timeout_s, addresses = self.check_request(request_id, timeout_s), self.check_sources(sources)
        transfer = Transfer(self, request_id, digest, addresses, start, np.array(pages, np.int32), on_outcome)
        self.ledger.hold(pages, until=transfer.fence)
        self.transfers[transfer] = None
        self.counts["open"] += 1
        transfer.begin(timeout_s)
        return transfer

    def peer(self, address: str) -> Peer:
        def forget() -> None:
            del self.peers[address]
            self.channel.forget(address)

        if address not in self.peers:
            self.peers[address] = Peer(self, address, self._descriptions, forget)
        return self.peers[address]

    def _on_message(self, peer: str, message: Message) -> None:
        if (source := self.peers.get(peer)) is None:
            return
        match message:
            case Welcome():
                source.on_welcome(message)
            case Refusal():
                source.on_refusal(message.nonce, Refused(message.reason))
            case Unknown() | Dial() | Done() | Drained() | Failed():
                if source.session is not None and source.session.name == message.session:
                    self._on_answer(source, source.session, message)
            case _:
                raise BadMessage(f"a receiver takes no {type(message).__name__}")

    def _on_answer(self, peer: Peer, session: InboundSession, answer: Unknown | Dial | Done | Drained | Failed) -> None:
        if isinstance(answer, Unknown):
            peer.lose("it has restarted, or dropped the session")
            return
        peer.heard_at = self.clock()
        if (receipt := session.receipts.get(answer.number)) is None:
            return
        match answer:
            case Dial():
                receipt.step(Event.DIAL, answer)
            case Done():
                receipt.step(Event.DONE, answer)
            case Drained():
                receipt.step(Event.DRAINED, Aborted(f"{session.address}: {answer.reason}"))
            case Failed():
                receipt.step(Event.FAILED, LinkError(f"{session.address}: {answer.reason}"))

    def _on_other_version(self, peer: str, data: bytes, error: Refused) -> None:
        if len(data) != len(HEADER):  # no version answers like that
            self.counts["bad_messages"] += 1
        elif (source := self.peers.get(peer)) is not None:
            source.on_refusal(None, error)

    def _links_in_use(self) -> dict[str, str]:
        return {address: peer.session.link for address, peer in self.peers.items() if peer.session}

    def _end_sessions(self) -> None:
        for transfer in list(self.transfers):
            transfer.abort(Aborted("the decode worker was closed"))
        for peer in self.peers.values():
            peer.lose("the decode worker was closed")
