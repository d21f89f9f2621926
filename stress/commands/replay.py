"""`kvfence replay`."""

from pathlib import Path
from typing import Annotated

import typer

from stress.commands.options import BackendName, JsonOption, LinkName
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
from stress.commands.terminal import print_json
from stress.search import locate
from stress.search import replay as search
from stress.search.shell import command, not_an_option


def run(
    file: Annotated[Path, typer.Argument(help="Saved by `kvfence explore`, or by a failing test.")],
    scenario: Annotated[str | None, typer.Option(help="path.py:name, in place of what the file names.")] = None,
    mutant: Annotated[str | None, typer.Option(help="In place of the file's. `fenced` is the real code.")] = None,
    html: HtmlOption = None,
    perfetto: PerfettoOption = None,
    backend: SimOnlyOption = BackendName.SIM,
    link: Annotated[LinkName | None, typer.Option(help="In place of the file's.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="It has no effect: the file holds every choice.")] = 0,
    as_json: JsonOption = False,
) -> None:
    check_sim(backend)
    check_outputs(file, html, perfetto)
    with users_code(as_json):
        named = None if scenario is None else locate.find(scenario)
        result = search.replay(file, named, mutant=mutant, link=link and link.value)
    if as_json:
        print_json(result.json())
    else:
        say(str(result))
        if result.finding is None:
            subject = result.subject
            options = [f"--mutant={subject.mutant.name}"] if subject.is_mutant else []
            options += [] if subject.link == LinkName.RDMA else [f"--link={subject.link}"]
            where = not_an_option(scenario or result.record.scenario or "")
            say(f"\nTo test a fix, search again:\n  {command('kvfence', 'stress.cli', 'explore', where, *options)}")
    write_views(result.subject, result.trace, html, perfetto)
    raise typer.Exit(1 if result.finding else 2 if result.divergence else 0)
