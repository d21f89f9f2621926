"""The shared-memory link: the sender maps the receiver's pool and copies straight into it."""

from kvcache import CopyPlan, Fence, Memory, Unavailable, all_of
from kvcache.host import HostMemory, HostStream
from transport.links.local import Beacon, LocalInbound, PeerMemory, describe


class ShmLink:
    name = "shm"
    revocable = False

    def __init__(self, memory: Memory) -> None:
        if not isinstance(memory, HostMemory):
            raise Unavailable("the shm link needs a pool on the host device")
        self._memory = memory
        self.stream = HostStream("shm")

    def describe(self) -> bytes:
        return describe(self._memory)

    def connect(self, description: bytes) -> "_Outbound":
        return _Outbound(self.stream, self._memory, PeerMemory(description))

    def accept(self, description: bytes) -> LocalInbound:
        return LocalInbound(description)

    def close(self) -> None:
        self.stream.close()


class _Outbound:
    def __init__(self, stream: HostStream, source: Memory, peer: PeerMemory) -> None:
        self.stream, self.source, self.peer = stream, source, peer
        self._beacon = Beacon()
        self.description = self._beacon.description

    @property
    def broken(self) -> bool:
        return self.peer.exited()

    def dial(self, ticket: bytes) -> None:
        return None

    def open(self, ticket: bytes) -> "_Writer":
        return _Writer(self)

    def close(self) -> None:
        self.stream.launch(self._beacon.mark_finished)  # behind every write, which share the stream


class _Writer:
    def __init__(self, outbound: _Outbound) -> None:
        self._outbound = outbound
        self._writes: list[Fence] = []

    def write(self, plan: CopyPlan) -> Fence:
        out = self._outbound
        self._writes.append(out.stream.copy(plan, out.source, out.peer))
        return self._writes[-1]

    def finish(self) -> Fence:
        return all_of(self._writes)

    def close(self) -> None:
        pass
