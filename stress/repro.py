"""Runs a scenario with the real code and with each of its mutants."""

from dataclasses import dataclass

from stress.mutants import FENCED
from stress.outcome import Findings
from stress.scenarios import SCENARIOS
from stress.setting import Setting

DEFAULT_RUNS = {"sim": 40, "host": 3, "cuda": 2}


@dataclass(frozen=True)
class Variant:
    name: str
    runs: int  # of each case
    cases: dict[str, Findings]
    as_expected: bool

    @property
    def total(self) -> Findings:
        total = Findings()
        for found in self.cases.values():
            total.add(found)
        return total


def reproduce(name: str, setting: Setting, seed: int, runs: int) -> list[Variant]:
    scenario, variants = SCENARIOS[name], []
    for mutant in (*scenario.mutants, FENCED):
        cases = {case: Findings() for case in scenario.cases}
        for case, found in cases.items():
            for run in range(runs):
                with setting.open(mutant, seed << 32 | run) as backend:
                    found.add(scenario.run(backend, case))
        if mutant == FENCED:
            as_expected = all(found.clean for found in cases.values())
        else:
            case, symptom = scenario.mutants[mutant]
            as_expected = cases[case].counts()[symptom] > 0
        variants.append(Variant(mutant, runs, cases, as_expected))
    return variants
