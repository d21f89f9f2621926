"""The control messages. Any of them may be late, lost, repeated or from an earlier incarnation of a peer."""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvcache import Shard
from kvcache.ledger import MAX_PAGES
from transport.errors import BadMessage, Refused

VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20  # a grant takes four bytes for each page
MAX_METADATA_BYTES = 1 << 20
MAX_NAME_LENGTH = 1024
MAX_REASON_LENGTH = 8192
MAX_LINKS = 16

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
PoolSize = Annotated[int, Meta(ge=1, le=MAX_PAGES)]

HEADER = VERSION.to_bytes(2, "big")
"""Every version starts a message with its number, and answers another version with the header alone."""


class Identity(msgspec.Struct, frozen=True):
    """What two peers must agree on."""

    model: str
    weights_version: str
    layout: str
    page_size: int
    key_lookahead: int
    context_limit: int | None

    def difference(self, decode: "Identity") -> str:
        """Empty if this, the prefill worker's, equals the decode worker's."""
        if self == decode:
            return ""
        return "; ".join(
            f"{field.replace('_', ' ')} differs: prefill has {ours!r}, decode has {theirs!r}"
            for field in self.__struct_fields__
            if (ours := getattr(self, field)) != (theirs := getattr(decode, field))
        )


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Hello(_Message, frozen=True):
    """Asks for a session, or whether `session` still stands. Only an answer with this nonce counts."""

    nonce: Name
    session: Name | None
    identity: Identity
    shard: Shard
    num_pages: PoolSize
    links: Annotated[list[tuple[Name, bytes]], Meta(max_length=MAX_LINKS)]  # best first


class Welcome(_Message, frozen=True):
    """The sender names a session after its incarnation, and never uses the name again."""

    nonce: Name
    session: Name
    shard: Shard
    num_pages: PoolSize
    link: Name
    description: bytes
    passed_over: str  # why better links were not chosen


class Refusal(_Message, frozen=True):
    nonce: Name
    reason: str


class Unknown(_Message, frozen=True):
    """This side has no such session. From a sender that promises nothing: whoever had it may still be writing."""

    session: Name


class AboutGrant(_Message, frozen=True):
    """A session and a number name a grant. Request ids do not, since they may be reused."""

    session: Name
    number: Count


class Grant(AboutGrant, frozen=True):
    floor: Count  # the receiver wants no answer about lower numbers, so the sender can forget them
    request_id: Name
    digest: bytes
    start: Count  # pages of the prompt that the receiver has already
    pages: bytes  # little-endian int32
    planes: list[Count]  # in the sender's layout
    ticket: bytes
    checksum: bool


class Abort(AboutGrant, frozen=True):
    floor: Count


class Dial(AboutGrant, frozen=True):
    data: bytes


class Done(AboutGrant, frozen=True):
    """Every byte has landed, and no write will start, even if the grant comes again."""

    metadata: Annotated[bytes, Meta(max_length=MAX_METADATA_BYTES)]
    checksum: int | None


class Drained(AboutGrant, frozen=True):
    """The acknowledgement: every started write has landed, and none will start, even if the grant comes later."""

    reason: str


class Failed(AboutGrant, frozen=True):
    """A send error. It is no acknowledgement, since the failed write may land yet."""

    reason: str


Message = Hello | Welcome | Refusal | Unknown | Grant | Abort | Dial | Done | Drained | Failed
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def explain(error: object) -> str:
    """An error as text that a message or a log can carry, whatever it quotes."""
    return str(error)[:MAX_REASON_LENGTH].encode(errors="replace").decode()


def encode(message: Message) -> bytes:
    return HEADER + msgspec.msgpack.encode(message)


def decode(data: bytes) -> Message:
    """Raises `Refused` for another version of the protocol."""
    if not len(HEADER) <= len(data) <= MAX_MESSAGE_BYTES:
        raise BadMessage(f"a message of {len(data)} bytes")
    if not data.startswith(HEADER):
        theirs = int.from_bytes(data[: len(HEADER)], "big")
        raise Refused(f"protocol version differs: this worker has {VERSION}, its peer has {theirs}")
    try:
        return _decoder.decode(memoryview(data)[len(HEADER) :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessage(str(error)) from None
