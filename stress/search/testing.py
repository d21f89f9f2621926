"""Scenarios as pytest tests. Only the plug-in imports this."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import pytest

from kvcache import InvalidArgument
from stress.api.mutant import FENCED, Mutant
from stress.api.scenario import Scenario
from stress.search import record
from stress.search.explore import explore
from stress.search.locate import reference_to
from stress.search.replay import Outcome, replay
from stress.search.result import Exploration, Failure
from stress.search.shell import command, printable
from stress.search.subject import Subject

_OPTIONS = ("runs", "strategy", "bound", "kind", "seed", "link", "jobs", "mutant", "shrink")
_SEARCHES, _MUTANT = "kvfence_explore", "kvfence_mutant"


class Searches:
    """Those of one test."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._node, self._config = request.node, request.config
        self._num_calls = 0

    def __call__(self, scenario: Scenario, **options: Any) -> Exploration | None:
        """None when the run is a replay."""
        return self.run(scenario, None, options)

    def run(self, scenario: Scenario, reference: str | None, options: dict[str, Any]) -> Exploration | None:
        call, self._num_calls = self._num_calls, self._num_calls + 1
        try:
            problem, result = self._search(scenario, reference, self._options(options), call)
        except InvalidArgument as error:
            problem, result = f"{type(error).__name__}: {error}", None
        if problem is not None:
            pytest.fail(printable(problem), pytrace=False)
        return result

    def _search(
        self, scenario: Scenario, reference: str | None, options: dict[str, Any], call: int
    ) -> tuple[str | None, Exploration | None]:
        subject = Subject.of(scenario, options.pop("mutant", None), options.get("link", "rdma"))
        reference = reference or reference_to(scenario)
        scenario = replace(scenario, body=_with_failures_as_findings(scenario.body))
        if (path := _replayed(self._config)) is not None and record.load(path).call == call:
            again = replay(path, scenario, mutant=subject.mutant)
            if again.outcome is not Outcome.CLEAN:
                return str(again), None
            print(printable(str(again)))
            return None, None
        if subject.is_mutant:
            options |= {"kind": subject.mutant.shows, "shrink": False}
        result = explore(scenario, mutant=subject.mutant, **options)
        if subject.is_mutant and not result.caught:
            return f"The mutant was not caught. {result}", result
        if not subject.is_mutant and result.failure is not None:
            return f"{result}\n\n{self._save(result.failure, reference, call)}", result
        print(printable(str(result)))
        return None, result

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The command line outranks the call, which outranks the nearest mark."""
        options: dict[str, Any] = {"jobs": 1} if hasattr(self._config, "workerinput") else {}  # xdist has the cores
        for mark in reversed(list(self._node.iter_markers("kvfence"))):
            if mark.args:
                raise InvalidArgument("the kvfence mark takes its options by keyword, as in runs=100")
            options |= {name: value for name, value in mark.kwargs.items() if name != "mutants"}
        options |= given
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise InvalidArgument(f"a search has no option {unknown[0]!r}; choose from {', '.join(_OPTIONS)}")
        flags = {name: self._config.getoption(f"--kvfence-{name}") for name in ("runs", "seed", "jobs")}
        return options | {name: value for name, value in flags.items() if value is not None}

    def _save(self, failure: Failure, reference: str | None, call: int) -> str:
        """The command repeats this run's arguments, since they may decide what is collected, and how."""
        started = self._config.invocation_params
        saved = msgspec.structs.replace(failure.record(reference), test=self._node.nodeid, call=call)
        try:
            path = record.save(saved, f"{started.dir / record.FOLDER}/").relative_to(started.dir)
        except record.ReplayFileError as error:
            return f"The finding was not saved: {error}"
        arguments = [*map(str, started.args)] or [str(self._node.path)]
        return f"To replay it:\n  {command(None, 'pytest', f'--kvfence-replay={path}', *arguments)}"


def collect(collector: pytest.Module | pytest.Class, name: str) -> Any:
    """One test for the real code, and one for each mutant. The body's further parameters are fixtures."""
    scenario: Scenario = getattr(collector.obj, name)
    parameters = list(inspect.signature(scenario.body).parameters.values())
    num_selves = int(isinstance(collector, pytest.Class))
    if len(parameters) < num_selves + scenario.num_arguments and all(p.kind != p.VAR_POSITIONAL for p in parameters):
        given = "a sim and a case" if scenario.cases else "a sim"
        raise pytest.Collector.CollectError(f"{name} is a scenario, so it must take {given}")
    fixtures = parameters[num_selves + scenario.num_arguments :]

    @wraps(scenario.body)
    def test(*selves: object, **values: Any) -> None:
        searches: Searches = values.pop(_SEARCHES)
        mutant: Mutant = values.pop(_MUTANT, FENCED)
        bound = replace(scenario, body=lambda *arguments: scenario.body(*selves, *arguments, **values))
        searches.run(bound, None if selves or values else reference_to(scenario), {"mutant": mutant})

    marks = [*getattr(scenario.body, "pytestmark", []), *getattr(scenario, "pytestmark", [])]
    ours = [mark for mark in (*marks, *collector.iter_markers()) if mark.name == "kvfence" and "mutants" in mark.kwargs]
    added = [_SEARCHES]
    if scenario.mutants and (not ours or ours[0].kwargs["mutants"]):
        added.append(_MUTANT)
        marks.append(pytest.mark.parametrize(_MUTANT, (FENCED, *scenario.mutants), ids=lambda each: each.name).mark)
    keyword = inspect.Parameter.KEYWORD_ONLY
    named = [*(each.replace(kind=keyword) for each in fixtures), *(inspect.Parameter(each, keyword) for each in added)]
    vars(test).update(__signature__=inspect.Signature([*parameters[:num_selves], *named]), pytestmark=marks)
    with mock.patch.object(collector.obj, name, test):  # pytest looks a test up by name as it makes the items
        return collector.ihook.pytest_pycollect_makeitem(collector=collector, name=name, obj=test)


def keep_replayed(config: pytest.Config, items: list[pytest.Item]) -> None:
    try:
        test = record.load(_replayed(config) or "").test
    except record.ReplayFileError as error:
        raise pytest.UsageError(printable(str(error))) from None
    if not (kept := [item for item in items if item.nodeid == test]):
        why = "no test saved it: use `kvfence replay`" if test is None else f"its test {test!r} was not collected"
        raise pytest.UsageError(f"cannot replay that file, since {why}")
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def _replayed(config: pytest.Config) -> Path | None:
    given: str | None = config.getoption("--kvfence-replay")
    return None if given is None else config.invocation_params.dir / given


def _with_failures_as_findings(body: Callable[..., object]) -> Callable[..., object]:
    """`pytest.fail` and `pytest.raises` raise something that is not an `Exception`. So does pytest-timeout."""

    def run(*arguments: object) -> object:
        try:
            return body(*arguments)
        except pytest.fail.Exception as error:
            if str(error).startswith("Timeout"):
                raise
            raise AssertionError(str(error)).with_traceback(error.__traceback__) from None

    return run
