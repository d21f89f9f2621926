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
    allocations = [n for n, entry in enumerate(entries) if entry.verb == "allocated"] or [0]
    owner = entries[allocations[-1]].actor if entries else reader
    writers = [entry.actor for entry in entries[allocations[-1] :] if entry.verb == "wrote"]
    late = next((writer for writer in reversed(writers) if writer.request not in (None, owner.request)), None)
    start = next((n for n in reversed(allocations) if late and entries[n].actor.request == late.request), None)
    shown = entries[allocations[-1] if start is None else start :]
    lines = [line for line, _ in groupby(_line(entry, page) for entry in shown)]
    if len(lines) > MAX_STORY_LINES:
        lines[4 : 5 - MAX_STORY_LINES] = ["..."]
    lines.append(f"{reader} read page {page}, {plane}, and got wrong bytes")
    if late is not None:
        return [*lines, f"Missing ordering: the write by {late} must stop before {owner.name} frees page {page}."]
    return [*lines, f"Missing ordering: the load of page {page}, {plane}, must finish before {reader.name} reads it."]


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
