"""A bounded record of what happened to a pool's pages, and the story of a failure told from it."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stress.order import Actor

MAX_ENTRIES = 8000
MAX_STORY_LINES = 9


class Entry(NamedTuple):
    actor: Actor
    verb: str  # "allocated", "queued a load", "aborted", "freed" or "wrote"
    pages: NDArray[Any]
    plane: str | None = None


class Journal:
    """It holds page ids and request names, never tokens or KV."""

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=MAX_ENTRIES)

    def note(self, actor: Actor, verb: str, pages: NDArray[Any], plane: str | None = None) -> None:
        self.entries.append(Entry(actor, verb, pages, plane))

    def storyteller(self, reader: Actor, page: int, plane: str) -> Callable[[], list[str]]:
        """Tells, when asked, how `reader` came to find wrong bytes there just now."""
        return partial(_story, list(self.entries), reader, page, plane)


def _story(everything: list[Entry], reader: Actor, page: int, plane: str) -> list[str]:
    entries = [entry for entry in everything if entry.plane in (None, plane) and page in entry.pages]
    start, cause = _cause(entries, reader, page, plane)
    lines = [line for line, _ in groupby(_line(entry, page) for entry in entries[start:])]
    if len(lines) > MAX_STORY_LINES:
        lines[4 : 5 - MAX_STORY_LINES] = ["..."]
    return [*lines, f"{reader} read page {page}, {plane}, and got wrong bytes", cause]


def _cause(entries: list[Entry], reader: Actor, page: int, plane: str) -> tuple[int, str]:
    """The entry at which the story starts, and its last line. An ordering is named only if the entries show it."""
    allocations = [n for n, entry in enumerate(entries) if entry.verb == "allocated"]
    last = allocations[-1] if allocations else 0
    writers = [entry.actor for entry in entries[last:] if entry.verb == "wrote"]
    earlier = {entries[n].actor.request: n for n in allocations[:-1]}
    for writer in reversed(writers):
        start = earlier.get(writer.request, last)
        owner = entries[last].actor
        if writer.request != owner.request and any(entry.verb == "freed" for entry in entries[start:last]):
            return start, f"Missing ordering: the write by {writer} must stop before {owner.name} frees page {page}."
    if not writers and any(entry.verb == "queued a load" for entry in entries[last:]):
        return last, f"Missing ordering: the load of page {page}, {plane}, must finish before {reader.name} reads it."
    return last, "The cause was not observed."


def _line(entry: Entry, page: int) -> str:
    name, request = entry.actor.name, entry.actor.request
    match entry.verb:
        case "allocated":
            return f"{name} gave page {page} to request {request}"
        case "aborted":
            return f"{name} aborted request {request}"
        case "queued a load":
            return f"{name} queued a load of page {page} from the host tier"
        case "freed":
            return f"{name} freed page {page}"
        case _:
            return f"{entry.actor} wrote page {page}" + (f", {entry.plane}" if entry.plane else "")
