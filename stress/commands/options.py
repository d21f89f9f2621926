"""The options that commands share."""

from enum import StrEnum
from typing import Annotated

import typer

from stress.setting import DEFAULT_LINKS, Setting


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
MutantOption = Annotated[str | None, typer.Option(help="Remove one fence; see `kvfence list`.")]
SanitizeOption = Annotated[bool, typer.Option("--sanitize", help="On host or cuda, check order as well as content.")]
SeedOption = Annotated[int, typer.Option(min=0, help="On sim, the same seed gives the same result.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def make_setting(
    backend: BackendName,
    link: LinkName | None,
    rdma_devices: list[str] | None,
    host: str | None = None,
    prefill_host: str | None = None,
    prefill_python: str | None = None,
    sanitize: bool = False,
) -> Setting:
    name = DEFAULT_LINKS[backend] if link is None else link.value
    devices = tuple(rdma_devices) if rdma_devices else None
    return Setting(backend.value, name, devices, host, prefill_host, prefill_python, sanitize)
