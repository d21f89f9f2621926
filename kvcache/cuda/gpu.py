"""One CUDA device, and the packages that reach it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from kvcache.checks import integer
from kvcache.errors import Unavailable

_MPS_ENABLED = 133  # cudaDevAttrMpsEnabled, for which CuPy has no name


def import_cuda() -> tuple[Any, Any]:
    """CuPy, and NVIDIA's bindings for the one driver call that it lacks."""
    try:
        return import_module("cupy"), import_module("cuda.bindings.driver")
    except ImportError as error:
        raise Unavailable(
            "CUDA needs CuPy: pip install 'kvfence[cuda]' for CUDA 13, or 'kvfence[cuda12]' for CUDA 12"
        ) from error


class Gpu:
    """CuPy reports every CUDA error as a `RuntimeError`."""

    def __init__(self, index: int) -> None:
        self.index = integer(index, "gpu")
        self.cupy, self._driver = import_cuda()
        self.runtime = self.cupy.cuda.runtime
        try:
            count = self.runtime.getDeviceCount()
        except RuntimeError as error:
            raise Unavailable(f"CUDA needs an NVIDIA GPU, and a driver for CuPy's CUDA version ({error})") from None
        if self.index >= count:
            raise Unavailable(f"there is no GPU {self.index}: this process sees {count}")

    def use(self) -> None:
        """Make this the calling thread's device, and its context current for driver calls."""
        self.runtime.setDevice(self.index)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use this device, then go back to the caller's."""
        previous = self.runtime.getDevice()
        self.use()
        try:
            yield
        finally:
            if previous != self.index:
                self.runtime.setDevice(previous)

    @property
    def may_use_mps(self) -> bool:
        """Whether this process's work may run in the MPS server. A driver too old to say counts as yes."""
        try:
            return bool(self.runtime.deviceGetAttribute(_MPS_ENABLED, self.index))
        except RuntimeError:
            return True

    def allocation_at(self, address: int) -> range:
        """The addresses of the allocation that holds this one."""
        with self.current():
            status, base, num_bytes = self._driver.cuMemGetAddressRange(address)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"cuMemGetAddressRange: {status.name}")
        return range(int(base), int(base) + num_bytes)
