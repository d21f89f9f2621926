"""The pytest plug-in, in projects of its own."""

import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

pytest_plugins = ["pytester"]

SUITE = """
from contextlib import nullcontext
from unittest import mock
import pytest
from stress import Kind, Mutant, scenario

LIMITS = {"size": 9}
SMALL = Mutant("small", "", lambda: mock.patch.dict(LIMITS, size=2), Kind.EXCEPTION)
IDLE = Mutant("idle", "", nullcontext)

@pytest.fixture
def sizes():
    return [1, 2, 3]

@pytest.mark.kvfence(runs=30)
@scenario(mutants=[SMALL, IDLE])
def test_mutants(sim):
    assert sim.choose("size", [1, 2, 3]) < LIMITS["size"]

@pytest.mark.kvfence(bound=0, mutants=False)
@scenario(mutants=[IDLE], cases=["a", "b"])
def test_exhausted(sim, case):
    pass

@pytest.mark.parametrize("bad", [3, 4])
@pytest.mark.kvfence(runs=30)
@scenario
def test_fixture(sim, sizes, bad):
    if sim.choose("size", sizes) == bad:
        pytest.fail("a bad size")

def test_closure(kvfence_explore, sizes):
    for bad in (4, 2):
        kvfence_explore(scenario(lambda sim: 1 / (sim.choose("size", sizes) - bad)), runs=30)

@pytest.mark.kvfence(runs=2)
class TestInAClass:
    @scenario
    def test_method(self, sim, sizes):
        assert isinstance(self, TestInAClass) and sizes

@pytest.mark.kvfence(rnus=1)
@scenario
def test_typo(sim):
    pass

@scenario
def not_a_test(sim):
    assert False
"""


@pytest.fixture(autouse=True)
def only_our_plug_in(pytester, monkeypatch):
    """The others that are installed take longer to load than these tests take to run."""
    others = [point.name for point in entry_points(group="pytest11") if point.name != "kvfence"]
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(f"-p no:{name}" for name in others))


def test_scenarios_are_collected_and_their_replay_commands_work(pytester):
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest_subprocess("-v", "-rP", "-W", "error", "--strict-markers")
    result.assert_outcomes(passed=5, failed=4)
    text = result.stdout.str()
    assert re.findall(r"::(\S+) FAILED", text) == ["test_mutants[idle]", "test_fixture[3]", "test_closure", "test_typo"]
    for told in ("The mutant was not caught", "2 runs, exhausted within bound 0", "no option 'rnus'", "1. size: 3"):
        assert told in text
    assert "raised AssertionError, at test_suite.py:29" in text
    commands = re.findall(r"To replay it:\n(.*)", text)
    for command, finding in zip(commands, ("AssertionError: a bad size", "ZeroDivisionError"), strict=True):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == 1 and "Reproduced" in done.stdout and finding in done.stdout
        assert "1 failed, 8 deselected" in done.stdout
    pytester.makepyfile(test_suite=SUITE.replace("== bad", "== -bad"))
    assert subprocess.run(commands[0], shell=True, capture_output=True).returncode == 0


def test_a_test_that_cannot_be_searched_says_why(pytester):
    pytester.makepyfile(
        test_undecorated="import pytest\n@pytest.mark.kvfence(runs=2)\ndef test_it(sim): pass",
        test_no_sim="import stress\n@stress.scenario\ndef test_it(): pass",
    )
    result = pytester.runpytest_subprocess("--continue-on-collection-errors")
    result.assert_outcomes(errors=2)
    assert "decorate it with @stress.scenario" in result.stdout.str() and "must take a sim" in result.stdout.str()


def test_a_damaged_replay_file_is_a_usage_error(pytester):
    pytester.makefile(".json", bad="{")
    result = pytester.runpytest_subprocess("--kvfence-replay=bad.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "bad.json is damaged" in result.stderr.str()


def test_the_plug_in_imports_nothing_heavy():
    code = "import sys, pytest_kvfence; sys.exit(bool({'stress', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
