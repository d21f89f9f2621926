"""The testbed: a deterministic simulator, checkers, mutants, scenarios and the `kvfence` command.

This is its whole public API. A name is imported when it is first used, so that the command starts quickly and an
engine with a sanitizer loads no simulator.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES = {
    "api.disk": ["Disk"],
    "api.errors": ["ScenarioError"],
    "api.link": ["Link"],
    "api.memory": ["Memory"],
    "api.mutant": ["Mutant"],
    "api.process": ["Process"],
    "api.scenario": ["Scenario", "scenario"],
    "api.sim": ["Sim"],
    "api.stream": ["Event", "Stream"],
    "check.findings": ["Access", "Finding", "Findings", "Kind"],
    "check.run": ["Run"],
    "report": ["write_html", "write_perfetto", "write_svg"],
    "sanitizer": ["RacesFound", "Sanitizer"],
    "scenarios": ["SCENARIOS"],
    "search.explore": ["explore"],
    "search.replay": ["Outcome", "Replay", "replay"],
    "search.result": ["Exploration", "Failure"],
}
_HOMES = {name: f"stress.{module}" for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from stress.api.disk import Disk as Disk
    from stress.api.errors import ScenarioError as ScenarioError
    from stress.api.link import Link as Link
    from stress.api.memory import Memory as Memory
    from stress.api.mutant import Mutant as Mutant
    from stress.api.process import Process as Process
    from stress.api.scenario import Scenario as Scenario
    from stress.api.scenario import scenario as scenario
    from stress.api.sim import Sim as Sim
    from stress.api.stream import Event as Event
    from stress.api.stream import Stream as Stream
    from stress.check.findings import Access as Access
    from stress.check.findings import Finding as Finding
    from stress.check.findings import Findings as Findings
    from stress.check.findings import Kind as Kind
    from stress.check.run import Run as Run
    from stress.report import write_html as write_html
    from stress.report import write_perfetto as write_perfetto
    from stress.report import write_svg as write_svg
    from stress.sanitizer import RacesFound as RacesFound
    from stress.sanitizer import Sanitizer as Sanitizer
    from stress.scenarios import SCENARIOS as SCENARIOS
    from stress.search.explore import explore as explore
    from stress.search.replay import Outcome as Outcome
    from stress.search.replay import Replay as Replay
    from stress.search.replay import replay as replay
    from stress.search.result import Exploration as Exploration
    from stress.search.result import Failure as Failure
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'stress' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(_HOMES[name]), name)
        return found

    def __dir__():
        return sorted({*globals(), *__all__})
