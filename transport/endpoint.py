"""What a sender and a receiver have in common: their ways to the world, and the loop that reads them."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvcache import Fence, Geometry, InvalidArgument, InvalidState, Ledger, Pool, Shard
from kvcache.checks import text
from kvcache.fence import PolledFence
from kvcache.timers import Timer, Timers, seconds
from kvcache.watcher import Watcher
from transport.errors import BadMessage, Refused, TransferError
from transport.link import Link
from transport.messages import MAX_NAME_LENGTH, Identity, Message, decode, encode
from transport.timeouts import Timeouts

log = logging.getLogger("kvfence")
MAX_WAIT_S = 3600
_IN_STEP_WAIT_S = 0.01
_POLLED_WAIT_S = 0.001  # the shortest that ZeroMQ can wait


class Channel(Protocol):
    """Carries whole messages. It may lose, repeat, delay or reorder them, and `send` never blocks."""

    @property
    def address(self) -> str:
        """Where peers reach this side, if it listens."""

    def check_peer(self, peer: str) -> None:
        """Raise `InvalidArgument` if this is no address that may be dialled."""

    def send(self, peer: str, data: bytes) -> None:
        """`peer` is a listener's address, or the name that came with a message."""

    def receive(self, wait_s: float = 0) -> list[tuple[str, bytes]]: ...

    def forget(self, peer: str) -> None:
        """Drop any connection to a listener. A later `send` makes a new one."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Wiring:
    channel: Channel
    links: Sequence[Link]  # best first
    clock: Callable[[], float]
    incarnation: str  # no other start of any worker has this name
    wake: Callable[[], object] | None = None  # from any thread, ends a wait in `channel.receive`


@dataclass(frozen=True)
class TransferStats:
    links: dict[str, str]  # the link in use with each peer
    completed: int
    failed: int
    open: int  # not yet stopped: running, or failed and waiting for proof
    revocations: int
    bad_messages: int


class Endpoint(ABC):
    """One thread owns it, the same that owns the ledger."""

    def __init__(
        self, pool: Pool, ledger: Ledger, identity: Callable[[], Identity], wiring: Wiring, timeouts: Timeouts
    ) -> None:
        self.pool, self.ledger, self.identity, self.timeouts = pool, ledger, identity, timeouts
        self.channel, self.clock = wiring.channel, wiring.clock
        self.links = {link.name: link for link in wiring.links}
        self.timers = Timers(wiring.clock)
        self.watcher = Watcher()
        self.counts: Counter[str] = Counter()
        self.closed = False
        self._incarnation, self._wake = wiring.incarnation, wiring.wake
        self._serial = 0

    def poll(self, wait_s: float = 0) -> None:
        """Handle every message, stopped fence and deadline. Waits up to `wait_s` for a message or a fence.

        Nothing announces the end of a fence such as a CUDA event, so while one is pending the wait is short.
        """
        self.check_open()
        if not (isinstance(wait_s, int | float) and 0 <= wait_s <= MAX_WAIT_S):
            raise InvalidArgument(f"wait_s must be from 0 to {MAX_WAIT_S} seconds, not {wait_s!r}")
        if self.ledger.watcher.in_step:  # no vote wakes us, and the other ranks take a long sleep for a lost rank
            wait_s = min(wait_s, _IN_STEP_WAIT_S)
        if self.watcher.has_polled:
            wait_s = min(wait_s, _POLLED_WAIT_S)
        may_sleep = wait_s > 0 and self.watcher.wake_with(self._wake)
        messages = self.channel.receive(wait_s if may_sleep else 0)
        self.watcher.wake_with(None)
        for peer, data in messages:
            try:
                self._on_message(peer, decode(data))
            except Refused as error:
                self._on_other_version(peer, data, error)
            except BadMessage as error:
                self.counts["bad_messages"] += 1
                log.debug("dropped a message from %s: %s", peer, error)
        self.watcher.poll()
        self.timers.run_due()
        self.watcher.poll()

    def stats(self) -> TransferStats:
        counts = self.counts
        return TransferStats(
            self._links_in_use(),
            *(counts[name] for name in ("completed", "failed", "open", "revocations", "bad_messages")),
        )

    def close(self) -> None:
        """Abort everything. Pages that still lack proof go on draining, and the ledger's polls notice it."""
        if self.closed:
            return
        self._end_sessions()
        for link in self.links.values():
            link.close()
        self.watcher.poll()
        self.channel.close()
        self.closed = True

        def settled() -> bool:
            self.watcher.poll()
            return not self.counts["open"]

        self.ledger.watcher.watch(PolledFence(settled), lambda: None)

    def check_open(self) -> None:
        if self.closed:
            raise InvalidState("this worker is closed")

    def check_request(self, request_id: str, timeout_s: float | None) -> float:
        """Returns the request's timeout."""
        self.check_open()
        if len(text(request_id, "a request id").encode(errors="replace")) > MAX_NAME_LENGTH:
            raise InvalidArgument(f"a request id has at most {MAX_NAME_LENGTH} bytes")
        if not request_id.isprintable():
            raise InvalidArgument("a request id must be printable text")
        return self.timeouts.request_s if timeout_s is None else seconds(timeout_s, "timeout_s")

    def on_stopped(self, fence: Fence, error: TransferError | None) -> None:
        """There is proof that a transfer touches its pages no more, so the fence that holds them stops."""
        self.counts["open"] -= 1
        if error is None:
            fence.succeed()
        else:
            fence.fail(error)

    def unique_name(self) -> str:
        self._serial += 1
        return f"{self._incarnation}/{self._serial}"

    def send(self, peer: str, message: Message) -> None:
        if not self.closed:
            self.channel.send(peer, encode(message))

    def retry(self, callback: Callable[[], object]) -> Timer:
        return self.timers.after(self.timeouts.retry_s, callback, repeat_upto_s=self.timeouts.check_s)

    def peer_geometry(self, shard: Shard, num_pages: int) -> Geometry:
        ours = self.pool.geometry
        try:
            return Geometry(ours.layout.whole.shard(shard), num_pages, ours.page_size, ours.page_first)
        except InvalidArgument as error:
            raise BadMessage(f"the peer's shard does not fit the layout: {error}") from None

    @abstractmethod
    def _on_message(self, peer: str, message: Message) -> None: ...

    @abstractmethod
    def _on_other_version(self, peer: str, data: bytes, error: Refused) -> None: ...

    @abstractmethod
    def _links_in_use(self) -> dict[str, str]: ...

    @abstractmethod
    def _end_sessions(self) -> None: ...
