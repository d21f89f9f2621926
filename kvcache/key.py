"""The identity of a sequence's KV: its tokens, and whatever else the KV depends on."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache.checks import integer, text
from kvcache.errors import InvalidType

TOKEN_BYTES = 8
_MIN_LONG_PROMPT = 2048
ExtraKey = tuple[int, int, bytes | str]
"""(start, length, digest): the tokens in that range stand for content with that digest, such as an image."""
_Extra = tuple[int, int, str]


class Key:
    """A page is named by its tokens, the `lookahead` tokens after it, its marks, and all pages before it.

    A mark is something other than tokens that the KV depends on from that page onwards: the namespace on
    page 0, and each extra key on the first page that sees it.
    """

    __slots__ = (
        "_label",
        "_labelled",
        "_marked",
        "_names",
        "_names_scope",
        "data",
        "extras",
        "lookahead_bytes",
        "marks",
        "page_bytes",
    )

    def __init__(
        self,
        tokens: NDArray[np.int64],
        page_size: int,
        lookahead: int = 0,
        namespace: str = "",
        extra_keys: Iterable[ExtraKey] | None = None,
    ) -> None:
        # For a short prompt, a second copy costs less than asking NumPy for its buffer.
        self.data = bytearray(tokens.tobytes() if len(tokens) < _MIN_LONG_PROMPT else tokens.data)
        self.page_bytes = page_size * TOKEN_BYTES
        self.lookahead_bytes = lookahead * TOKEN_BYTES
        self.marks: dict[int, tuple[Hashable, ...]] = {0: (text(namespace, "namespace"),)}
        self.extras: Sequence[_Extra] = ()
        self._names_scope: str | None = None
        self._labelled = -1
        if extra_keys is not None:
            self._mark(_checked(extra_keys, len(tokens)))

    @classmethod
    def rebuilt(cls, spans: list[bytearray], marks: dict[int, Any], page_size: int, lookahead: int) -> "Key":
        """The key of the pages that these consecutive spans and their marks name."""
        key = cls(np.empty(0, np.int64), page_size, lookahead, marks[0][0])
        for span in spans:
            key.data[max(len(key.data) - key.lookahead_bytes, 0) :] = span
        key._mark([extra for mark in marks.values() for extra in mark if isinstance(extra, tuple)])
        return key

    @property
    def page_size(self) -> int:
        return self.page_bytes // TOKEN_BYTES

    def __len__(self) -> int:
        return len(self.data) // TOKEN_BYTES

    @property
    def num_pages(self) -> int:
        """The pages that are fully named."""
        named = len(self.data) - self.lookahead_bytes
        return named // self.page_bytes if named > 0 else 0

    def span(self, start: int, stop: int) -> bytearray:
        """The tokens that name the pages from `start` to `stop`."""
        return self.data[start * self.page_bytes : stop * self.page_bytes + self.lookahead_bytes]

    def label(self, page: int) -> Hashable:
        """What tells this page from others with the same prefix.

        The last is kept, with its hash, since the page that ended a match is the next to be published.
        """
        if page != self._labelled:
            start, size = page * self.page_bytes, self.page_bytes + self.lookahead_bytes
            tokens = bytes(self.data[start : start + size])
            self._label: Hashable = (tokens, self.marks[page]) if page in self.marks else tokens
            self._labelled = page if len(tokens) == size else -1
        return self._label

    def same_first_page(self, other: "Key") -> bool:
        return self.label(0) == other.label(0)

    def next_mark(self, page: int, limit: int) -> int:
        """The first page after this one that has a mark, or `limit` if that comes sooner. It needs `extras`."""
        marked = self._marked
        return limit if page >= marked[-1] else min(limit, marked[bisect_right(marked, page)])

    def shortest(self, num_pages: int) -> int:
        """The fewest tokens that still name the first `num_pages` as now. An extra key that they see stays whole."""
        if not num_pages:
            return 0
        seen = shortest = (num_pages * self.page_bytes + self.lookahead_bytes) // TOKEN_BYTES
        for start, length, _ in self.extras:
            if start < seen:
                shortest = max(shortest, start + length)
        return shortest

    def truncate(self, num_tokens: int) -> None:
        del self.data[num_tokens * TOKEN_BYTES :]
        self._labelled = -1
        if self.extras:
            self._mark([(a, min(n, num_tokens - a), d) for a, n, d in self.extras if a < num_tokens])

    def digest(self, scope: str) -> bytes:
        """The name of all of this KV outside the process. `scope` covers the model, weights and layout."""
        header = json.dumps([scope, self.marks[0][0], self.extras, self.page_bytes, self.lookahead_bytes])
        digest = hashlib.sha256(header.encode() + b"\0")
        digest.update(self.data)
        return digest.digest()

    def page_names(self, scope: str, num_pages: int) -> list[bytes]:
        """The name of each leading page outside the process, as a chain of SHA-256. Stored pages depend on it.

        Names are kept, so ask only for pages that will not be truncated.
        """
        if scope != self._names_scope:
            self._names_scope = scope
            self._names = [hashlib.sha256(json.dumps([scope, self.page_bytes, self.lookahead_bytes]).encode()).digest()]
        names, marks, size = self._names, self.marks, self.page_bytes
        data, span = bytes(self.span(len(names) - 1, num_pages)), size + self.lookahead_bytes
        for n, page in enumerate(range(len(names) - 1, min(num_pages, self.num_pages))):
            mark = json.dumps(marks[page]).encode() if page in marks else b""
            names.append(hashlib.sha256(names[-1] + data[n * size : n * size + span] + mark).digest())
        return names[1 : num_pages + 1]

    def _mark(self, extras: list[_Extra]) -> None:
        self.extras, self.marks = extras, {0: self.marks[0][:1]}
        for extra in extras:
            page = max(extra[0] * TOKEN_BYTES - self.lookahead_bytes, 0) // self.page_bytes
            self.marks[page] = (*self.marks.get(page, ()), extra)
        self._marked = [*self.marks]


def _checked(extra_keys: Iterable[ExtraKey], num_tokens: int) -> list[_Extra]:
    try:
        triples = [(start, length, digest) for start, length, digest in extra_keys]
    except (TypeError, ValueError):
        raise InvalidType("extra_keys must be a list of (start, length, digest)") from None
    extras = []
    for start, length, digest in triples:
        start = integer(start, "an extra key's start", 0, num_tokens - 1)
        length = integer(length, "an extra key's length", 1, num_tokens - start)
        if not isinstance(digest, bytes | str):
            raise InvalidType(f"an extra key's digest must be bytes or a string, not {type(digest).__name__}")
        extras.append((start, length, f"b{digest.hex()}" if isinstance(digest, bytes) else f"s{digest}"))
    return sorted(extras)
