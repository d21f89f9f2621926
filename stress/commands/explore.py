"""`kvfence explore`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from stress.check.findings import Kind
from stress.commands.options import BackendName, JsonOption, LinkName, SeedOption
from stress.commands.searching import (
    HtmlOption,
    PerfettoOption,
    SimOnlyOption,
    check_outputs,
    check_sim,
    say,
    users_code,
    write_views,
)
from stress.commands.terminal import Terminal, print_json
from stress.search import explore as search
from stress.search import locate, record
from stress.search.shell import command, not_an_option


def run(
    scenario: Annotated[str, typer.Argument(help="A name from `kvfence list`, or path.py:name.")],
    mutant: Annotated[str | None, typer.Option(help="One of the scenario's. By default, the real code.")] = None,
    strategy: Annotated[
        str | None, typer.Option(help="random, pct, exhaustive, or by default mixed: the first two in turn.")
    ] = None,
    runs: Annotated[
        int | None, typer.Option(min=1, help=f"At most. By default {search.DEFAULT_RUNS:,}, or no limit if exhaustive.")
    ] = None,
    bound: Annotated[
        int | None, typer.Option(min=0, help="Make every run with at most this many deviations from the usual course.")
    ] = None,
    kind: Annotated[Kind | None, typer.Option(metavar="KIND", help=f"Go on until this: {', '.join(Kind)}.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="By default all cores. It never changes the result.")] = None,
    out: Annotated[str, typer.Option(help="The replay file, or a folder for it.")] = record.FOLDER,
    html: HtmlOption = None,
    perfetto: PerfettoOption = None,
    backend: SimOnlyOption = BackendName.SIM,
    link: Annotated[LinkName, typer.Option(help="rdma and tcp can be revoked, and the others not.")] = LinkName.RDMA,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    check_sim(backend)
    check_outputs(Path(out), html, perfetto)
    record.check_target(out)
    with users_code(as_json), _counter() as progress:
        result = search.explore(
            locate.find(scenario),
            mutant=mutant,
            strategy=strategy,
            runs=runs,
            bound=bound,
            kind=kind,
            seed=seed,
            link=link.value,
            jobs=jobs,
            progress=progress,
        )
    if not as_json:
        say(str(result))
    path = replay = None
    if (failure := result.failure) is not None:
        try:
            path = record.save(failure.record(scenario), out)
        except record.ReplayFileError as error:
            say(f"kvfence: the finding was not saved: {error}", stderr=True)
        else:
            naming = [] if locate.is_trusted(scenario) else [f"--scenario={scenario}"]
            replay = command("kvfence", "stress.cli", "replay", not_an_option(path), *naming)
            if not as_json:
                say(f"\nTo replay it:\n  {replay}")
        write_views(failure.subject, failure.trace, html, perfetto)
    elif html or perfetto:
        say("There is no finding, so no timeline was written.", stderr=True)
    if as_json:
        print_json({**result.json(), "replay_file": path and str(path), "replay_command": replay})
    raise typer.Exit(0 if failure is None else 1)


@contextmanager
def _counter() -> Iterator[Callable[[int], object]]:
    """It has no thread of its own, since the search forks."""
    if not (console := Terminal(stderr=True)).is_terminal:
        yield lambda runs: None
        return
    columns = TextColumn("{task.completed:,} runs"), TimeElapsedColumn()
    display = Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    with display:
        task = display.add_task("", total=None)
        yield lambda runs: display.update(task, completed=runs, refresh=runs % 50 == 0)
