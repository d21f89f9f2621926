"""`kvfence list`."""

from stress.commands.options import JsonOption
from stress.commands.terminal import Terminal, print_json
from stress.scenarios import MUTANTS, SCENARIOS


def run(as_json: JsonOption = False) -> None:
    if as_json:
        scenarios = [
            {"name": n, "summary": s.summary, "report": s.report, "mutants": [m.name for m in s.mutants]}
            for n, s in SCENARIOS.items()
        ]
        mutants = [{"name": name, "summary": mutant.summary} for name, mutant in MUTANTS.items()]
        print_json({"scenarios": scenarios, "mutants": mutants})
        return
    console = Terminal()
    for name, scenario in SCENARIOS.items():
        console.print(f"{name}: {scenario.summary}", style="bold", soft_wrap=True)
        if scenario.report is not None:
            console.print(f"  Report: {scenario.report}", soft_wrap=True)
        for mutant in scenario.mutants:
            console.print(f"  {mutant.name}: {mutant.summary}", soft_wrap=True)
