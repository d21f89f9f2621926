"""The TCP link's wire format. Integers are little-endian.

sender:    GREETING, then frames: HEADER, the destination offsets and the lengths as int64, and the bytes
receiver:  one `Verdict` byte for each frame, in order
"""

import contextlib
import enum
import socket
import struct
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from kvcache import CopyPlan
from transport.errors import LinkError

MAGIC = b"KVF1"
KEY_BYTES = 16
GREETING = struct.Struct(f"<4s{KEY_BYTES}s{KEY_BYTES}s")  # magic, the listener's token, the session's key
HEADER = struct.Struct(f"<4s{KEY_BYTES}sIQ")  # magic, ticket, fragments, bytes
MAX_FRAME_FRAGMENTS = 1 << 14
MAX_FRAME_BYTES = 64 << 20


class Verdict(enum.IntEnum):
    APPLIED = 0
    GRANT_ENDED = 1
    OUTSIDE_THE_GRANT = 2


class Endpoint(msgspec.Struct, array_like=True):
    address: Annotated[str, msgspec.Meta(max_length=64)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    token: Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
    network: str  # whose loopback a loopback address means


def checked_key(key: bytes, what: str) -> bytes:
    if len(key) != KEY_BYTES:
        raise LinkError(f"the peer sent a malformed TCP {what}")
    return key


def split(plan: CopyPlan) -> Iterator[tuple[CopyPlan, int]]:
    """The plan as frames within the limits, each with its number of bytes. Fragments are cut where need be."""
    if not plan.length.all():
        plan = CopyPlan(*(column[plan.length > 0] for column in plan))
    for first in range(0, len(plan.length), MAX_FRAME_FRAGMENTS):
        batch = CopyPlan(*(column[first : first + MAX_FRAME_FRAGMENTS] for column in plan))
        if (total := batch.num_bytes) <= MAX_FRAME_BYTES:
            yield batch, total
            continue
        ends = batch.length.cumsum()
        starts = ends - batch.length
        for low in range(0, total, MAX_FRAME_BYTES):
            high = min(low + MAX_FRAME_BYTES, total)
            rows = slice(ends.searchsorted(low, "right"), starts.searchsorted(high))
            skip = np.maximum(low - starts[rows], 0)
            length = np.minimum(ends[rows], high) - starts[rows] - skip
            yield CopyPlan(batch.src[rows] + skip, batch.dst[rows] + skip, length), high - low


def encode_head(ticket: bytes, frame: CopyPlan, num_bytes: int) -> bytes:
    table = np.concatenate((frame.dst, frame.length), dtype="<i8")
    return HEADER.pack(MAGIC, ticket, len(frame.length), num_bytes) + table.tobytes()


def tune(connection: socket.socket) -> None:
    """Keepalives end a connection to a vanished machine within a minute. A frozen process's kernel answers them."""
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    # Closing resets the connection, so that a frozen peer cannot keep abandoned bytes in this machine's kernel.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def hang_up(connection: socket.socket) -> None:
    """Wake every thread that waits on the socket. Closing it would not, and its number could be reused under them."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
