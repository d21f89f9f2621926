"""What a run leaves behind, in the simulator or under the sanitizer."""

from collections import Counter
from dataclasses import dataclass

from stress.check.findings import Findings
from stress.check.journal import Journal


@dataclass(frozen=True)
class Run:
    found: Findings
    fired: Counter[str]  # faults, and the events of `Sim.maybe`
    history: Journal
    allowed: frozenset[str] = frozenset()  # those that could have fired
