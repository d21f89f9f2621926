"""One CUDA device, and the packages that reach it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from kvcache.checks import integer
from kvcache.errors import Unavailable

_MPS_ENABLED = 133  # cudaDevAttrMpsEnabled, for which CuPy has no name


def import_cuda() -> tuple[Any, Any]:
    """CuPy, and NVIDIA's bindings for the few driver calls that it lacks."""
    try:
        return import_module("cupy"), import_module("cuda.bindings.driver")
    except ImportError as error:
        raise Unavailable(
            "CUDA needs CuPy: in kvfence's checkout, pip install '.[cuda]' for CUDA 13, or '.[cuda12]' for CUDA 12"
        ) from error


class Gpu:
    """CuPy reports every CUDA error as a `RuntimeError`."""

    def __init__(self, index: int) -> None:
        self.index = integer(index, "gpu")
        self.cupy, self._driver = import_cuda()
        self.runtime = self.cupy.cuda.runtime
        self._relaxed_mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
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
            with self.beside_capture():
                yield
        finally:
            if previous != self.index:
                self.runtime.setDevice(previous)

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """For calls that are no part of a graph. By default, a query or an allocation spoils any capture under way."""
        _, mode = self._driver.cuThreadExchangeStreamCaptureMode(self._relaxed_mode)
        try:
            yield
        finally:
            if mode is not None:
                self._driver.cuThreadExchangeStreamCaptureMode(mode)

    def kernel(self, source: str, name: str) -> Any:
        """Compiled and loaded now, since loading code may wait for every stream."""
        kernel = self.cupy.RawKernel(source, name)
        try:
            with self.current():
                kernel.compile()
        except (RuntimeError, self.cupy.cuda.compiler.CompileException) as error:
            raise Unavailable(f"CuPy could not load the kernel {name}, which needs NVRTC ({error})") from error
        return kernel

    @property
    def may_use_mps(self) -> bool:
        """Whether this process's work may run in the MPS server. A driver too old to say counts as yes."""
        try:
            return bool(self.runtime.deviceGetAttribute(_MPS_ENABLED, self.index))
        except RuntimeError:
            return True

    def allocation_at(self, address: int) -> range:
        """The addresses of the allocation that holds this one."""
        base, num_bytes = self._call("cuMemGetAddressRange", address)
        return range(int(base), int(base) + num_bytes)

    def mapped_address(self, host_address: int) -> int:
        """Where kernels find registered host memory."""
        return int(self._call("cuMemHostGetDevicePointer", host_address, 0)[0])

    def close_ipc_mapping(self, base: int) -> None:
        """It may wait for the whole GPU. CuPy's call would hold the GIL meanwhile, and so stop the scheduler."""
        self._call("cuIpcCloseMemHandle", base)

    def _call(self, name: str, *arguments: int) -> list[Any]:
        with self.current():
            status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name}: {status.name}")
        return list(results)
