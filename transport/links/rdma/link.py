"""The link itself: it opens the NICs, and pairs them with each peer's."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from kvcache import InvalidArgument, InvalidState, Memory, Unavailable
from transport.errors import LinkError
from transport.links.rdma.gpu import Gpu
from transport.links.rdma.inbound import RdmaInbound
from transport.links.rdma.messages import MAX_PORTS, Description, Pairing, Target
from transport.links.rdma.nic import Nic
from transport.links.rdma.outbound import RdmaOutbound
from transport.links.rdma.pairing import pair
from transport.links.rdma.ports import Port, find_ports
from transport.links.rdma.progress import Progress
from transport.links.rdma.queue_pair import Rail
from transport.links.rdma.receiving import ReceivingEnd
from transport.links.rdma.sending import SendingEnd
from transport.links.wire import pack, unpack

log = logging.getLogger("kvfence")

_Session = TypeVar("_Session", RdmaInbound, RdmaOutbound)


class RdmaLink:
    """`devices` names ports as `find_ports` does. By default it uses all on which the pool can be registered.

    `traffic_class` goes in every packet's header. On RoCE it is four times the DSCP, which a lossless
    network uses to choose the queue.
    """

    name = "rdma"
    revocable = True

    def __init__(self, memory: Memory, devices: Sequence[str] | None = None, *, traffic_class: int = 0) -> None:
        if not (isinstance(traffic_class, int) and 0 <= traffic_class <= 255):
            raise InvalidArgument(f"traffic_class must be from 0 to 255, not {traffic_class!r}")
        if not (ports := find_ports(devices)[:MAX_PORTS]):
            raise Unavailable(
                "the rdma link found no active InfiniBand or RoCE v2 port. Install the NIC's driver and "
                "ibverbs-providers, and check `rdma link`. A container needs /dev/infiniband"
            )
        self._num_bytes = memory.array.nbytes
        self._gpu = None if memory.gpu is None else Gpu(memory.gpu)
        self._progress = Progress()
        self._nics: list[Nic] = []
        self._sessions: list[RdmaInbound | RdmaOutbound] = []
        self._is_closed = False
        errors = []
        for port in ports:
            try:
                self._nics.append(Nic(port, memory, self._gpu, traffic_class))
            except Unavailable as error:
                errors.append(f"{port.device}: {error}")
        if errors and (devices is not None or not self._nics):
            self.close()
            raise Unavailable(errors[0])
        for message in errors:
            log.warning("the rdma link leaves out %s", message)

    @property
    def ports(self) -> list[Port]:
        return [nic.port for nic in self._nics]

    def describe(self) -> bytes:
        self._check_open()
        return pack(Description(self._num_bytes, [Target(nic.port, nic.base, nic.remote_key) for nic in self._nics]))

    def connect(self, description: bytes) -> RdmaOutbound:
        self._check_open()
        peer = unpack(description, Description)
        theirs = [target.port for target in peer.targets]
        if not (pairs := pair(self.ports, theirs)):
            raise LinkError(f"no RDMA port here ({_list(self.ports)}) has a route to the peer's ({_list(theirs)})")
        rails = [Rail(self._nics[i], theirs[j]) for i, j in pairs]
        log.info("rdma rails: %s", _list(rails))
        targets = [peer.targets[j] for _, j in pairs]
        make_end = partial(SendingEnd, self._progress, rails, targets, (self._num_bytes, peer.num_bytes))
        return self._keep(RdmaOutbound(pack(Pairing([(j, self._nics[i].port) for i, j in pairs])), make_end))

    def accept(self, description: bytes) -> RdmaInbound:
        self._check_open()
        rails, unused = [], dict(enumerate(self._nics))
        for position, port in unpack(description, Pairing).rails:
            if (nic := unused.pop(position, None)) is None or nic.port.kind != port.kind:
                raise LinkError(f"the peer paired its {port} with a port that this link does not have")
            rails.append(Rail(nic, port))
        return self._keep(RdmaInbound(partial(ReceivingEnd, self._progress, rails, self._gpu)))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        while self._sessions:
            self._sessions.pop().close()
        self._progress.close()  # its last step destroys their queue pairs and stops their fences
        for nic in self._nics:
            nic.close()
        if self._gpu:
            self._gpu.close()

    def _keep(self, session: _Session) -> _Session:
        self._sessions = [*(other for other in self._sessions if not other.broken), session]
        return session

    def _check_open(self) -> None:
        if self._is_closed:
            raise InvalidState("this link is closed")


def _list(items: Iterable[object]) -> str:
    return "; ".join(map(str, items))
