"""Descriptions and tickets, as links exchange them."""

from typing import TypeVar

import msgspec

from transport.errors import LinkError

T = TypeVar("T")
pack = msgspec.msgpack.encode


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkError(f"the peer sent a malformed {kind.__name__}: {error}") from None
