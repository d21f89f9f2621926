"""The receiver's queue pairs for one lane, and the two proofs that they give: landed, and destroyed."""

from collections import deque
from collections.abc import Sequence

from kvcache import Fence
from transport.errors import LinkError
from transport.links.rdma.gpu import Gpu
from transport.links.rdma.progress import Progress, Step
from transport.links.rdma.queue_pair import RECEIVE_DEPTH, QueuePairs, Rail


class ReceivingEnd:
    """The link's thread has the queue pairs while a landing is pending, and from `destroy` on.

    At any other time the cache's thread has them.
    """

    def __init__(self, progress: Progress, rails: Sequence[Rail], gpu: Gpu | None) -> None:
        self.pairs = QueuePairs(rails, receives=True)
        self.dial = 0
        self.error: LinkError | None = None
        self._progress, self._gpu = progress, gpu if gpu and gpu.needs_flush else None
        self._immediates = [deque[int](maxlen=RECEIVE_DEPTH) for _ in rails]  # the latest on each rail
        self._landing: tuple[int, Fence] | None = None
        self._destroyed = Fence()

    def is_reusable(self) -> bool:
        """Also replaces the receives that earlier grants used up."""
        return self._landing is None and self._poll()

    def landed(self, immediate: int) -> Fence:
        fence = Fence()
        if self.error and self._destroyed.stopped:
            fence.fail(self.error)
        elif self._gpu is None and self._has_landed(immediate):
            fence.succeed()
        else:
            self._landing = immediate, fence
            self._progress.wake(self._step)
        return fence

    def destroy(self, reason: str) -> Fence:
        self.error = self.error or LinkError(reason)
        self._progress.wake(self._step)
        return self._destroyed

    def flush(self) -> bool:
        """A NIC has finished with a write while it may still be on its way to the GPU's memory."""
        try:
            if self._gpu:
                self._gpu.flush()
        except LinkError as error:
            self.error = self.error or error
            return False
        return True

    def _step(self) -> Step:
        if landing := self._landing:
            if self._has_landed(landing[0]) and self.flush():
                self._landing = None  # first, for whoever sees the fence may reuse the lane
                landing[1].succeed()
            elif self.error is None:
                return Step.WAITING
        if self.error is None:
            return Step.DONE
        if self._destroyed.pending:
            if not (self.pairs.destroy() and self.flush()):
                return Step.WAITING
            self._destroyed.succeed()
        # A failed fence has stopped, so a landing fails only once no rail can deliver any more.
        if landing := self._landing:
            self._landing = None
            landing[1].fail(self.error)
        return Step.DONE

    def _has_landed(self, immediate: int) -> bool:
        """Rails are in no order with each other, so each carries its own mark of the end."""
        return self._poll() and all(immediate in latest for latest in self._immediates)

    def _poll(self) -> bool:
        if self.error is None:
            try:
                for rail, pair in enumerate(self.pairs.members):
                    if completions := pair.poll():
                        self._immediates[rail].extend(completion.imm_data for completion in completions)
                        pair.post_receives(len(completions))
            except LinkError as error:
                self.error = error
        return self.error is None
