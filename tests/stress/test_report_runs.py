"""The runs that the reports are tested on, and a check that each has the findings it is meant to have."""

from collections import Counter
from functools import cache
from itertools import count

import numpy as np
import pytest

from kvcache import Component, Geometry, Layout
from stress import Kind, scenario
from stress.api.scenario import MAX_HISTORY
from stress.check.findings import Finding, Findings
from stress.check.journal import EVENT, WROTE, Journal
from stress.check.observer import Observer
from stress.check.run import Run
from stress.check.witness import Witness
from stress.choices import Choices
from stress.scenarios import MUTANTS, SCENARIOS
from stress.scenarios.pd_abort import STALLED
from tests.stress.test_findings import Usual, late_write, read_before_ready, source_reused, worker

HOSTILE = (
    "</title></svg></style><script>document.title='x'</script><img src=x onerror=x()>\"'&amp;]]>'s \0\ud800\u202e日本"
)


def corrupt(name, mutant=None, case=None):
    mutant = MUTANTS[mutant] if mutant else SCENARIOS[name].mutants[0]
    runs = (SCENARIOS[name].run(Choices(seed), mutant, case=case) for seed in range(100))
    return next(run for run in runs if run.found.corrupt)


def double_free(sim):
    pool = worker(sim)[1]
    pool.allocated(1, "A")
    pool.freed(1)
    pool.freed(1)


def hang(sim):
    a, b = sim.process("a"), sim.process("b")
    b.on_message(lambda message: (b.crash(), b.send(a, "pong")))
    a.send(b, "ping")
    a.after(1, lambda: a.send(b, "ping"))
    sim.eventually(lambda: False, "an answer")


def exception(sim):
    process, pool, _, compute, _ = worker(sim)
    pool.allocated(1, "A")
    process.when(compute.write(pool, 1, "A"), lambda: [].pop())


def hostile(sim):
    process, peer = sim.process(HOSTILE), sim.process(f"peer {HOSTILE}")
    pool = process.memory(HOSTILE, 2)
    pool.allocated(1, f"A{HOSTILE}")
    process.stream(HOSTILE).write(pool, 1, "A")
    process.send(peer, HOSTILE)
    pool.freed(1)
    pool.allocated(1, f"B{HOSTILE}")
    process.stream(f"other {HOSTILE}").write(pool, 1, "B")
    process.after(1, lambda: pool.freed(1))


def long_run(num_requests=18_000, late=4_000):
    """As from a real process: its own clock, a full record, and many owners between a write's queueing and landing."""
    ticks = count()
    observer = Observer(lambda: 86_400.5 + next(ticks) * 37e-6, Journal(MAX_HISTORY))
    pool = Witness(observer, "engine", "engine's pool", Geometry(Layout(2, (Component("k", 1, 8, "uint8"),)), 64, 1))
    pool.journal = Journal(10 * MAX_HISTORY)
    for n in range(num_requests):
        pages, request = np.array([n % 64 + 1]), f"request-{n:06}"
        pool.allocated(request, pages)
        writer = observer.actor(f"engine's copy stream {n % 3}", request)
        if n == late:
            stray = observer.actor("engine's NIC", request)
        pool.note(writer, WROTE, pages, 1)
        if n == late + 64 * 100:
            pool.note(stray, WROTE, pages, 1)
            observer.found.report(pool.history(int(pages[0]), 1).race(writer, True, stray, True))
        pool.freed(pages)
        if n % 1000 == 0:
            observer.note("engine", EVENT, "tick")
    return Run(observer.found, Counter(), observer.history)


def without(run, keep):
    """The same findings, with all but the last entries dropped."""
    history = Journal(keep)
    for entry in run.history.entries:
        history.add(entry)
    return Run(run.found, run.fired, history)


def no_access():
    found = Findings()
    found.report(Finding(Kind.HANG, "3 requests never ended."))
    return Run(found, Counter(), get("clean").history)


RUNS = {
    "pd-abort": (lambda: corrupt("pd-abort", "free-on-abort", STALLED), Kind.WRONG_CONTENT, 2),
    "hicache": (lambda: corrupt("hicache-read-before-ready"), Kind.WRONG_CONTENT, 2),
    "late-write": (lambda: scenario(late_write).run(Usual()), Kind.LATE_WRITE, 2),
    "read-before-ready": (lambda: scenario(read_before_ready).run(Usual()), Kind.READ_BEFORE_READY, 2),
    "source-reused": (lambda: scenario(source_reused).run(Usual()), Kind.SOURCE_REUSED, 2),
    "double-free": (lambda: scenario(double_free).run(Usual()), Kind.DOUBLE_FREE, 2),
    "leak": (lambda: SCENARIOS["pd-abort"].run(Usual(), MUTANTS["ack-only"], case="dead prefill"), Kind.LEAK, 2),
    "hang": (lambda: scenario(hang).run(Usual()), Kind.HANG, 2),
    "exception": (lambda: scenario(exception).run(Usual()), Kind.EXCEPTION, 1),
    "no-access": (no_access, Kind.HANG, 0),
    "hostile": (lambda: scenario(hostile).run(Usual()), Kind.LATE_WRITE, 2),
    "long": (long_run, Kind.LATE_WRITE, 2),
    "dropped": (lambda: without(get("pd-abort"), 5), Kind.WRONG_CONTENT, 2),
    "clean": (lambda: SCENARIOS["pd-abort"].run(Usual(), case=STALLED), None, 0),
    "empty": (lambda: scenario(lambda sim: None).run(Usual()), None, 0),
}


@cache
def get(name):
    return RUNS[name][0]()


def num_accesses(name):
    return RUNS[name][2]


@pytest.mark.parametrize("name", RUNS)
def test_each_run_has_its_finding(name):
    first = next(iter(get(name).found.details), None)
    assert (first and first.kind) == RUNS[name][1]
    assert (bool(first.first) + bool(first.second) if first else 0) == num_accesses(name)


def test_the_runs_cover_every_kind():
    assert {kind for _, kind, _ in RUNS.values()} == {*Kind, None}
