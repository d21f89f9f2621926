"""A fence stands for one asynchronous operation: pending, succeeded or failed.

Failed means that the operation has stopped and its data is bad. One that may still be running is
pending, whatever the clock says.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol

from kvcache.errors import InvalidArgument, InvalidState, InvalidType, OperationFailed

# Callbacks run under the lock, so whoever returns from `wait` finds that they have all run.
_LOCK = threading.RLock()
_WAIT_POLL_S = 0.0005


class Fence:
    """Any thread may resolve a fence, once."""

    __slots__ = ("_callbacks", "_error", "_stopped")
    polled = False  # true if nobody announces the end, so that it has to be asked for

    def __init__(self) -> None:
        self._stopped = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def succeed(self) -> None:
        self._resolve(None)

    def fail(self, error: BaseException | str = "the operation failed") -> None:
        """Only for an operation that has stopped. A timeout does not show that."""
        self._resolve(error if isinstance(error, BaseException) else OperationFailed(error))

    def blocker(self) -> "Fence | None":
        """A single operation that keeps this fence pending, or None once it has stopped."""
        return None if self._stopped else self

    @property
    def pending(self) -> bool:
        return self.blocker() is not None

    @property
    def stopped(self) -> bool:
        return self.blocker() is None

    @property
    def succeeded(self) -> bool:
        return self.blocker() is None and self._error is None

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def error(self) -> BaseException | None:
        return self._error if self._stopped or self.blocker() is None else None

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until the fence has stopped, and say whether it has. Not for a scheduler's thread."""
        if self._stopped and not (self._callbacks or self.polled):
            return True
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while (blocker := self.blocker()) is not None:
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return False
            stopped = threading.Event()
            blocker._on_stop(stopped.set)
            stopped.wait(_WAIT_POLL_S if blocker.polled else left)
        with _LOCK:  # the thread that stopped it may still be running its callbacks
            return True

    def _on_stop(self, callback: Callable[[], object]) -> None:
        with _LOCK:
            if self._stopped:
                callback()
            else:
                self._callbacks.append(callback)

    def _resolve(self, error: BaseException | None) -> None:
        with _LOCK:
            if self._stopped:
                raise InvalidState("this fence has already stopped")
            self._error = error
            self._stopped = True
            for callback in self._callbacks:
                callback()
            self._callbacks.clear()

    def __repr__(self) -> str:
        return f"<Fence {'pending' if self.pending else 'failed' if self.failed else 'succeeded'}>"


class DerivedFence(Fence):
    """A fence whose state is read from somewhere else. Subclasses call `_settle` from `blocker`."""

    __slots__ = ()
    polled = True

    def _settle(self, error: BaseException | None = None) -> None:
        self._error = error
        self._stopped = True

    def _on_stop(self, callback: Callable[[], object]) -> None:
        if self._stopped:
            callback()

    def _resolve(self, error: BaseException | None) -> None:
        raise InvalidState("this fence follows an operation, and only that operation can stop it")


class PolledFence(DerivedFence):
    """Succeeds once `query` returns true. A query that raises proves nothing, so it stays pending."""

    __slots__ = ("_query",)

    def __init__(self, query: Callable[[], bool]) -> None:
        super().__init__()
        self._query = query

    def blocker(self) -> Fence | None:
        if not self._stopped:
            try:
                if self._query():
                    self._settle()
            except Exception:
                pass
        return None if self._stopped else self


class _AllOf(DerivedFence):
    __slots__ = ("_members", "_next")

    def __init__(self, members: Sequence[Fence]) -> None:
        super().__init__()
        self._members = members
        self._next = 0

    def blocker(self) -> Fence | None:
        if self._stopped:
            return None
        members = self._members
        for position in range(self._next, len(members)):
            if (blocker := members[position].blocker()) is not None:
                self._next = position
                return blocker
        self._settle(next((member._error for member in members if member._error is not None), None))
        return None


def all_of(fences: Iterable[Fence]) -> Fence:
    """Stops when every member has, and has then failed if any member did."""
    members = tuple(fences)
    return members[0] if len(members) == 1 else _AllOf(members)


def stopped_fence(error: BaseException | None = None) -> Fence:
    fence = Fence()
    fence._resolve(error)
    return fence


class Event(Protocol):
    """A recorded `torch.cuda.Event`, or anything else that can be asked whether it has finished."""

    def query(self) -> bool: ...


Awaited = Fence | Future[Any] | Event
After = Awaited | Sequence[Awaited] | None


def as_fence(after: After) -> Fence | None:
    """The fence for an `after=` argument, or None if it names no operation."""
    if after is None or isinstance(after, Fence):
        return after
    if isinstance(after, Future):
        return follow(after)
    if isinstance(after, (list, tuple)):
        members = [fence for fence in map(as_fence, after) if fence is not None]
        return all_of(members) if members else None
    if not callable(query := getattr(after, "query", None)):
        raise InvalidType(
            f"expected a Fence, a concurrent.futures.Future, a recorded event or a list of them, "
            f"not {type(after).__name__}"
        )
    # torch creates the CUDA event at its first record. Until then the handle is 0 and query says "done".
    if getattr(after, "cuda_event", None) == 0:
        raise InvalidArgument("this event has not been recorded, so it stands for no work")
    return PolledFence(query)


def follow(future: Future[Any]) -> Fence:
    fence = Fence()
    # A future can be cancelled only before it runs, so a cancelled one has stopped.
    future.add_done_callback(lambda f: fence._resolve(CancelledError() if f.cancelled() else f.exception()))
    return fence
