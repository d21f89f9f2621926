"""What the two ends of the link tell each other, through the protocol's messages.

    receiver                                         sender
    Description: ports and keys         ------->
                                        <-------     Pairing: the rails
    Ticket: a grant, on lane 7          ------->     has no queue pairs for lane 7, so it makes some
    connects                            <-------     Dial 1, for lane 7
    Ticket: the same, answering dial 1  ------->     connects, and writes
    Ticket: a later grant, on lane 7    ------->     writes

A rail is a port at each end, and a lane is a queue pair on each rail. Within a session, the numbers of
lanes, grants and dials only rise, and that is how a late or repeated message is recognised.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from transport.links.rdma.ports import Port

MAX_PORTS = 64
MAX_LANES = 1024  # in a session, so this also limits its open grants
MAX_IDLE_LANES = 16

_Number = Annotated[int, Meta(ge=0)]
_Bits24 = Annotated[int, Meta(ge=0, lt=1 << 24)]


class Target(msgspec.Struct, array_like=True):
    port: Port
    base: _Number  # the pool's first byte, as this NIC addresses it
    key: Annotated[int, Meta(ge=0, lt=1 << 32)]


class Description(msgspec.Struct, array_like=True):
    num_bytes: _Number
    targets: Annotated[list[Target], Meta(max_length=MAX_PORTS)]


class Pairing(msgspec.Struct, array_like=True):
    rails: Annotated[list[tuple[_Number, Port]], Meta(min_length=1, max_length=MAX_PORTS)]
    """A position in `Description.targets`, and the sender's port that writes to it."""


class Endpoint(msgspec.Struct, array_like=True):
    queue_pair: _Bits24
    psn: _Bits24  # the sequence number that it expects first


class Ticket(msgspec.Struct, array_like=True):
    grant: Annotated[int, Meta(ge=1)]
    lane: _Number
    live_lanes: Annotated[list[int], Meta(max_length=MAX_LANES)]  # all that the receiver had when it made the grant
    dial: _Number  # the one that the endpoints are connected to, or 0
    endpoints: list[Endpoint]

    @property
    def immediate(self) -> int:
        """Marks the end of this grant's writes, as opposed to an earlier grant's on the same lane."""
        return self.grant & 0xFFFFFFFF


class Dial(msgspec.Struct, array_like=True):
    number: Annotated[int, Meta(ge=1)]
    lane: _Number
    endpoints: list[Endpoint]
