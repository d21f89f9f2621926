"""How a transfer ended, as the engine may know it. In a group, all ranks learn the same thing in the same poll."""

from collections.abc import Callable

from kvcache import Fence
from kvcache.fence import DerivedFence
from kvcache.watcher import Watcher
from transport import Aborted, Offer, Transfer, TransferError


class _Decided(DerivedFence):
    """This rank's part has succeeded or failed. A part that has failed may not have stopped, so this frees nothing."""

    __slots__ = ("_part",)

    def __init__(self, part: Offer | Transfer) -> None:
        super().__init__()
        self._part = part

    def blocker(self) -> Fence | None:
        if self._part.error is not None or self._part.fence.stopped:
            self._settle(self._part.error)
        return None if self._stopped else self


class Outcome:
    def __init__(self, watcher: Watcher, part: Offer | Transfer, on_agreed: Callable[[], object]) -> None:
        """`on_agreed` is called only in a group, once the transfer has succeeded or failed on every rank."""
        self.fence = watcher.agreed(part.fence)
        self._part = part
        self._agreed = watcher.agreed(_Decided(part)) if watcher.in_step else None
        if self._agreed is not None:
            watcher.watch(self._agreed, on_agreed)

    @property
    def error(self) -> TransferError | None:
        if self._agreed is None:
            return self._part.error
        if (error := self._agreed.error) is None or isinstance(error, TransferError):
            return error
        return Aborted(str(error))
