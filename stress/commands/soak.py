"""`kvfence soak`."""

import math
from typing import Annotated

import typer

from kvcache import InvalidArgument
from stress import soak as soaking
from stress.api.mutant import FENCED
from stress.cluster import FAULT_RATES, Result
from stress.commands import stress_output as output
from stress.commands.options import (
    BackendName,
    BackendOption,
    DevicesOption,
    JsonOption,
    LinkOption,
    MutantOption,
    SeedOption,
    make_setting,
)
from stress.commands.terminal import Terminal, print_json
from stress.names import known
from stress.scenarios import MUTANTS

DEFAULT_REQUESTS = 10_000


def run(
    requests: Annotated[int | None, typer.Option(min=1, help=f"By default {DEFAULT_REQUESTS:,}.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Run for this long instead.")] = None,
    mutant: MutantOption = None,
    backend: BackendOption = BackendName.SIM,
    link: LinkOption = None,
    rdma_devices: DevicesOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    if minutes is not None and (requests is not None or not 0 < minutes < math.inf):
        raise InvalidArgument("pass --requests or a positive --minutes, not both")
    variant = FENCED.name if mutant is None else known(mutant, MUTANTS, "mutant")
    setting, errors = make_setting(backend, link, rdma_devices), Terminal(stderr=True)

    def show(sample: soaking.Sample, result: Result) -> None:
        memory = f", {_mib(sum(sample.resident_bytes.values()))} in use" if sample.resident_bytes else ""
        errors.print(f"{sample.requests:,} requests, {result.found.corrupt:,} corrupt{memory}")

    with setting.open(variant, seed, FAULT_RATES) as opened:
        done = soaking.soak(opened, seed, None if minutes else requests or DEFAULT_REQUESTS, (minutes or 0) * 60, show)
    if as_json:
        memory = done.memory and dict(zip(("after_a_quarter", "at_end"), done.memory, strict=True))
        extra = {"corrupt_rate_upper_95": done.upper_bound, "resident_bytes": memory}
        print_json(output.stress_json(done.result, setting, seed) | extra)
    else:
        output.print_stress(out := Terminal(), done.result, setting)
        if done.upper_bound is not None:
            out.print(
                f"With 95% confidence, under {done.upper_bound * 1e4:.2g} in 10,000 completed requests of this load "
                f"are corrupt. The published rate was {soaking.PUBLISHED_RATE * 1e4:g} in 10,000."
            )
        if done.memory is not None:
            early, last = map(_mib, done.memory)
            out.print(f"The process that grew most had {early} after a quarter of the run, and {last} at its end.")
    raise typer.Exit(0 if done.result.found.clean else 1)


def _mib(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:,.1f} MiB"
