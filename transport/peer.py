"""The receiver's side of the handshake, and the sessions that it yields."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvcache import Route
from kvcache.timers import Timer
from transport.endpoint import Endpoint, log
from transport.errors import BadMessage, LinkError, TransferError
from transport.link import Inbound
from transport.machines import Event
from transport.messages import Hello, Unknown, Welcome

if TYPE_CHECKING:
    from transport.receipt import Receipt


class InboundSession:
    """The grants to one incarnation of a sender."""

    def __init__(self, name: str, address: str, link: str, inbound: Inbound, route: Route) -> None:
        self.name, self.address, self.link, self.inbound, self.route = name, address, link, inbound, route
        self.receipts: dict[int, Receipt] = {}
        self.asking: dict[int, None] = {}  # those that still want an answer, in order
        self.next_number = 0
        self.lost = False

    @property
    def floor(self) -> int:
        return next(iter(self.asking), self.next_number)

    def lose(self, why: str) -> None:
        """A lost session gets no answers. That is no proof, so its grants go on to revocation."""
        self.lost = True
        receipts = list(self.receipts.values())
        for receipt in receipts:
            receipt.step(Event.PEER_LOST, LinkError(f"lost {self.address}: {why}"))
        if not receipts:
            self.inbound.close()

    def remove(self, number: int) -> None:
        del self.receipts[number]
        if self.lost and not self.receipts:
            self.inbound.close()


class Peer:
    """One sender's address. After a silence it is greeted again, so that no grant goes to a sender long gone."""

    def __init__(
        self, endpoint: Endpoint, address: str, descriptions: dict[str, bytes], on_unused: Callable[[], object]
    ) -> None:
        self.session: InboundSession | None = None
        self.waiting: dict[Callable[[TransferError | None], object], None] = {}
        self.heard_at = endpoint.clock()
        self._endpoint, self._address, self._on_unused = endpoint, address, on_unused
        self._descriptions = descriptions  # by link, best first
        self._hello: Hello | None = None  # the one that awaits an answer
        self._identity = endpoint.identity()
        self._unusable: dict[str, str] = {}  # links that the sender chose and this side could not accept
        self._retry = Timer()
        check_s = endpoint.timeouts.check_s
        self._check = endpoint.timers.after(check_s, self._on_check, repeat_upto_s=check_s)

    def recent_session(self) -> InboundSession | None:
        endpoint = self._endpoint
        recent = endpoint.clock() - self.heard_at < endpoint.timeouts.check_s
        usable = self.session and recent and self._identity == endpoint.identity() and not self.session.inbound.broken
        return self.session if usable else None

    def greet(self, callback: Callable[[TransferError | None], object]) -> None:
        self.waiting[callback] = None
        if self._hello is None or self._hello.identity != self._endpoint.identity():
            self._start_greeting()

    def on_welcome(self, welcome: Welcome) -> None:
        if self._hello is None or welcome.nonce != self._hello.nonce:
            return
        if self.session is None and welcome.session == self._hello.session:
            # It was lost meanwhile. Taking it up again would reuse grant numbers, and old answers would pass for new.
            self._start_greeting()
            return
        if self.session is None or welcome.session != self.session.name:
            if welcome.link not in dict(self._hello.links):
                raise BadMessage("the peer chose a link that was not offered")
            endpoint = self._endpoint
            route = Route(endpoint.peer_geometry(welcome.shard, welcome.num_pages), endpoint.pool.geometry)
            self.lose("it has restarted, or dropped the session")
            try:
                inbound = endpoint.links[welcome.link].accept(welcome.description)
            except LinkError as error:
                self._unusable[welcome.link] = str(error)
                endpoint.send(self._address, Unknown(welcome.session))
                self._start_greeting()
                return
            self.session = InboundSession(welcome.session, self._address, welcome.link, inbound, route)
            log.info("receiving from %s over %s%s", self._address, welcome.link, welcome.passed_over)
        self._identity, self.heard_at = self._hello.identity, self._endpoint.clock()
        self._end_greeting(None)

    def on_refusal(self, nonce: str | None, error: TransferError) -> None:
        if self._hello is not None and nonce in (None, self._hello.nonce):
            reasons = "".join(f"; {link}: {why}" for link, why in self._unusable.items())
            error = type(error)(f"{self._address}: {error}{reasons}")
            log.warning("refused by %s", error)
            self._end_greeting(error)

    def lose(self, why: str) -> None:
        if (session := self.session) is not None:
            self.session = None
            session.lose(why)
            # On a link that cannot be revoked, the sender's closing is the proof. Untold, it closes only when idle.
            self._endpoint.send(self._address, Unknown(session.name))

    def _start_greeting(self) -> None:
        endpoint, geometry = self._endpoint, self._endpoint.pool.geometry
        if self.session is not None and self.session.inbound.broken:
            self.lose("its link is broken")
        links = [link for link in self._descriptions.items() if link[0] not in self._unusable]
        session = self.session.name if self.session else None
        self._hello = hello = Hello(
            endpoint.unique_name(), session, endpoint.identity(), geometry.layout.part, geometry.num_pages, links
        )
        self._retry.cancel()
        self._retry = endpoint.retry(
            lambda: endpoint.send(self._address, hello) if self.waiting else self._end_greeting(None)
        )
        endpoint.send(self._address, hello)

    def _end_greeting(self, error: TransferError | None) -> None:
        self._hello, self._unusable = None, {}
        self._retry.cancel()
        waiting, self.waiting = self.waiting, {}
        for callback in waiting:
            callback(error)

    def _on_check(self) -> None:
        session, endpoint = self.session, self._endpoint
        if session is not None and session.inbound.broken:
            self.lose("its link is broken")
        elif session and not session.receipts and endpoint.clock() - self.heard_at > endpoint.timeouts.idle_s:
            self.lose("the session was idle")
        if self.session is None and not self.waiting:
            self._check.cancel()
            self._retry.cancel()
            self._on_unused()
