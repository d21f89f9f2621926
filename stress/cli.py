"""The `kvfence` command. Exit status: 0 as expected, 1 a finding, 2 bad usage or input."""

import io
import logging
import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

_SUMMARIES = {
    "repro": "Run scenarios with their mutants, which must fail, and with the real code, which must not.",
    "stress": "Load a cluster of prefill and decode workers, with timeouts, stalls, crashes and lost messages.",
    "soak": "Run many short requests with every fault on, and bound the rate of corruption and the growth of memory.",
    "list": "List the scenarios and their mutants.",
    "explore": "Search a scenario's schedules and faults for a finding, shrink it, and save it for `kvfence replay`.",
    "replay": "Make a saved run again. Exit status: 1 a finding, 0 the same run and none, 2 another run and none.",
    "demo": "Show what the two reported races do to a real model's text, and the same runs with the fences.",
    "doctor": "Say which devices and links work on this machine, and how to get the rest.",
}


class _Commands(TyperGroup):
    """It holds only stand-ins, so `--help` imports no command, and a command imports no other."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        assert name is not None
        alone = typer.Typer(add_completion=False)
        alone.command(name, help=_SUMMARIES[name])(import_module(f"stress.commands.{name}").run)
        return name, typer.main.get_command(alone), rest


app = typer.Typer(
    cls=_Commands,
    help="Reproduce KV-cache races, and stress the fenced cache. Exit status: 0 as expected, 1 a finding, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,  # its tracebacks would print local variables, and so tokens
)
for _name, _summary in _SUMMARIES.items():
    app.command(_name, help=_summary)(lambda: None)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"kvfence {version('kvfence')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's names may not fit the terminal's encoding
    for number in signal.Signals:  # unwind as for Ctrl-C, so that no frozen worker or folder is left
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        app(prog_name="kvfence")
    except Exception as error:
        from kvcache import InvalidArgument, Unavailable
        from stress.search.shell import printable

        if not isinstance(error, InvalidArgument | Unavailable):
            raise
        print(printable(f"kvfence: {error}"), file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
