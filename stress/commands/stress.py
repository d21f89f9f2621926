"""`kvfence stress`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from kvcache import InvalidArgument
from stress.agents import coding_agents
from stress.api.mutant import FENCED
from stress.cluster import FAULT_RATES, Cluster, Result
from stress.commands import stress_output as output
from stress.commands.options import (
    BackendName,
    BackendOption,
    DevicesOption,
    HostOption,
    JsonOption,
    LinkOption,
    MutantOption,
    PrefillHostOption,
    PrefillPythonOption,
    SanitizeOption,
    SeedOption,
    make_setting,
)
from stress.commands.terminal import Terminal, print_json
from stress.names import known
from stress.scenarios import MUTANTS
from stress.traces import read_trace

DEFAULT_REQUESTS = 1000


def run(
    trace: Annotated[Path | None, typer.Option(help="A Mooncake or coding-agent trace, or a folder of them.")] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help=f"By default {DEFAULT_REQUESTS}, or the whole trace.")
    ] = None,
    mutant: MutantOption = None,
    tiers: Annotated[str, typer.Option(help="The prefill workers' tiers: none, host, or host,disk.")] = "host",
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
    variant = FENCED.name if mutant is None else known(mutant, MUTANTS, "mutant")
    chosen = {known(tier.strip(), ("host", "disk", "none"), "tier") for tier in tiers.split(",")}
    if chosen not in ({"none"}, {"host"}, {"host", "disk"}):
        raise InvalidArgument("--tiers is none, host, or host,disk: pages reach the disk through host memory")
    setting = make_setting(backend, link, rdma_devices, host, prefill_host, prefill_python, sanitize=sanitize)
    workload = read_trace(trace, requests) if trace else coding_agents(requests or DEFAULT_REQUESTS, seed)
    errors = Terminal(stderr=True)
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
        print_json(output.stress_json(result, setting, seed))
    else:
        output.print_stress(Terminal(), result, setting)
    raise typer.Exit(0 if result.found.clean else 1)
