"""The search itself, as the command, the pytest plug-in and Python callers all run it."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from kvcache import InvalidArgument
from kvcache.checks import integer
from stress.api.mutant import Mutant
from stress.api.scenario import Scenario
from stress.check.findings import Kind
from stress.names import known
from stress.search.determinism import check_repeats, not_deterministic
from stress.search.exhaustive import Exhaustive
from stress.search.mixed import Mixed
from stress.search.pct import Pct
from stress.search.random_walk import RandomWalk
from stress.search.result import Exploration, Failure
from stress.search.shrink import shrink as shrunk
from stress.search.steps import Steps
from stress.search.strategy import Strategy
from stress.search.subject import Subject, Trace
from stress.search.workers import ordered_map, usable_jobs

DEFAULT_RUNS, DEFAULT_BOUND = 1_000, 2
SAMPLERS = {"mixed": Mixed, "random": RandomWalk, "pct": Pct}
EXHAUSTIVE = "exhaustive"
_UNLIMITED = 1 << 62
_CHECK_EVERY = 64


@dataclass(frozen=True)
class _Hit:
    number: int  # of the run, from 1
    steps: Steps
    kind: Kind


@dataclass
class _Tally:
    runs: int = 0
    fired: Counter[str] = field(default_factory=Counter)
    allowed: set[str] = field(default_factory=set)
    first: _Hit | None = None  # with any finding
    wanted: _Hit | None = None
    cut_short: bool = False

    def count(self, trace: Trace, kind: Kind | None) -> None:
        self.runs += 1
        self.fired.update(trace.run.fired)
        self.allowed |= trace.run.allowed
        if details := trace.run.found.details:
            self.first = self.first or _Hit(self.runs, trace.steps, details[0].kind)
            if kind is None or kind in trace.run.found.first:
                self.wanted = _Hit(self.runs, trace.steps, kind or details[0].kind)

    def add(self, later: "_Tally") -> None:
        first, self.wanted = (
            hit and _Hit(self.runs + hit.number, hit.steps, hit.kind) for hit in (later.first, later.wanted)
        )
        self.first = self.first or first
        self.runs += later.runs
        self.fired.update(later.fired)
        self.allowed |= later.allowed


def explore(
    scenario: Scenario,
    *,
    mutant: Mutant | str | None = None,
    strategy: str | None = None,
    runs: int | None = None,
    bound: int | None = None,
    kind: Kind | str | None = None,
    seed: int = 0,
    link: str = "rdma",
    jobs: int | None = None,
    shrink: bool = True,
    progress: Callable[[int], object] = lambda runs: None,
) -> Exploration:
    """Runs the scenario until a run has a finding (of `kind`, if given), and shrinks that run.

    A `bound` asks for the exhaustive strategy, which has no limit on `runs` unless one is given. The result does not
    depend on `jobs`, which is by default the number of cores. Nothing is saved: see `Failure.save`.
    """
    subject, jobs, seed = Subject.of(scenario, mutant, link), usable_jobs(jobs), integer(seed, "seed", 0, _UNLIMITED)
    wanted = None if kind is None else Kind(known(kind, list(Kind), "kind of finding"))
    name = known(strategy or ("mixed" if bound is None else EXHAUSTIVE), [*SAMPLERS, EXHAUSTIVE], "strategy")
    search: Strategy[Any]
    if name == EXHAUSTIVE:
        bound = DEFAULT_BOUND if bound is None else integer(bound, "bound", 0, _UNLIMITED)
        search, limit = Exhaustive(subject, bound), _UNLIMITED
    elif bound is not None:
        raise InvalidArgument(f"a bound is for the {EXHAUSTIVE} strategy, not {name}")
    else:
        search, limit = SAMPLERS[name](subject, seed), DEFAULT_RUNS
    if runs is not None:
        limit = integer(runs, "runs", 1, _UNLIMITED)

    started = time.perf_counter()
    uneventful = subject.follow(())
    tally, exhausted = _search(subject, search, uneventful, wanted, limit, jobs, progress)
    elapsed_s = time.perf_counter() - started
    hit = tally.wanted or tally.first
    failure = None if hit is None else _failure(subject, hit, shrink)
    check_repeats(subject, uneventful)
    fired, idle = dict(sorted(tally.fired.items())), tuple(sorted(tally.allowed - tally.fired.keys()))
    first = tally.first.number if tally.first else None
    return Exploration(
        subject, name, seed, bound, wanted, tally.runs, exhausted, fired, idle, first, failure, elapsed_s
    )


def _search(
    subject: Subject,
    strategy: Strategy[Any],
    uneventful: Trace,
    kind: Kind | None,
    limit: int,
    jobs: int,
    progress: Callable[[int], object],
) -> tuple[_Tally, int | None]:
    """Parts are added up in their order, whichever ends first. So the lowest-numbered failing run wins."""

    def run_part(numbered: tuple[int, Any], limit: int = limit) -> _Tally:
        (number, part), tally = numbered, _Tally()
        for trace in strategy.runs(part):
            if tally.runs == limit:
                tally.cut_short = True
                break
            tally.count(trace, kind)
            if tally.wanted:
                break
            if (number + tally.runs) % _CHECK_EVERY == 2:
                check_repeats(subject, trace)
                check_repeats(subject, uneventful)  # state that builds up over many runs
        return tally

    total = _Tally()
    total.count(uneventful, kind)
    check_repeats(subject, uneventful)
    if total.wanted:
        return total, None
    with closing(ordered_map(run_part, enumerate(strategy.parts()), jobs)) as results:
        for numbered, tally in results:
            if tally.runs > limit - total.runs:
                tally = run_part(numbered, limit - total.runs) if total.runs < limit else _Tally(cut_short=True)
            total.add(tally)
            progress(total.runs)
            if tally.wanted or tally.cut_short:
                return total, strategy.covered_before(numbered[1])
    return total, strategy.covered_before(None)


def _failure(subject: Subject, hit: _Hit, shrink: bool) -> Failure:
    trace = subject.follow(hit.steps)
    check_repeats(subject, trace)
    if trace.steps != hit.steps or (finding := trace.run.found.first.get(hit.kind)) is None:
        raise not_deterministic(subject, f"run {hit.number} found {hit.kind}, and its choices do not do so again")
    minimal = False
    if shrink:
        trace, minimal = shrunk(subject, trace, finding)
        check_repeats(subject, trace)
    return Failure(subject, trace, trace.run.found.first[hit.kind], hit.number, len(hit.steps), minimal)
