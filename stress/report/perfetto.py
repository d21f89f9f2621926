"""The whole history in Chrome's trace-event JSON, which Perfetto opens.

One millisecond of the trace is one step. The run's own time is a counter, and an argument of every event. Slices on
a thread must nest, so operations that overlap on a lane get more threads, and waiting in a queue is an async slice.
"""

import json
from collections.abc import Sequence
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from stress.check.actor import source_line
from stress.check.run import Run
from stress.report import words
from stress.report.timeline import Event, Lane, Subject, Timeline, operations, stack

STEP_US = 1000
_REPORT_PID = 1
_MAX_NAME = 80


def write_perfetto(path: Path | str, run: Run, title: str, steps: Sequence[object] = ()) -> None:
    timeline, trace = Timeline(run), _Trace(title)
    end = timeline.events[-1].position if timeline.events else 0
    told = {"steps": list(map(str, steps)), "dropped_events": timeline.num_dropped}
    trace.slice(trace.thread(_REPORT_PID, "run"), "run", f"{title} (1 ms is one step)", 0, end, told)
    trace.lanes(timeline)
    for subject in timeline.subjects:
        trace.finding(subject, end)
    for subject in {subject.page: subject for subject in timeline.subjects if subject.page}.values():
        trace.owners(subject, end)
    trace.events.sort(key=lambda event: (event.get("ts", -1), -event.get("dur", 0)))  # a parent before its children
    lines = ",\n".join(json.dumps(_printable(event), separators=(",", ":")) for event in trace.events)
    Path(path).write_bytes(f'{{"traceEvents":[\n{lines}\n]}}\n'.encode())


class _Trace:
    def __init__(self, title: str) -> None:
        self.events: list[dict[str, Any]] = []
        self._ids = count(_REPORT_PID + 1)  # no thread shares a process's number, or it would be its main thread
        self._pids: dict[str, int] = {}
        self._threads: dict[tuple[int, str, int], dict[str, int]] = {}
        self._thread_of: dict[Event, dict[str, int]] = {}
        self._name("process_name", {"pid": _REPORT_PID}, title)

    def thread(self, pid: int, name: str, row: int = 0) -> dict[str, int]:
        if (pid, name, row) not in self._threads:
            thread = self._threads[pid, name, row] = {"pid": pid, "tid": next(self._ids)}
            self._name("thread_name", thread, f"{name} ({row + 1})" if row else name)
        return self._threads[pid, name, row]

    def slice(self, thread: dict[str, int], sort: str, name: str, first: int, last: int, args: dict[str, Any]) -> None:
        when = {"ts": first * STEP_US, "dur": (last + 1 - first) * STEP_US}
        given = {key: value for key, value in args.items() if value not in (None, "", [])}
        self.events.append({"ph": "X", "cat": sort, "name": name, **thread, **when, "args": given})

    def lanes(self, timeline: Timeline) -> None:
        for lane, queued in operations(timeline.events).items():
            spans = [(events[0].position, events[-1].position) for events in queued.values()]
            for (start, events), row in zip(queued.items(), stack(spans), strict=True):
                self._operation(self._lane(lane, row), start, events)
        time_s = None
        for event in timeline.events:
            entry, thread = event.entry, self._thread_of.setdefault(event, self._lane(event.lane))
            args = {"request": entry.actor.request, "pool": entry.pool, "pages": words.pages(event), "text": entry.text}
            args |= {"source": source_line(entry.actor.site)}
            timed = {**args, "time_s": event.time_s}
            self.slice(thread, entry.verb, words.label(event, _MAX_NAME), event.position, event.position, timed)
            if event.send is not None:
                self._flow("message", words.label(event.send, _MAX_NAME), event.send, event)
            if event.time_s not in (None, time_s):
                time_s, where = event.time_s, {"pid": _REPORT_PID, "ts": event.position * STEP_US}
                self.events.append({"ph": "C", "name": "clock", **where, "args": {"seconds": time_s}})

    def finding(self, subject: Subject, end: int) -> None:
        if subject.finding is None:
            return
        events, name = list(subject.accesses), words.heading(subject)
        args = {"summary": subject.finding.summary, "missing": subject.finding.missing}
        accesses = {**args, "accesses": [str(access) for access in subject.accesses.values()]}
        first, last = (events[0].position, events[-1].position) if events else (end, end)
        self.slice(self.thread(_REPORT_PID, f"finding: {name.lower()}"), "finding", name, first, last, accesses)
        if len(events) == 2:
            self._flow("conflict", name, *events)

    def owners(self, subject: Subject, end: int) -> None:
        thread, handovers = self.thread(_REPORT_PID, f"owner of {subject.page}"), subject.handovers
        for event, after in zip_longest(handovers, handovers[1:]):
            self.slice(thread, "owner", words.owner(event), event.position, after.position - 1 if after else end, {})

    def _lane(self, lane: Lane, row: int = 0) -> dict[str, int]:
        if lane.process not in self._pids:
            self._pids[lane.process] = next(self._ids)
            self._name("process_name", {"pid": self._pids[lane.process]}, lane.process)
        return self.thread(self._pids[lane.process], lane.name, row)

    def _operation(self, thread: dict[str, int], queued: int, events: list[Event]) -> None:
        first, request = events[0], events[0].entry.actor.request
        self._thread_of.update(dict.fromkeys(events, thread))
        if len(events) > 1:
            name = "operation" if request is None else f"operation for {request}"
            self.slice(thread, "operation", name, first.position, events[-1].position, {})
        wait = {"cat": "queued", "name": f"queued on {first.lane.name}", **thread, "id2": {"local": hex(queued)}}
        self.events.append({"ph": "b", **wait, "ts": queued * STEP_US, "args": {"request": request} if request else {}})
        self.events.append({"ph": "e", **wait, "ts": first.position * STEP_US})

    def _flow(self, sort: str, name: str, start: Event, end: Event) -> None:
        """Each end lies inside its event's slice, and binds to that."""
        flow = {"cat": sort, "name": name, "id": next(self._ids), "bp": "e"}
        for phase, event in (("s", start), ("f", end)):
            middle = event.position * STEP_US + STEP_US // 2
            self.events.append({"ph": phase, **flow, **self._thread_of[event], "ts": middle})

    def _name(self, what: str, where: dict[str, int], name: str) -> None:
        self.events.append({"ph": "M", "name": what, **where, "args": {"name": name}})


def _printable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_printable(item) for item in value]
    return words.printable(value) if isinstance(value, str) else value
