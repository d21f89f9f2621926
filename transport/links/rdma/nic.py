"""One port, opened, with the pool registered on it."""

import os
from typing import Any

from kvcache import Memory, Unavailable
from transport.errors import LinkError
from transport.links.rdma import verbs
from transport.links.rdma.gpu import Gpu
from transport.links.rdma.ports import Port
from transport.links.rdma.posting import Chain


class Nic:
    def __init__(self, port: Port, memory: Memory, gpu: Gpu | None, traffic_class: int) -> None:
        v = verbs.load()
        self.port, self.traffic_class = port, traffic_class
        self._memory = memory  # it must outlive its registration
        with verbs.reraise(Unavailable, f"cannot open {port}"):
            self.context = v.Context(name=port.device)
            try:
                self.max_queue_depth: int = self.context.query_device().max_qp_wr
                self.domain = v.PD(self.context)
                self._region, self.base = register(self.domain, memory, gpu)
            except BaseException:
                self.context.close()
                raise
        self.remote_key: int = self._region.rkey
        self.chain = Chain(self._region.lkey)
        # A write with an immediate uses up a receive, but puts nothing in it. The constructor insists on a buffer.
        self.receive = v.RecvWR(num_sge=1, sg=[v.SGE(0, 0, 0)])
        self.receive.num_sge = 0

    def close(self) -> None:
        """pyverbs destroys whatever is left in a context, queue pairs first."""
        with verbs.reraise(LinkError, f"cannot close {self.port}, which may still touch the pool"):
            self.context.close()


def register(domain: Any, memory: Memory, gpu: Gpu | None) -> tuple[Any, int]:
    """The memory region, and the address by which work requests name its first byte."""
    v = verbs.load()
    num_bytes = memory.array.nbytes
    access = v.IBV_ACCESS_LOCAL_WRITE | v.IBV_ACCESS_REMOTE_WRITE
    advice = "Raise the limit on locked memory (`ulimit -l`, or a container's memlock limit)"
    if gpu is not None:
        try:
            fd, offset = gpu.export(memory.address, num_bytes)
            try:
                # pyverbs gives such a region its offset as its address. The region keeps the dma-buf alive.
                return v.DmaBufMR(domain, num_bytes, access, dmabuf=fd, offset=offset), offset
            finally:
                os.close(fd)
        except (LinkError, v.PyverbsError) as error:
            advice = (
                f"dma-buf failed too ({error}). Install NVIDIA's open kernel driver on Linux 5.12 or later, "
                f"or run `modprobe nvidia-peermem`"
            )
    try:
        return v.MR(domain, num_bytes, access, address=memory.address), memory.address
    except v.PyverbsError as error:
        raise Unavailable(f"cannot register the pool's {num_bytes} bytes for RDMA ({error}). {advice}") from None
