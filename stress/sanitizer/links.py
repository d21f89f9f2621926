"""Watches a worker's links and its control channel. Each end checks its own pool."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stress.check.journal import RECEIVED, SENT
from stress.sanitizer.pool import RealPool
from stress.sanitizer.tracker import intercept
from stress.sanitizer.windows import Windows
from stress.sanitizer.writes import Writers
from transport import Wiring
from transport.errors import BadMessage, Refused
from transport.link import Inbound, Link, Outbound
from transport.messages import AboutGrant, Done, Drained, Grant, Message, decode


class WiringWatch:
    def __init__(self, worker: Any, wiring: Wiring, pool: RealPool) -> None:
        self._worker, self._pool = worker, pool
        self._windows, self._writers = Windows(pool), Writers(pool)
        intercept(wiring.channel, "send", self._send)
        intercept(wiring.channel, "receive", self._receive)
        for link in wiring.links:
            intercept(link, "connect", partial(self._connect, link))
            intercept(link, "accept", partial(self._accept, link))
            intercept(link, "close", self._close)

    def _close(self, close: Callable[[], None]) -> None:
        close()
        self._writers.on_poll()  # there will be no other

    def _connect(self, link: Link, connect: Callable[[bytes], Outbound], description: bytes) -> "_Session":
        outbound, name = connect(description), f"{self._pool.worker}'s {link.name} link"
        return _Session(outbound, lambda ticket: self._writers.open(name, outbound.open(ticket), self._worker.endpoint))

    def _accept(self, link: Link, accept: Callable[[bytes], Inbound], description: bytes) -> "_Session":
        inbound = accept(description)
        return _Session(inbound, partial(self._windows.open, f"a peer's {link.name} link", inbound.open))

    def _send(self, send: Callable[[str, bytes], None], peer: str, data: bytes) -> None:
        step = self._note(message := _decoded(data), SENT, f"to {peer}")
        self._windows.on_sent(message if isinstance(message, Grant) else None)
        if isinstance(message, Done | Drained):
            self._writers.on_promise(message, step)
        send(peer, data)

    def _receive(self, receive: Callable[[float], list[tuple[str, bytes]]], wait_s: float = 0) -> Any:
        self._writers.on_poll()
        messages = receive(wait_s)
        for peer, data in messages:
            self._note(message := _decoded(data), RECEIVED, f"from {peer}")
            if isinstance(message, Done | Drained):  # `Failed` and `Unknown` promise nothing
                self._windows.on_promise(message)
        return messages

    def _note(self, message: Message | None, verb: str, whom: str) -> int | None:
        """The record gets a message's kind and number, and nothing that it carries."""
        if not isinstance(message, AboutGrant):
            return None
        return self._pool.tracker.note(self._pool.worker, verb, f"{type(message).__name__} {message.number} {whom}")


class _Session:
    """One end of a session, with another `open`. Intercepting would make a cycle that keeps the peer's pool mapped."""

    def __init__(self, inner: Inbound | Outbound, opener: Callable[[Any], object]) -> None:
        self._inner, self.open = inner, opener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _decoded(data: bytes) -> Message | None:
    try:
        return decode(data)
    except (BadMessage, Refused):
        return None
