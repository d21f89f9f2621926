"""The sender's queue pairs for one lane, and the writes that are queued on them."""

from collections import deque
from collections.abc import Sequence

from kvcache import CopyPlan, Fence
from kvcache.fence import stopped_fence
from transport.errors import LinkError
from transport.links.rdma.messages import Target
from transport.links.rdma.posting import Poster, stripe
from transport.links.rdma.progress import Progress, Step
from transport.links.rdma.queue_pair import QueuePairs, Rail

_MAX_MESSAGE_BYTES = 1 << 30


class SendingEnd:
    """After `pairs.connect`, only the link's thread touches the queue pairs. Callers append and wake it."""

    def __init__(
        self, progress: Progress, rails: Sequence[Rail], targets: Sequence[Target], sizes: tuple[int, int]
    ) -> None:
        self.pairs = QueuePairs(rails, receives=False)
        self.error: LinkError | None = None
        self._progress, self._sizes = progress, sizes
        self._posters = []
        for pair, (nic, peer), target in zip(self.pairs.members, rails, targets, strict=True):
            max_bytes = min(nic.port.max_message_bytes, peer.max_message_bytes, _MAX_MESSAGE_BYTES)
            self._posters.append(Poster(pair, nic.chain, nic.base, target.base, target.key, max_bytes))
        self._next_rail = 0
        self._new: deque[tuple[CopyPlan | int, Fence]] = deque()
        self._started: deque[tuple[list[int], Fence]] = deque()  # with the count that each poster must complete
        self._is_destroyed = False

    def send(self, work: CopyPlan | int) -> Fence:
        """Queue a plan, or an immediate for every rail. The fences stop in the order queued."""
        if self._is_destroyed:
            return stopped_fence(self.error)
        self._new.append((work, fence := Fence()))
        self._progress.wake(self._step)
        return fence

    def destroy(self, reason: str) -> None:
        self.error = self.error or LinkError(reason)
        self._progress.wake(self._step)

    def _step(self) -> Step:
        if not self._is_destroyed:
            try:
                moved = self._reap()
                if self.error is None:
                    moved |= self._post()
                    return Step.MOVED if moved else Step.WAITING if self._started else Step.DONE
            except Exception as error:
                self.error = self.error or LinkError(str(error))
            # One rail's error does not stop the others from reading the source. So all go before a fence fails.
            if not self.pairs.destroy():
                return Step.WAITING
            self._is_destroyed = True
        for queue in (self._started, self._new):
            while queue:
                queue.popleft()[1].fail(self.error or "the lane was destroyed")
        return Step.DONE

    def _reap(self) -> bool:
        moved = False
        for poster in self._posters:
            moved |= poster.reap()
        while self._started and all(
            poster.num_completed >= count for poster, count in zip(self._posters, self._started[0][0], strict=True)
        ):
            self._started.popleft()[1].succeed()
        return moved

    def _post(self) -> bool:
        moved = bool(self._new)
        if moved:
            self._start(*self._new[0])
            self._new.popleft()  # only now, so that an error above finds its fence
        for poster in self._posters:
            moved |= poster.post()
        return moved

    def _start(self, work: CopyPlan | int, fence: Fence) -> None:
        if isinstance(work, int):
            for poster in self._posters:
                poster.add_end(work)
        elif len(work.length):
            for offsets, size in zip((work.src, work.dst), self._sizes, strict=True):
                if min(offsets.min(), work.length.min()) < 0 or (work.length > size - offsets).any():
                    raise LinkError("a write reaches outside its pool")
            for part in stripe(work, len(self._posters)):
                self._posters[self._next_rail].add_writes(part)
                self._next_rail = (self._next_rail + 1) % len(self._posters)
        self._started.append(([poster.num_added for poster in self._posters], fence))
