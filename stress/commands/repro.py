"""`kvfence repro`."""

from typing import Annotated

import typer

from kvcache import InvalidArgument
from stress.commands import repro_output as output
from stress.commands.options import (
    BackendName,
    BackendOption,
    DevicesOption,
    HostOption,
    JsonOption,
    LinkOption,
    PrefillHostOption,
    PrefillPythonOption,
    SanitizeOption,
    SeedOption,
    make_setting,
)
from stress.commands.terminal import Terminal, print_json
from stress.repro import DEFAULT_RUNS, reproduce_all
from stress.scenarios import REPORTED, SCENARIOS
from stress.search.locate import built_in
from stress.search.shell import command
from stress.setting import DEFAULT_LINKS

_MAX_IN_DETAIL = 3


def run(
    scenarios: Annotated[list[str] | None, typer.Argument(help="By default, the two reported races.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every scenario.")] = False,
    runs: Annotated[
        int | None,
        typer.Option(min=1, help=f"By default {DEFAULT_RUNS['sim']} on sim. A mutant gets more until it shows."),
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="On sim, by default all cores.")] = None,
    backend: BackendOption = BackendName.SIM,
    link: LinkOption = None,
    rdma_devices: DevicesOption = None,
    host: HostOption = None,
    prefill_host: PrefillHostOption = None,
    prefill_python: PrefillPythonOption = None,
    sanitize: SanitizeOption = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    if scenarios and everything:
        raise InvalidArgument("name scenarios or pass --all, not both")
    if any(".py" in name for name in scenarios or ()):
        raise InvalidArgument("repro runs the built-in scenarios: for your own, use `kvfence explore path.py:name`")
    names = [built_in(name).name for name in (SCENARIOS if everything else scenarios or REPORTED)]
    setting = make_setting(backend, link, rdma_devices, host, prefill_host, prefill_python, sanitize=sanitize)
    left_out = [name for name in names if backend is not BackendName.SIM and not SCENARIOS[name].real]
    if left_out and not everything:
        raise InvalidArgument(f"{left_out[0]} runs only on --backend sim")
    chosen = [SCENARIOS[name] for name in dict.fromkeys(names) if name not in left_out]
    results = reproduce_all(chosen, setting, seed, runs or DEFAULT_RUNS[backend], jobs)
    as_expected = all(variant.as_expected for variants in results.values() for variant in variants)
    if as_json:
        print_json({**output.repro_json(results, setting, seed), "left_out": left_out})
        raise typer.Exit(0 if as_expected else 1)
    console = Terminal()
    if len(results) > _MAX_IN_DETAIL:
        output.print_catalogue(console, results, setting)
    else:
        for name, variants in results.items():
            output.print_repro(console, name, variants, setting)
    if left_out:
        console.print(f"Left out, since they run only on --backend sim: {', '.join(left_out)}.\n", soft_wrap=True)
    if backend is BackendName.SIM and len(chosen) <= _MAX_IN_DETAIL and chosen[0].mutants:
        mutant = chosen[0].mutants[0]
        options = ["--mutant", mutant.name, "--kind", mutant.shows, "--html", "race.html"]
        options += [] if setting.link == DEFAULT_LINKS[backend] else ["--link", setting.link]
        drawing = command("kvfence", "stress.cli", "explore", chosen[0].name, *options)
        console.print(f"For a timeline:\n  {drawing}\n", soft_wrap=True)
    if as_expected:
        console.print("As expected: every mutant showed its fault, and the real code showed none.")
    raise typer.Exit(0 if as_expected else 1)
