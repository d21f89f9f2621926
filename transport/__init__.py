"""Prefill-to-decode transfer over any pool and ledger: the protocol, its control channel and its links."""

from transport.endpoint import Channel, TransferStats, Wiring
from transport.errors import Aborted, LinkError, Refused, TimedOut, TransferError
from transport.link import Link
from transport.messages import Identity
from transport.network import Network
from transport.offer import Offer
from transport.receiver import Receiver, Transfer
from transport.sender import Sender
from transport.timeouts import Timeouts

__all__ = [
    "Aborted",
    "Channel",
    "Identity",
    "Link",
    "LinkError",
    "Network",
    "Offer",
    "Receiver",
    "Refused",
    "Sender",
    "TimedOut",
    "Timeouts",
    "Transfer",
    "TransferError",
    "TransferStats",
    "Wiring",
]
