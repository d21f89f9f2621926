"""The scenarios: each is one script, run with the real code and with each of its mutants."""

from collections.abc import Callable
from dataclasses import dataclass

from stress.backend import Backend
from stress.outcome import Findings
from stress.scenarios import pd_abort, read_before_ready


@dataclass(frozen=True)
class Scenario:
    summary: str
    run: Callable[[Backend, str], Findings]
    cases: tuple[str, ...]
    mutants: dict[str, tuple[str, str]]  # the case in which each must show its fault, and which count shows it


SCENARIOS = {
    "pd-abort": Scenario(
        "Prefill's write lands on pages that decode has freed after an abort.",
        pd_abort.run,
        (pd_abort.STALLED, pd_abort.DEAD),
        {
            "free-on-abort": (pd_abort.STALLED, "corrupt"),
            "free-on-timer": (pd_abort.STALLED, "corrupt"),
            "ack-only": (pd_abort.DEAD, "leaked_pages"),
        },
    ),
    "hicache-read-before-ready": Scenario(
        "A kernel reads pages that are still loading from host memory.",
        read_before_ready.run,
        (read_before_ready.SLOW_LOAD,),
        {
            "no-indexer-wait": (read_before_ready.SLOW_LOAD, "corrupt"),
            "no-layer-wait": (read_before_ready.SLOW_LOAD, "corrupt"),
        },
    ),
}
REPORTED = ("pd-abort", "hicache-read-before-ready")
