"""The `kvfence` command. Exit status: 0 as expected, 1 a finding, 2 bad usage or input."""

import json
import logging
import signal
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from kvcache import InvalidArgument, Unavailable
from stress import render
from stress.agents import coding_agents
from stress.cluster import FAULT_RATES, Cluster, Result
from stress.doctor import examine
from stress.mutants import FENCED, MUTANTS
from stress.repro import DEFAULT_RUNS, reproduce
from stress.scenarios import REPORTED, SCENARIOS
from stress.setting import DEFAULT_LINKS, Setting
from stress.traces import TraceError, read_trace

DEFAULT_REQUESTS = 1000
_BROKEN_PIPE_STATUS = 141  # what a shell reports for SIGPIPE

app = typer.Typer(
    help="Reproduce KV-cache races, and stress the fenced cache. Exit status: 0 as expected, 1 a finding, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks would print local variables, and so tokens
)


class BackendName(StrEnum):
    SIM = "sim"
    HOST = "host"
    CUDA = "cuda"


class LinkName(StrEnum):
    SHM = "shm"
    TCP = "tcp"
    RDMA = "rdma"
    CUDA_IPC = "cuda-ipc"


BackendOption = Annotated[BackendName, typer.Option(help="sim is deterministic; the others use real processes.")]
LinkOption = Annotated[LinkName | None, typer.Option(help="By default shm on host, cuda-ipc on cuda, rdma on sim.")]
DevicesOption = Annotated[list[str] | None, typer.Option("--rdma-device", help="Use only this NIC. May be repeated.")]
_MACHINES = "Two machines"
HostOption = Annotated[
    str | None, typer.Option(help="This machine's IP address. It runs decode.", rich_help_panel=_MACHINES)
]
PrefillHostOption = Annotated[
    str | None, typer.Option(help="The other machine's IP address.", rich_help_panel=_MACHINES)
]
PrefillPythonOption = Annotated[
    str | None, typer.Option(help="How to run Python there: 'ssh NAME PATH/python'.", rich_help_panel=_MACHINES)
]
SeedOption = Annotated[int, typer.Option(min=0, help="On sim, the same seed gives the same result.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def repro(
    scenarios: Annotated[list[str] | None, typer.Argument(help="By default, the two reported races.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every scenario.")] = False,
    runs: Annotated[
        int | None, typer.Option(min=1, help=f"For each row. By default {DEFAULT_RUNS['sim']} on sim.")
    ] = None,
    backend: BackendOption = BackendName.SIM,
    link: LinkOption = None,
    rdma_devices: DevicesOption = None,
    host: HostOption = None,
    prefill_host: PrefillHostOption = None,
    prefill_python: PrefillPythonOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Run scenarios with their mutants, which must fail, and with the real code, which must not."""
    if scenarios and everything:
        raise InvalidArgument("name scenarios or pass --all, not both")
    names = [_known(name, SCENARIOS, "scenario") for name in (SCENARIOS if everything else scenarios or REPORTED)]
    setting, results = _setting(backend, link, rdma_devices, host, prefill_host, prefill_python), {}
    for name in dict.fromkeys(names):
        results[name] = reproduce(name, setting, seed, runs or DEFAULT_RUNS[backend])
        if not as_json:
            render.print_repro(_Console(), name, results[name], setting)
    as_expected = all(variant.as_expected for variants in results.values() for variant in variants)
    if as_json:
        _print_json(render.repro_json(results, setting, seed))
    elif as_expected:
        _Console().print("As expected: every mutant showed its fault, and the real code showed none.")
    raise typer.Exit(0 if as_expected else 1)


@app.command()
def stress(
    trace: Annotated[Path | None, typer.Option(help="A Mooncake or coding-agent trace, or a folder of them.")] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help=f"By default {DEFAULT_REQUESTS}, or the whole trace.")
    ] = None,
    mutant: Annotated[str | None, typer.Option(help="Remove one fence; see `kvfence list`.")] = None,
    tiers: Annotated[str, typer.Option(help="The prefill workers' tiers: none, host, or host,disk.")] = "host",
    backend: BackendOption = BackendName.SIM,
    link: LinkOption = None,
    rdma_devices: DevicesOption = None,
    host: HostOption = None,
    prefill_host: PrefillHostOption = None,
    prefill_python: PrefillPythonOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Load a cluster of prefill and decode workers, with timeouts, stalls, crashes and lost messages."""
    variant = FENCED if mutant is None else _known(mutant, MUTANTS, "mutant")
    chosen = {_known(tier.strip(), ("host", "disk", "none"), "tier") for tier in tiers.split(",")}
    if chosen not in ({"none"}, {"host"}, {"host", "disk"}):
        raise InvalidArgument("--tiers is none, host, or host,disk: pages reach the disk through host memory")
    setting = _setting(backend, link, rdma_devices, host, prefill_host, prefill_python)
    workload = read_trace(trace, requests) if trace else coding_agents(requests or DEFAULT_REQUESTS, seed)
    errors = _Console(stderr=True)
    with (
        setting.open(variant, seed, FAULT_RATES) as opened,
        Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
        ) as bar,
    ):
        task = bar.add_task("requests", total=workload.num_requests)
        milestone = stride = max(workload.num_requests // 10, 100)

        def show(result: Result) -> None:
            nonlocal milestone
            ended = result.completed + result.aborted
            bar.update(task, completed=ended)
            if ended >= milestone and not errors.is_terminal:
                milestone += stride
                errors.print(f"{ended:,} of {result.requests:,} requests, {result.found.corrupt:,} corrupt")

        result = Cluster(opened, workload, chosen).run(show)
    if as_json:
        _print_json(render.stress_json(result, setting, seed))
    else:
        render.print_stress(_Console(), result, setting)
    raise typer.Exit(0 if result.found.clean else 1)


@app.command("list")
def list_scenarios(as_json: JsonOption = False) -> None:
    """List the scenarios and their mutants."""
    if as_json:
        _print_json(render.list_json())
    else:
        render.print_list(_Console())


@app.command()
def doctor(as_json: JsonOption = False) -> None:
    """Say which devices and links work on this machine, and how to get the rest."""
    if as_json:
        _print_json(render.doctor_json(examine()))
    else:
        render.print_doctor(_Console(), examine())


class _Console(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        with suppress(SystemExit):  # its status is 1, which here means a finding
            super().on_broken_pipe()
        sys.exit(_BROKEN_PIPE_STATUS)


def _print_json(report: dict[str, Any]) -> None:
    _Console().out(json.dumps(report))


def _known(name: str, known: Any, kind: str) -> str:
    if name not in known:
        raise InvalidArgument(f"no {kind} is called {name!r}; choose from {', '.join(known)}")
    return name


def _setting(
    backend: BackendName, link: LinkName | None, rdma_devices: list[str] | None, *machines: str | None
) -> Setting:
    name = DEFAULT_LINKS[backend] if link is None else link.value
    return Setting(backend.value, name, tuple(rdma_devices) if rdma_devices else None, *machines)


def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    for number in signal.Signals:  # unwind as for Ctrl-C, so that no frozen worker or folder is left
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        app(prog_name="kvfence")
    except (InvalidArgument, Unavailable, TraceError) as error:
        print(f"kvfence: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
