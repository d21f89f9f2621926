"""What is searched, and the record of one run of it."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvcache import InvalidArgument
from stress.api.errors import ScenarioError
from stress.api.mutant import FENCED, Mutant
from stress.api.scenario import Scenario
from stress.check.findings import Finding, Kind
from stress.check.run import Run
from stress.choices import Chooser, Topic
from stress.names import known
from stress.search.steps import Choice, Following, Steps, steps_of

REVOCABLE = {"rdma": True, "tcp": True, "shm": False, "cuda-ipc": False}


@dataclass(frozen=True)
class Trace:
    choices: list[Choice]
    run: Run

    @cached_property
    def steps(self) -> Steps:
        return steps_of(self.choices)

    def finding_like(self, finding: Finding) -> Finding | None:
        """One of the same kind. An exception must also be of the same type."""
        ours = self.run.found.first.get(finding.kind)
        if ours is not None and ours.kind is Kind.EXCEPTION:
            return ours if ours.summary.partition(":")[0] == finding.summary.partition(":")[0] else None
        return ours


class _Recording:
    def __init__(self, chooser: Chooser) -> None:
        self.choices: list[Choice] = []
        self._choose = chooser.choose

    def choose(self, topic: Topic, label: str, options: Sequence[str], rarity: float | None = None) -> int:
        chosen = self._choose(topic, label, options, rarity)
        self.choices.append(Choice(topic, str(label), tuple(options), chosen))
        return chosen


@dataclass(frozen=True)
class Subject:
    scenario: Scenario
    mutant: Mutant
    link: str

    @classmethod
    def of(cls, scenario: Scenario, mutant: Mutant | str | None, link: str) -> "Subject":
        if not isinstance(scenario, Scenario):
            raise InvalidArgument(f"expected a function decorated with @scenario, not {type(scenario).__name__}")
        known(link, REVOCABLE, "link")
        try:
            inspect.signature(scenario.body).bind(*range(scenario.num_arguments))
        except TypeError as error:
            given = "a sim and a case" if scenario.cases else "a sim"
            message = f"{scenario.name} is called with {given}, and only pytest can add fixtures: {error}"
            raise ScenarioError(message, located=True) from None
        if not isinstance(mutant, Mutant):
            mutants = {each.name: each for each in (*scenario.mutants, FENCED)}
            if mutant is not None and mutant not in mutants:
                raise InvalidArgument(f"{scenario.name} has no mutant {mutant!r}; choose from {', '.join(mutants)}")
            mutant = mutants[mutant or FENCED.name]
        return cls(scenario, mutant, link)

    @property
    def is_mutant(self) -> bool:
        return self.mutant is not FENCED

    def __str__(self) -> str:
        return self.scenario.name + (f" under {self.mutant.name}" if self.is_mutant else "")

    def run(self, chooser: Chooser) -> Trace:
        recording = _Recording(chooser)
        return Trace(recording.choices, self.scenario.run(recording, self.mutant, REVOCABLE[self.link]))

    def follow(self, steps: Steps) -> Trace:
        return self.run(Following(steps))
