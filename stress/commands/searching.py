"""What `kvfence explore` and `kvfence replay` share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from kvcache import InvalidArgument
from stress.commands.options import BackendName
from stress.commands.terminal import Terminal
from stress.search.shell import printable
from stress.search.subject import Subject, Trace

SimOnlyOption = Annotated[BackendName, typer.Option(help="Only sim lets a search choose the schedule.")]
HtmlOption = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the run's timeline as one web page.")]
PerfettoOption = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the run as a trace for Perfetto.")]


def check_sim(backend: BackendName) -> None:
    if backend is not BackendName.SIM:
        raise InvalidArgument(
            f"schedules can be searched and replayed only on --backend sim; `kvfence repro` runs on {backend}"
        )


def check_outputs(*paths: Path | None) -> None:
    """Before the search, which may be long."""
    given = [path for path in paths if path is not None]
    if len({path.resolve() for path in given}) < len(given):
        raise InvalidArgument("the replay file, --html and --perfetto each need a file of their own")


@contextmanager
def users_code(as_json: bool) -> Iterator[None]:
    """What it prints must not end up in the JSON."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield


def say(text: str, stderr: bool = False) -> None:
    Terminal(stderr).out(printable(text))


def write_views(subject: Subject, trace: Trace, html: Path | None, perfetto: Path | None) -> None:
    if html is None and perfetto is None:
        return
    from stress.report import write_html, write_perfetto

    for path, write in ((html, write_html), (perfetto, write_perfetto)):
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path, trace.run, str(subject), trace.steps)
            except OSError as error:
                raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None
            say(f"Wrote {path}.", stderr=True)
