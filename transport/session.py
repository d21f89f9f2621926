"""The sender's side of a session: the grants of one receiver, and what was promised about them."""

from typing import TYPE_CHECKING

from kvcache import Route
from transport.delivery import Delivery
from transport.errors import Aborted, BadMessage, LinkError, Refused, TransferError
from transport.link import Link, Outbound
from transport.machines import Event
from transport.messages import Abort, Dial, Grant, Hello, Message

if TYPE_CHECKING:
    from transport.sender import Sender

MAX_OPEN_GRANTS = 4096
MAX_REMEMBERED_GRANTS = 1 << 20


class OutboundSession:
    """Its name is never used again, so once it is closed, no grant of it can start a write."""

    def __init__(self, sender: "Sender", peer: str, hello: Hello, route: Route, link: Link, outbound: Outbound) -> None:
        self.name = sender.unique_name()
        self.peer, self.nonce, self.identity = peer, hello.nonce, hello.identity
        self.route, self.link, self.outbound = route, link, outbound
        self.heard_at = sender.clock()
        self.num_open = 0
        self._sender = sender
        self._deliveries: dict[int, Delivery] = {}
        self._floor = 0
        self._check = sender.timers.after(sender.timeouts.check_s, self._on_check, sender.timeouts.check_s)

    def send(self, message: Message) -> None:
        self._sender.send(self.peer, message)

    def on_message(self, message: Grant | Abort) -> None:
        if message.floor > message.number:
            raise BadMessage("a grant lies below its own floor")
        self._raise_floor(message.floor)
        if message.number < self._floor:
            return
        if (delivery := self._deliveries.get(message.number)) is None:
            error = self._objection()
            try:
                if error is None and isinstance(message, Grant) and (dial := self.outbound.dial(message.ticket)):
                    self.send(Dial(self.name, message.number, dial))
                    return
            except LinkError as unusable:
                error = unusable
            delivery = self._deliveries[message.number] = Delivery(self._sender, self, message.number)
            if error is not None:
                delivery.step(Event.ABORT, error)
                if len(self._deliveries) > MAX_REMEMBERED_GRANTS:
                    self.close(error)
                return
        if isinstance(message, Grant):
            delivery.on_grant(message)
        else:
            delivery.step(Event.ABORT, Aborted("the decode worker aborted the request"))

    def close(self, error: TransferError) -> None:
        if self._sender.forget(self):
            self._check.cancel()
            for delivery in self._deliveries.values():
                if delivery.running:
                    delivery.step(Event.ABORT, error)
            self.outbound.close()

    def _objection(self) -> TransferError | None:
        if self.num_open >= MAX_OPEN_GRANTS or len(self._deliveries) >= MAX_REMEMBERED_GRANTS:
            return Aborted("the prefill worker has too many grants from this decode worker")
        if difference := self._sender.identity().difference(self.identity):  # the weights were updated
            return Refused(difference)
        return None

    def _raise_floor(self, floor: int) -> None:
        if floor <= self._floor:
            return
        few = floor - self._floor <= len(self._deliveries)
        passed = range(self._floor, floor) if few else [number for number in self._deliveries if number < floor]
        self._floor = floor
        for delivery in [self._deliveries.pop(number) for number in passed if number in self._deliveries]:
            if delivery.running:  # it was revoked, and the abort was lost
                delivery.step(Event.ABORT, Aborted("the decode worker aborted the request"))

    def _on_check(self) -> None:
        timeouts = self._sender.timeouts
        if self.outbound.broken:
            self.close(LinkError("the link to the decode worker is broken"))
        elif self._sender.clock() - self.heard_at > (timeouts.stall_s if self.num_open else timeouts.idle_s):
            self.close(LinkError("the decode worker has gone silent"))
