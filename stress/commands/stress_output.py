"""What `kvfence stress` and `kvfence soak` print."""

from typing import Any

from rich.console import Console

from stress.cluster import Result
from stress.commands.tables import counts_of, make_table, print_counts, print_story, setting_json
from stress.setting import Setting


def stress_json(result: Result, setting: Setting, seed: int) -> dict[str, Any]:
    return {
        **setting_json(setting, seed),
        "requests": result.requests,
        "completed": result.completed,
        "aborted": result.aborted,
        **result.found.counts(),
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.hits.total(),
        "hits": dict(result.hits),
        "faults": result.faults,
        "story": result.found.story,
    }


def print_stress(console: Console, result: Result, setting: Setting) -> None:
    table = make_table("requests", "completed", "aborted", "corrupt", "races", "leaked pages", "hung", numbers_from=0)
    totals = (f"{count:,}" for count in (result.requests, result.completed, result.aborted))
    table.add_row(*totals, *counts_of(result.found, setting), style="green" if result.found.clean else "red")
    print_counts(console, table)
    shares = ", ".join(f"{count / result.prompt_tokens:.1%} from the {tier}" for tier, count in result.hits.items())
    console.print(f"\nPrompt tokens: {result.prompt_tokens:,}; hits at prefill: {shares or 'none'}.")
    console.print(f"Faults: {', '.join(f'{count:,} {kind}' for kind, count in result.faults.items()) or 'none'}.")
    if result.found.story:
        print_story(console, "The first failure:", result.found.story)
    console.print(f"\n{'No finding' if result.found.clean else 'Findings'} in 1 run sampled; {setting}.")
