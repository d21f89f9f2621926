"""Prefill-to-decode transfer over any pool and ledger: the protocol, its control channel and its links."""

from transport.endpoint import Channel, Endpoint, TransferStats, Wiring
from transport.errors import Aborted, BadMessage, LinkError, Refused, TimedOut, TransferError
from transport.link import Extents, Inbound, Link, Outbound, Window, Writer
from transport.messages import Identity
from transport.network import Network
from transport.offer import Offer
from transport.receiver import Receiver, Transfer
from transport.sender import Sender
from transport.timeouts import Timeouts

__all__ = [
    "Aborted",
    "BadMessage",
    "Channel",
    "Endpoint",
    "Extents",
    "Identity",
    "Inbound",
    "Link",
    "LinkError",
    "Network",
    "Offer",
    "Outbound",
    "Receiver",
    "Refused",
    "Sender",
    "TimedOut",
    "Timeouts",
    "Transfer",
    "TransferError",
    "TransferStats",
    "Window",
    "Wiring",
    "Writer",
]
