"""`kvfence demo`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvcache import InvalidArgument
from stress.commands.options import BackendName, DevicesOption, JsonOption, LinkOption, make_setting
from stress.commands.tables import make_table, setting_json
from stress.commands.terminal import Terminal, print_json
from stress.scenarios import MUTANTS, SCENARIOS

if TYPE_CHECKING:
    from stress.demo import Showing


def run(
    model: Annotated[
        str | None, typer.Option(help="A Llama-style model's name or folder. By default SmolLM2-135M-Instruct.")
    ] = None,
    backend: Annotated[BackendName, typer.Option(help="sim cannot run a real model.")] = BackendName.HOST,
    link: LinkOption = None,
    rdma_devices: DevicesOption = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the requests.")] = 0,
    as_json: JsonOption = False,
) -> None:
    if backend is BackendName.SIM:
        raise InvalidArgument("the simulator cannot run a real model: use --backend host or cuda")
    setting = make_setting(backend, link, rdma_devices)
    # Imported only now, since torch is slow to load. The first says what to install if it is missing.
    from kvfence.reference import DEFAULT_MODEL
    from stress.demo import run as run_demo

    name = model or DEFAULT_MODEL
    Terminal(stderr=True).print(f"Running {name}, greedily in fp32; {setting}.", soft_wrap=True)
    showings = run_demo(name, setting, seed)
    surprises = [f"{s.name} under {variant}" for s in showings for variant in s.variants if not s.as_expected(variant)]
    if as_json:
        print_json({**setting_json(setting, seed), "model": name, "scenarios": list(map(_json, showings))})
    else:
        _print(showings, surprises)
    raise typer.Exit(1 if surprises else 0)


def _json(showing: "Showing") -> dict[str, Any]:
    variants = [
        {"name": name, "runs": 1, **found.counts(), "as_expected": showing.as_expected(name), "text": text}
        for name, (text, found) in showing.variants.items()
    ]
    return {"name": showing.name, "request": showing.request, "reference": showing.reference, "variants": variants}


def _print(showings: list["Showing"], surprises: list[str]) -> None:
    console = Terminal()
    for title, text in (("The request", showings[0].request), ("Another user's", showings[0].other)):
        console.print(f"{title}: {' '.join(text.split())}", soft_wrap=True)
    for showing in showings:
        console.print(f"\n{showing.name}: {SCENARIOS[showing.name].summary}", style="bold", soft_wrap=True)
        for name in showing.variants.keys() & MUTANTS.keys():
            console.print(f"{name}: {MUTANTS[name].summary}\n", soft_wrap=True)
        table = make_table()
        table.expand = True
        table.add_column("plain transformers", ratio=1, overflow="fold")
        for name, (_, found) in showing.variants.items():
            faults = ", ".join(kind.replace("_", " ") for kind, count in found.counts().items() if count)
            table.add_column(
                f"{name}: {faults or 'identical'}", ratio=1, overflow="fold", style="red" if faults else "green"
            )
        table.add_row(*map(_printable, (showing.reference, *(text for text, _ in showing.variants.values()))))
        console.print(table)
    if surprises:
        console.print(f"\nNot as expected: {'; '.join(surprises)}.", style="bold red")
    else:
        console.print("\nAs expected: each mutant changed the text, and the real code changed no token.")


def _printable(text: str) -> str:
    """A model that reads wrong KV can write anything, a terminal's control codes included."""
    return "".join(char if char.isprintable() or char == "\n" else "\N{REPLACEMENT CHARACTER}" for char in text)
