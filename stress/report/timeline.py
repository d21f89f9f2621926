"""A run's history as events on lanes, with each finding tied to its events.

Everything is placed by step and not by time, since virtual time has ties and long gaps.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stress.check.actor import Actor
from stress.check.findings import Access, Finding, Kind
from stress.check.journal import ABORTED, ALLOCATED, FREED, NO_PAGES, READ, RECEIVED, SENT, WROTE, Entry
from stress.check.run import Run
from stress.sim.world import SCENARIO

SCHEDULER = "scheduler"
OWNERSHIP = (ALLOCATED, ABORTED, FREED)
_OF = "'s "  # as in "decode's compute stream"


class Lane(NamedTuple):
    process: str
    name: str


class Page(NamedTuple):
    pool: str
    number: int

    def __str__(self) -> str:
        return f"page {self.number} of {self.pool}"


@dataclass(eq=False)
class Event:
    entry: Entry
    lane: Lane
    position: int  # counts events and the queueing of operations, from 0 and with no gaps
    time_s: float | None  # since the first entry. None for an access that only a finding tells of
    queued: int | None  # the position at which its operation was queued
    send: "Event | None" = None
    receipts: "list[Event]" = field(default_factory=list)


@dataclass(frozen=True)
class Subject:
    """What one figure is about: a finding, or in a clean run the page that changed hands most."""

    finding: Finding | None
    accesses: dict[Event, Access]  # in the order in which they happened
    early_free: Event | None
    page: Page | None
    on_page: list[Event]

    @property
    def handovers(self) -> list[Event]:
        return [event for event in self.on_page if event.entry.verb in OWNERSHIP]

    def owner_at(self, position: int) -> Event | None:
        """The last allocation, abort or free before that."""
        return next((event for event in reversed(self.handovers) if event.position < position), None)


class Timeline:
    def __init__(self, run: Run) -> None:
        self.num_dropped = run.history.num_dropped
        recorded, findings = list(run.history.entries), run.found.details
        self.num_recorded = len(recorded)
        told = _entries_of(findings, recorded)
        entries = {id(entry): entry for entry in (*recorded, *told.values())}
        schedulers = {e.actor.name for e in recorded if e.verb in (*OWNERSHIP, SENT, RECEIVED)}
        self._processes = sorted(schedulers, key=len, reverse=True)
        self.events = self._place(entries.values(), recorded[0].time_s if recorded else 0)
        self._by_step = {event.entry.step: event for event in self.events}
        for event in self.events:
            if event.entry.sent_step is not None and (send := self._by_step.get(event.entry.sent_step)):
                event.send = send
                send.receipts.append(event)
        events = {id(event.entry): event for event in self.events}
        placed = {access: events[id(entry)] for access, entry in told.items()}
        self.subjects = [self._subject(finding, placed) for finding in findings] or [self._clean()]
        named = [access.request for access in told]
        requests = dict.fromkeys([*named, *(entry.actor.request for entry in recorded)])
        self.requests = {name: rank for rank, name in enumerate(name for name in requests if name is not None)}
        self.num_named = len(set(named) - {None})  # those that findings name come first

    def lane(self, name: str) -> Lane:
        """Of an actor or a pool. A process's own name may hold the separator, so the known ones are tried first."""
        process = next((p for p in self._processes if name == p or name.startswith(p + _OF)), name.partition(_OF)[0])
        return Lane(process, name[len(process + _OF) :] or ("script" if name == SCENARIO else SCHEDULER))

    def _place(self, entries: Iterable[Entry], origin_s: float) -> list[Event]:
        ordered = sorted(entries, key=lambda entry: entry.step)
        queued = {e.actor.step for e in ordered if e.verb in (READ, WROTE) and 0 < e.actor.step < e.step}
        keys = sorted([*((step, -1) for step in queued), *((entry.step, n) for n, entry in enumerate(ordered))])
        positions = {key: position for position, key in enumerate(keys)}
        lanes = {name: self.lane(name) for name in {entry.actor.name for entry in ordered}}
        return [
            Event(
                entry,
                lanes[entry.actor.name],
                positions[entry.step, n],
                None if math.isnan(entry.time_s) else entry.time_s - origin_s,
                positions.get((entry.actor.step, -1)),
            )
            for n, entry in enumerate(ordered)
        ]

    def _subject(self, finding: Finding, placed: dict[Access, Event]) -> Subject:
        both = sorted(filter(None, (finding.first, finding.second)), key=lambda access: placed[access].position)
        pages = [Page(access.pool or "", access.page) for access in both if access.page is not None]
        page = pages[-1] if pages and finding.kind != Kind.HANG else None
        early_free = None if finding.early_free is None else self._by_step.get(finding.early_free)
        return Subject(finding, {placed[access]: access for access in both}, early_free, page, self._on(page))

    def _clean(self) -> Subject:
        changes = defaultdict(list)
        for entry in (event.entry for event in self.events):
            if entry.verb in (ALLOCATED, ABORTED) and len(entry.pages):
                changes[entry.pool].append(entry.pages)
        counts = {pool: np.bincount(np.concatenate(pages)) for pool, pages in changes.items()}
        pool = max(counts, key=lambda pool: int(counts[pool].max()), default=None)
        page = None if pool is None else Page(pool, int(counts[pool].argmax()))
        return Subject(None, {}, None, page, self._on(page))

    def _on(self, page: Page | None) -> list[Event]:
        if page is None:
            return []
        return [e for e in self.events if e.entry.pool == page.pool and e.entry.touches(page.number, None)]


def _entries_of(findings: list[Finding], recorded: list[Entry]) -> dict[Access, Entry]:
    """An entry for each access. One that the history has dropped, or never held, is made from the finding."""
    known = {(entry.step, entry.actor.name): entry for entry in recorded}
    end = max((entry.step for entry in recorded), default=0) + 1
    entries = {}
    for finding in findings:
        for access, default in ((finding.first, 0), (finding.second, end)):
            if access is not None:
                step = default if access.step is None else access.step
                pages = NO_PAGES if access.page is None else np.array([access.page])
                made = Entry(step, math.nan, Actor(access.actor, access.request), access.verb, access.pool or "", pages)
                entries[access] = made if access.step is None else known.setdefault((step, access.actor), made)
    return entries


def stack(spans: Iterable[tuple[int, int]]) -> list[int]:
    """For spans in the order of their starts, the lowest row in which each overlaps no other."""
    ends: list[int] = []
    rows = []
    for start, end in spans:
        rows.append(next((row for row, last in enumerate(ends) if last < start), len(ends)))
        ends[rows[-1] : rows[-1] + 1] = [end]
    return rows


def operations(events: Iterable[Event]) -> dict[Lane, dict[int, list[Event]]]:
    """Each lane's accesses, by the position at which their operation was queued."""
    lanes: dict[Lane, dict[int, list[Event]]] = {}
    for event in events:
        if event.queued is not None:
            lanes.setdefault(event.lane, {}).setdefault(event.queued, []).append(event)
    return lanes
