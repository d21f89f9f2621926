"""Reliable connections: how they are made, connected, polled and destroyed."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from transport.errors import LinkError
from transport.links.rdma import verbs
from transport.links.rdma.messages import Endpoint
from transport.links.rdma.nic import Nic
from transport.links.rdma.ports import Port

log = logging.getLogger("kvfence")

SEND_DEPTH = 2048
RECEIVE_DEPTH = 8  # a grant uses one, and they are replaced before the next grant

# An unanswered write fails after seven tries of 4.096 us << 17 each, which is at least 3.8 s.
_ACK_TIMEOUT, _RETRIES = 17, 6  # Soft-RoCE would take 7 to mean for ever
_NOT_READY_TIMER, _NOT_READY_RETRIES = 20, 6  # 10 ms apart; 7 would mean for ever
_HOP_LIMIT = 64
_MAX_COMPLETIONS_PER_POLL = 64


class Rail(NamedTuple):
    nic: Nic
    peer: Port

    def __str__(self) -> str:
        return f"{self.nic.port} and the peer's {self.peer}"


class QueuePair:
    """One end of a connection that carries writes one way. It has a completion queue to itself."""

    def __init__(self, rail: Rail, receives: bool) -> None:
        v, nic = verbs.load(), rail.nic
        self.rail = rail
        self.depth = min(RECEIVE_DEPTH if receives else SEND_DEPTH, nic.max_queue_depth)
        self._attributes = v.QPAttr(port_num=nic.port.number)
        self._attributes.qp_access_flags = v.IBV_ACCESS_REMOTE_WRITE if receives else 0
        size = v.QPCap(max_send_wr=1, max_recv_wr=self.depth) if receives else v.QPCap(self.depth, max_recv_wr=1)
        with verbs.reraise(LinkError, f"cannot make a queue pair on {nic.port}"):
            self._cq = v.CQ(nic.context, self.depth + 1)  # after an error every request completes, signalled or not
            setup = v.QPInitAttr(qp_type=v.IBV_QPT_RC, scq=self._cq, rcq=self._cq, cap=size, sq_sig_all=0)
            self._qp = v.QP(nic.domain, setup, self._attributes)
        # A NIC may reuse a destroyed queue pair's number. Only the sequence number then keeps out the
        # packets that were meant for the old one.
        self.endpoint = Endpoint(self._qp.qp_num, secrets.randbits(24))
        if receives:
            self.post_receives(self.depth)

    def connect(self, peer: Endpoint) -> None:
        v, a = verbs.load(), self._attributes
        ours, theirs = self.rail.nic.port, self.rail.peer
        a.path_mtu = getattr(v, f"IBV_MTU_{min(ours.mtu_bytes, theirs.mtu_bytes)}")
        a.dest_qp_num, a.sq_psn, a.rq_psn = peer.queue_pair, peer.psn, self.endpoint.psn
        a.timeout, a.retry_cnt = _ACK_TIMEOUT, _RETRIES
        a.min_rnr_timer, a.rnr_retry = _NOT_READY_TIMER, _NOT_READY_RETRIES
        a.max_rd_atomic = a.max_dest_rd_atomic = 1
        # RoCE and virtual InfiniBand ports need the global header, and other InfiniBand ports accept it.
        header = v.GlobalRoute(
            dgid=v.GID(theirs.gid.hex(":", 2)),
            sgid_index=ours.gid_index,
            hop_limit=_HOP_LIMIT,
            traffic_class=self.rail.nic.traffic_class,
        )
        a.ah_attr = v.AHAttr(dlid=theirs.lid, port_num=ours.number, is_global=1, gr=header)
        with verbs.reraise(LinkError, f"cannot connect {self.rail}"):
            self._qp.to_rts(a)

    def post(self, first: Any) -> None:
        self._qp.post_send(first)

    def post_receives(self, count: int) -> None:
        with verbs.reraise(LinkError, f"cannot post a receive on {self.rail.nic.port}"):
            for _ in range(count):
                self._qp.post_recv(self.rail.nic.receive)

    def poll(self) -> list[Any]:
        """The completions so far, oldest first. It does not wait."""
        try:
            completions: list[Any] = self._cq.poll(_MAX_COMPLETIONS_PER_POLL)[1]
        except verbs.load().PyverbsError as error:
            raise LinkError(f"cannot poll {self.rail.nic.port}: {error}") from None
        for completion in completions:
            if completion.status:
                reason = verbs.load().cqe_status_to_str(completion.status)
                raise LinkError(f"RDMA between {self.rail} failed: {reason}")
        return completions

    def destroy(self) -> None:
        """Once this returns, the NIC neither reads nor writes for this queue pair. The error state is not enough."""
        with verbs.reraise(LinkError, f"cannot destroy a queue pair on {self.rail.nic.port}"):
            self._qp.close()
            self._cq.close()


class QueuePairs:
    """One side of a lane. Those that are made before an error are destroyed as their last reference goes."""

    def __init__(self, rails: Sequence[Rail], receives: bool) -> None:
        self.members = [QueuePair(rail, receives) for rail in rails]
        self.endpoints = [member.endpoint for member in self.members]
        self._has_complained = False

    def connect(self, endpoints: Sequence[Endpoint]) -> None:
        if len(endpoints) != len(self.members):
            raise LinkError(f"the peer named {len(endpoints)} queue pairs for {len(self.members)} rails")
        for member, endpoint in zip(self.members, endpoints, strict=True):
            member.connect(endpoint)

    def destroy(self) -> bool:
        """False if the driver refused, which proves nothing: call it again."""
        try:
            for member in self.members:
                member.destroy()
        except LinkError as error:
            if not self._has_complained:
                log.error("%s; its pages stay held until a retry succeeds", error)
            self._has_complained = True
            return False
        return True
