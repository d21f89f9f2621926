"""The CUDA IPC link: the sender maps the receiver's pool, and a kernel of its own copies straight into it."""

import os

import msgspec

from kvcache import CopyPlan, Fence, InvalidArgument, Memory, Unavailable
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.memory import Exported, ImportedMemory, export
from kvcache.cuda.stream import CudaStream
from kvcache.host import HostStream
from transport.errors import LinkError
from transport.links.local import Beacon, LocalInbound, LocalOutbound, PeerMemory, Sessions
from transport.links.wire import pack, unpack


class IpcReceiver(msgspec.Struct, array_like=True):
    beacon: bytes  # mapping it shows that the receiver is a living process of this user and machine
    pool: Exported


class IpcSender(msgspec.Struct, array_like=True):
    beacon: bytes
    may_use_mps: bool


class CudaIpcLink:
    name = "cuda-ipc"
    revocable = False

    def __init__(self, memory: Memory) -> None:
        if memory.gpu is None:
            raise Unavailable("the cuda-ipc link needs a pool on a GPU")
        self.memory = memory
        self.device = Gpu(memory.gpu)
        self.stream = CudaStream(self.device)
        self.closer = HostStream("cuda-ipc")  # waits for the GPU in place of the cache's thread
        self.closer.launch(self.device.use)
        self._beacon = Beacon()
        self._sessions = Sessions()

    def describe(self) -> bytes:
        """Raises `Unavailable` for a pool that cannot be exported. Such a pool can still send."""
        return pack(IpcReceiver(self._beacon.description, export(self.device, self.memory)))

    def connect(self, description: bytes) -> "_Outbound":
        return self._sessions.start(lambda: _Outbound(self, unpack(description, IpcReceiver)))

    def accept(self, description: bytes) -> LocalInbound:
        sender = unpack(description, IpcSender)
        # Under MPS a client's kernels run in the server's context, which outlives the client.
        return LocalInbound(sender.beacon, exit_is_proof=not sender.may_use_mps)

    def close(self) -> None:
        self._sessions.close()
        self.closer.close()
        self.stream.close()


class _Outbound(LocalOutbound):
    def __init__(self, link: CudaIpcLink, receiver: IpcReceiver) -> None:
        super().__init__(PeerMemory(receiver.beacon))
        if self._peer.pid == os.getpid():
            raise LinkError("CUDA IPC cannot reach a pool of the same process")
        self._link = link
        self.description = pack(IpcSender(self.description, link.device.may_use_mps))
        try:
            self._pool = ImportedMemory(link.device, receiver.pool)
        except (InvalidArgument, RuntimeError) as error:
            raise LinkError(f"GPU {link.device.index} cannot map the peer's pool ({error})") from None

    def _copy(self, plan: CopyPlan) -> Fence:
        return self._link.stream.copy(plan, self._link.memory, self._pool)

    def _drain(self, beacon: Beacon) -> None:
        def finish() -> None:
            self._link.stream.synchronize()  # an error is no proof, and leaves the beacon unmarked
            try:
                self._pool.close()  # first, since the receiver may free its pool once it sees the beacon
            finally:
                beacon.mark_finished()

        self._link.closer.launch(finish)
