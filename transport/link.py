"""What the protocol needs from a data path. One contract suite runs over every implementation.

A link belongs to one pool. All methods are called on the thread that owns the cache, and none waits for
the peer. Bytes that come from the peer are checked, and a bad or unusable one raises `LinkError`.

    receiver                                sender
    Link.describe()        -- Hello -->     Link.connect(description)  -> Outbound
    Link.accept(...)       <- Welcome -     Outbound.description
    Inbound.open().ticket  -- Grant -->     Outbound.dial(ticket), then Outbound.open(ticket) -> Writer
    Window.landed()        <-- Done ---     Writer.write(plan)..., Writer.finish()
"""

from collections.abc import Callable
from typing import Protocol

from kvcache import CopyPlan, Fence
from kvcache.geometry import Offsets

Extents = tuple[Offsets, Offsets]
"""Offsets and lengths in the receiver's pool, in any order. Neighbours need not be merged."""


class Writer(Protocol):
    """The sender's end of one grant.

    Its fences stop only once the source is no longer read. Success means that the bytes have been applied
    at the receiver. After a failure, any of them may have landed, or may land yet.
    """

    def write(self, plan: CopyPlan) -> Fence: ...

    def finish(self) -> Fence:
        """Mark the end, behind all the writes."""

    def close(self) -> None:
        """Called once all its fences have stopped."""


class Outbound(Protocol):
    """The sender's end of a session."""

    @property
    def description(self) -> bytes: ...

    @property
    def broken(self) -> bool:
        """No write can succeed any more. This is a hint, and proves nothing."""

    def dial(self, ticket: bytes) -> bytes | None:
        """What the window must be told before this ticket can be opened, if anything. It may be asked again."""

    def open(self, ticket: bytes) -> Writer: ...

    def close(self) -> None:
        """No more writes. Every fence of every writer stops, with no help from the peer."""


class Window(Protocol):
    """The receiver's end of one grant."""

    @property
    def ticket(self) -> bytes:
        """It may change after `answer`."""

    def answer(self, dial: bytes) -> None:
        """Take what `Outbound.dial` returned. It may come twice."""

    def landed(self) -> Fence:
        """Called when the sender says that it has finished. Succeeds once this pool's device can read the bytes."""

    def revoke(self) -> Fence:
        """Succeeds once no more bytes can land, and never fails.

        A revocable link needs no help from the peer. Any other stays pending until the sender has closed
        its `Outbound` and finished its writes, or its process has exited.
        """

    def close(self) -> None:
        """Called once there is proof that the writes have stopped, which may be before a revocation ends.

        Raises `LinkError` if bytes that have reached this machine may still be on their way to the pool.
        """


class Inbound(Protocol):
    """The receiver's end of a session."""

    @property
    def broken(self) -> bool:
        """No write can arrive any more. This is a hint, and proves nothing."""

    def open(self, extents: Callable[[], Extents]) -> Window:
        """`extents` gives the granted bytes, for a link that can refuse all others. Any thread may call it."""

    def close(self) -> None:
        """Called once all its windows are closed."""


class Link(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def revocable(self) -> bool: ...

    def describe(self) -> bytes:
        """How to write to this pool. Only a receiver calls it, so a link can wait until then to listen."""

    def connect(self, description: bytes) -> Outbound:
        """Raises `LinkError` if this link cannot reach that peer, and the next best is tried."""

    def accept(self, description: bytes) -> Inbound: ...

    def close(self) -> None:
        """Returns once the link's threads and hardware have stopped touching the pool."""
