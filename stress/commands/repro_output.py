"""What `kvfence repro` prints."""

from typing import Any

from rich.console import Console

from stress.api.mutant import FENCED
from stress.commands.tables import counts_of, make_table, print_counts, print_story, setting_json
from stress.repro import Variant
from stress.scenarios import SCENARIOS
from stress.setting import Setting


def repro_json(results: dict[str, list[Variant]], setting: Setting, seed: int) -> dict[str, Any]:
    def variant_json(variant: Variant) -> dict[str, Any]:
        return {
            "name": variant.name,
            "runs": variant.runs * len(variant.cases),
            **variant.total.counts(),
            "as_expected": variant.as_expected,
            "cases": [{"name": name, "runs": variant.runs, **found.counts()} for name, found in variant.cases.items()],
            "story": variant.total.story,
        }

    scenarios = [{"name": name, "variants": list(map(variant_json, variants))} for name, variants in results.items()]
    return {**setting_json(setting, seed), "scenarios": scenarios}


def print_repro(console: Console, name: str, variants: list[Variant], setting: Setting) -> None:
    console.print(f"{name}: {SCENARIOS[name].summary}", style="bold", soft_wrap=True)
    usual = min(variant.runs for variant in variants)
    more = "".join(f", but {variant.runs:,} for {variant.name}" for variant in variants if variant.runs > usual)
    console.print(f"{usual:,} runs sampled for each row{more}; {setting}.\n", soft_wrap=True)
    errors = ["errors"] if any(variant.total.errors for variant in variants) else []
    table = make_table("variant", "case", "corrupt runs", "races", "leaked pages", "hung", *errors, numbers_from=2)
    for variant in variants:
        for case, found in variant.cases.items():
            counts = [*counts_of(found, setting), *(f"{found.errors:,}" for _ in errors)]
            table.add_row(variant.name, case, *counts, style="green" if found.clean else "red")
    print_counts(console, table)
    surprises = [variant for variant in variants if not variant.as_expected]
    for variant in [variant for variant in (*surprises, *variants) if variant.finding][:1]:
        print_story(console, f"One failure, under {variant.name}:", _told(variant))
    _print_surprises(console, name, variants)
    console.print()


def print_catalogue(console: Console, results: dict[str, list[Variant]], setting: Setting) -> None:
    """One row for each variant, under its scenario's name."""
    console.print(f"{len(results)} scenarios, with the runs sampled for each variant; {setting}.\n", soft_wrap=True)
    table = make_table("scenario and variant", "runs", "corrupt", "races", "leaked", "hung", "errors", numbers_from=1)
    for name, variants in results.items():
        for variant in (variants[-1], *variants[:-1]):
            total, real = variant.total, variant.name == FENCED.name
            counts = f"{variant.runs * len(variant.cases):,}", *counts_of(total, setting), f"{total.errors:,}"
            style = "bold red" if not variant.as_expected else "green" if real else None
            table.add_row(name if real else f"  {variant.name}", *counts, style=style)
    print_counts(console, table)
    console.print("\nA scenario's own row is the real code, and its mutants follow.", soft_wrap=True)
    for name, variants in results.items():
        if not variants[-1].as_expected:
            print_story(console, f"One failure of the real code, in {name}:", _told(variants[-1]))
        _print_surprises(console, name, variants)
    console.print()


def _told(variant: Variant) -> list[str]:
    """Its story, and then both accesses with their source lines."""
    return [line.strip() for line in str(variant.finding).splitlines()[1:]]


def _print_surprises(console: Console, name: str, variants: list[Variant]) -> None:
    for variant in variants:
        if not variant.as_expected:
            missed = f"{variant.name} did not show its fault ({variant.shows}) in the runs sampled"
            what = "The real code has a finding" if variant.name == FENCED.name else missed
            console.print(f"\nNot as expected: {what}, in {name}.", style="bold red", soft_wrap=True)
