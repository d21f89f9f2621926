"""The CUDA back end: the host back end's processes, with every pool on GPU 0."""

from collections.abc import Mapping

from kvcache import CudaDevice, Device
from kvcache.cuda.memory import CudaMemory
from stress.choices import Choices
from stress.cuda_kernels import Gate
from stress.real import HostBackend
from transport import Network


class CudaBackend(HostBackend):
    def __init__(
        self, choices: Choices, network: Network, mutant: str, fault_rates: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(choices, network, mutant, fault_rates)
        self._gates: list[Gate] = []  # kept past `close`, which waits for the kernels that read them

    @staticmethod
    def make_device() -> CudaDevice:
        return CudaDevice()

    def _small_pool(self) -> CudaMemory:
        return CudaMemory(1, gpu=0)

    def _gate(self, device: Device) -> Gate:
        assert isinstance(device, CudaDevice)
        self._gates.append(Gate(device.gpu))
        return self._gates[-1]
