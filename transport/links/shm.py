"""The shared-memory link: the sender maps the receiver's pool and copies straight into it."""

from kvcache import CopyPlan, Fence, InvalidArgument, Memory, Unavailable, native
from kvcache.fence import stopped_fence
from kvcache.host import HostMemory, HostStream
from transport.link import Writer
from transport.links.local import Beacon, LocalInbound, LocalOutbound, PeerMemory, Sessions, describe

MAX_DIRECT_BYTES = 2 << 20  # copying this much takes about as long as handing the copy to a thread and back


class ShmLink:
    name = "shm"
    revocable = False

    def __init__(self, memory: Memory) -> None:
        if not isinstance(memory, HostMemory):
            raise Unavailable("the shm link needs a pool on the host device")
        self._memory = memory
        self._sessions = Sessions()
        self.stream = HostStream("shm")

    def describe(self) -> bytes:
        return describe(self._memory)

    def connect(self, description: bytes) -> "_Outbound":
        return self._sessions.start(lambda: _Outbound(self.stream, self._memory, PeerMemory(description)))

    def accept(self, description: bytes) -> LocalInbound:
        return LocalInbound(description)

    def close(self) -> None:
        self._sessions.close()
        self.stream.close()


class _Outbound(LocalOutbound):
    def __init__(self, stream: HostStream, source: Memory, peer: PeerMemory) -> None:
        super().__init__(peer)
        self._stream, self._source = stream, source
        self._direct_bytes_left = 0

    def open(self, ticket: bytes) -> Writer:
        self._direct_bytes_left = MAX_DIRECT_BYTES  # for each grant: a long prompt may come as many small writes
        return super().open(ticket)

    def _copy(self, plan: CopyPlan) -> Fence:
        if (num_bytes := plan.num_bytes) <= self._direct_bytes_left and self._stream.record().succeeded:
            self._direct_bytes_left -= num_bytes
            try:
                native.execute(plan, self._source.array, self._peer.array)
            except InvalidArgument as error:
                return stopped_fence(error)
            return stopped_fence()
        return self._stream.copy(plan, self._source, self._peer)

    def _drain(self, beacon: Beacon) -> None:
        self._stream.launch(beacon.mark_finished)  # behind every write, which share the stream
