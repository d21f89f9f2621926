"""The RDMA link: one-sided writes over InfiniBand or RoCE v2, revoked by destroying the queue pairs."""

from transport.links.rdma.link import RdmaLink
from transport.links.rdma.ports import Port, find_ports

__all__ = ["Port", "RdmaLink", "find_ports"]
