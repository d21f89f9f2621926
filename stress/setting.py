"""Which back end and link a run uses."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

from kvcache import InvalidArgument
from kvcache.cuda.gpu import Gpu
from stress.backend import Backend
from stress.choices import Choices
from stress.mutants import variant
from stress.sim.backend import SimBackend
from transport import Network

DEFAULT_LINKS = {"sim": "rdma", "host": "shm", "cuda": "cuda-ipc"}


@dataclass(frozen=True)
class Setting:
    """On `sim`, the link's name picks the behaviour to simulate: rdma and tcp can be revoked, the others cannot."""

    backend: str = "sim"
    link: str = "rdma"
    rdma_devices: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.backend == "cuda":
            Gpu(0)  # says what is missing
        if self.backend == "host" and self.link == "cuda-ipc":
            raise InvalidArgument("the cuda-ipc link needs pools on a GPU, and the host back end has none")

    def __str__(self) -> str:
        if self.backend == "sim":
            return f"simulated, with a link that behaves like {self.link}"
        if self.backend == "cuda":
            return f"real processes on a GPU, over {self.link}"
        return f"real processes and threads, over {self.link}"

    @property
    def checks_order(self) -> bool:
        return self.backend == "sim"

    @contextmanager
    def open(self, mutant: str, seed: int, fault_rates: Mapping[str, float] | None = None) -> Iterator[Backend]:
        backend: Backend
        if self.backend == "sim":
            backend = SimBackend(Choices(seed), self.link in ("rdma", "tcp"), fault_rates)
        else:
            from stress.cuda import CudaBackend
            from stress.real import HostBackend  # Linux only

            network = Network(links=[self.link], rdma_devices=self.rdma_devices)
            kind = CudaBackend if self.backend == "cuda" else HostBackend
            backend = kind(Choices(seed), network, mutant, fault_rates)
        with variant(mutant), closing(backend):
            yield backend
