"""A scenario is a function that drives some code on a `Sim`. A run is one set of answers to its choices."""

import inspect
import logging
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

from stress.api.blocking import in_simulated_time
from stress.api.errors import ScenarioError, plain_function
from stress.api.mutant import FENCED, Mutant
from stress.api.sim import Hung
from stress.check.actor import is_go_between, source_line
from stress.check.findings import Access, Finding, Kind
from stress.check.journal import Journal
from stress.check.run import Run
from stress.choices import Chooser
from stress.sim.backend import SimBackend
from stress.sim.world import SCENARIO

MAX_HISTORY = 50_000
_SIGNAL_STATUSES = range(129, 160)  # how the command unwinds on SIGTERM, which can come in any run
Body = Callable[..., object]


@dataclass(eq=False)
class Scenario:
    """Made by `@scenario`. It is not frozen, since pytest's marks are set on it."""

    name: str
    body: Body
    mutants: tuple[Mutant, ...] = ()
    cases: tuple[str, ...] = ()  # if there are any, the body takes one as its second argument
    report: str | None = None  # the address of the public report
    real: bool = False  # the body uses only what `Backend` has, so it also runs on real processes

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.body) or "").partition("\n\n")[0].split())

    @property
    def num_arguments(self) -> int:
        return 2 if self.cases else 1

    @property
    def __name__(self) -> str:
        """pytest puts a mark only on a callable that has one."""
        return self.name

    def __call__(self, *arguments: object) -> object:
        """So that one scenario can be a part of another."""
        return self.body(*arguments)

    def run(self, chooser: Chooser, mutant: Mutant = FENCED, revocable: bool = True, case: str | None = None) -> Run:
        """One simulated run. Without a `case`, that is its first choice."""
        history = Journal(MAX_HISTORY)
        sim = SimBackend(chooser, revocable, history=history)
        cases = [case or sim.choose("case", self.cases)] if self.cases else []
        with mutant.applied(), _quiet(), in_simulated_time(sim.world), suppress(Hung):
            try:
                sim._drive(partial(self.body, sim, *cases))
            except ScenarioError:
                raise
            except (Exception, SystemExit) as error:
                if isinstance(error, SystemExit) and error.code in _SIGNAL_STATUSES:
                    raise
                sim.world.found.report(_raised(error))
        return Run(sim.findings(), sim.faults.counts, history, frozenset(sim.allowed))


@overload
def scenario(body: Body, /) -> Scenario: ...


@overload
def scenario(
    *,
    name: str | None = None,
    mutants: Iterable[Mutant] = (),
    cases: Iterable[str] = (),
    report: str | None = None,
    real: bool = False,
) -> Callable[[Body], Scenario]: ...


def scenario(
    body: Body | None = None,
    /,
    *,
    name: str | None = None,
    mutants: Iterable[Mutant] = (),
    cases: Iterable[str] = (),
    report: str | None = None,
    real: bool = False,
) -> Any:
    """Decorates a function of a `Sim`. It runs once for each schedule, so it must keep no state between calls."""

    def decorate(body: Body) -> Scenario:
        if not callable(body):
            raise ScenarioError('@scenario takes its options by keyword, as in @scenario(name="reuse")')
        plain_function(body, "a scenario")
        listed, named = tuple(mutants) if isinstance(mutants, Iterable) else None, tuple(cases)
        if listed is None or not all(isinstance(mutant, Mutant) for mutant in listed):
            raise ScenarioError("mutants is a list of stress.Mutant")
        if len({mutant.name for mutant in (*listed, FENCED)}) <= len(listed):
            raise ScenarioError(f"each mutant needs a name of its own, and {FENCED.name!r} is the real code's")
        if isinstance(cases, str | set | frozenset) or not all(isinstance(case, str) for case in named):
            raise ScenarioError("cases is a list of strings; for other values, use sim.choose")
        return Scenario(name or getattr(body, "__name__", "scenario"), body, listed, named, report, real)

    return decorate if body is None else decorate(body)


def _raised(error: BaseException) -> Finding:
    frames = traceback.walk_tb(error.__traceback__)  # pytest's helpers mark theirs as not worth showing
    sites = [(frame.f_code.co_filename, line) for frame, line in frames if "__tracebackhide__" not in frame.f_locals]
    site = next((site for site in reversed(sites) if not is_go_between(site[0])), sites[-1])
    name = type(error).__name__
    summary = re.sub(r" at 0x[0-9a-fA-F]+>", ">", f"{name}: {error}")  # an address differs from run to run
    return Finding(Kind.EXCEPTION, summary, None, Access(SCENARIO, f"raised {name}", source=source_line(site)))


@contextmanager
def _quiet() -> Iterator[None]:
    """The library logs the faults that are injected."""
    log = logging.getLogger("kvfence")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
