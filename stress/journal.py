"""A bounded record of what happened to a pool's pages, and the story of a failure told from it."""

from collections import deque
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stress.order import Actor

MAX_ENTRIES = 2000
MAX_STORY_LINES = 9


class Entry(NamedTuple):
    actor: Actor
    verb: str  # "allocated", "aborted", "freed" or "wrote"
    pages: NDArray[Any]
    plane: str | None = None


class Journal:
    """It holds page ids and request names, never tokens or KV."""

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=MAX_ENTRIES)

    def note(self, actor: Actor, verb: str, pages: NDArray[Any], plane: str | None = None) -> None:
        self.entries.append(Entry(actor, verb, pages, plane))

    def story(self, reader: Actor, page: int, plane: str) -> list[str]:
        """How `reader` came to find wrong bytes there, ending with the ordering that was missing."""
        entries = [e for e in list(self.entries) if e.plane in (None, plane) and page in e.pages]
        allocations = [n for n, entry in enumerate(entries) if entry.verb == "allocated"] or [0]
        owner = entries[allocations[-1]].actor if entries else reader
        writers = [entry.actor for entry in entries[allocations[-1] :] if entry.verb == "wrote"]
        late = next((writer for writer in writers if writer.request not in (None, owner.request)), None)
        start = next((n for n in reversed(allocations) if late and entries[n].actor.request == late.request), None)
        lines: list[str] = []
        for entry in entries[allocations[-1] if start is None else start :]:
            line = _line(entry, page)
            if line not in lines[-1:]:
                lines.append(line)
        if len(lines) > MAX_STORY_LINES:
            lines[3 : 4 - MAX_STORY_LINES] = ["..."]
        lines.append(f"{reader} read page {page}, {plane}, and got wrong bytes")
        if late is not None:
            return [*lines, f"Missing ordering: the write by {late} must stop before {owner.name} frees page {page}."]
        return [
            *lines,
            f"Missing ordering: the load of page {page}, {plane}, must finish before {reader.name} reads it.",
        ]


def _line(entry: Entry, page: int) -> str:
    name, request = entry.actor.name, entry.actor.request
    match entry.verb:
        case "allocated":
            return f"{name} gave page {page} to request {request}"
        case "aborted":
            return f"{name} aborted request {request}"
        case "freed":
            return f"{name} freed page {page}"
        case _:
            return f"{entry.actor} wrote page {page}" + (f", {entry.plane}" if entry.plane else "")
