"""The pytest plug-in. Every pytest run loads it, so it imports the testbed only for tests that use it."""

import sys
from collections.abc import Callable
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kvfence", "searching scenarios for races")
    group.addoption("--kvfence-runs", type=int, metavar="N", help="at most this many runs in each search")
    group.addoption("--kvfence-seed", type=int, metavar="N", help="the seed of each search")
    group.addoption("--kvfence-jobs", type=int, metavar="N", help="cores for each search; by default all")
    group.addoption(
        "--kvfence-replay", metavar="FILE", help="run only the test that saved this file, and only that run"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kvfence(runs, strategy, bound, kind, seed, link, jobs, mutants=True): how to search a test's scenario. "
        "Each of its mutants must be caught, unless mutants=False.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: object) -> Any:
    scenario_type = getattr(sys.modules.get("stress.api.scenario"), "Scenario", None)
    if scenario_type is None or type(obj) is not scenario_type or not collector.funcnamefilter(name):
        return None
    from stress.search.testing import collect

    return collect(collector, name)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--kvfence-replay") is not None:
        from stress.search.testing import keep_replayed

        keep_replayed(config, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Otherwise a test that lacks its decorator would pass with no search, or miss a fixture called `sim`."""
    marked = any(mark.name == "kvfence" for mark in item.own_markers)
    if marked and "kvfence_explore" not in getattr(item, "fixturenames", ()):
        pytest.fail("this test has the kvfence mark and no scenario: decorate it with @stress.scenario", pytrace=False)


@pytest.fixture
def kvfence_explore(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`stress.explore`, which fails the test on a finding. With `mutant=`, it fails unless the mutant is caught."""
    from stress.search.testing import Searches

    return Searches(request)
