"""A FAKE of the few CuPy and driver calls that kvfence makes. It tests our logic, and says nothing about a GPU.

Device memory is host memory that another process can map, a stream is a thread, and the kernels are the real
source compiled for the CPU. As in CUDA, work is asynchronous, an event never recorded is done, touching memory
that was freed or never pinned is a fault that fails later calls, and a query or an allocation spoils a graph capture.
"""

import ctypes
import multiprocessing
import subprocess
import tempfile
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from kvcache import CudaDevice
from kvcache.host import HostMemory, HostStream
from transport.errors import LinkError
from transport.links.local import PeerMemory, describe

Status = IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_NOT_FOUND": 500})
Mode = IntEnum("Mode", {"CU_STREAM_CAPTURE_MODE_GLOBAL": 0, "CU_STREAM_CAPTURE_MODE_RELAXED": 2})
_NUM_POINTERS = {"copy_plan": 3, "checksum": 2, "delay": 1, "raise_flag": 1, "stand_in": 2}
_FAIL_AFTER_A_FAULT = {"Event", "Memory", "hostRegister", "launch", "memcpyAsync", "record", "wait_event"}
_FAULT = "cudaErrorIllegalAddress: an illegal memory access was encountered"
_FOR_GOOD = ExitStack()


@cache
def host_kernel():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("kernel_on_host.cpp"), f"{folder}/kernel.so"
        subprocess.run(["c++", "-std=c++17", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


class _Allocation(np.ndarray):
    """Bytes with the `ptr` that CuPy's memory objects have."""

    @property
    def ptr(self):
        return self.ctypes.data


class _Array(np.ndarray):
    def __dlpack__(self, *, stream):
        assert stream == -1
        return super().__dlpack__()


class FakeCuda:
    def __init__(self):
        self.device = 0
        self.mps = 0
        self.faulted = False
        self.failing = set()  # names of calls that raise
        self.streams = []
        self.imports = {}
        self._live = weakref.WeakValueDictionary()
        self._exportable = {}
        self._pinned = {}
        self._thread = threading.local()
        self.calls = Counter()
        self.grids = []  # the blocks of each launch
        self.spoiled = False  # a graph capture
        self.null = self.current_stream = _Stream(self)
        runtime = self._calls(
            getDeviceCount=lambda: 2,
            getDevice=lambda: self.device,
            setDevice=lambda device: setattr(self, "device", device),
            deviceGetAttribute=lambda attribute, device: {133: self.mps}[attribute],
            deviceSynchronize=lambda: None,
            memset=ctypes.memset,
            memcpyAsync=self._memcpy,
            memsetAsync=self._memset,
            hostRegister=lambda address, num_bytes, flags: self._pinned.update(
                {address: self._track(_at(address, num_bytes))}
            ),
            hostUnregister=self._pinned.pop,
            ipcGetMemHandle=self._export,
            ipcOpenMemHandle=self._import,
        )
        runtime.memcpyDefault = 4
        cuda = self._calls(
            Memory=self._malloc,
            get_current_stream=lambda: self.current_stream,
            UnownedMemory=lambda ptr, size, owner, device: _at(ptr, size),
            MemoryPointer=lambda memory, offset: SimpleNamespace(memory=memory, offset=offset),
            Stream=lambda non_blocking, priority=0: _Stream(self),
            Event=lambda disable_timing: _Event(self),
        )
        cuda.Stream.null = self.null
        cuda.Stream.from_external = lambda handle: self.streams[handle.__cuda_stream__()[1]]
        cuda.runtime, cuda.compiler = runtime, SimpleNamespace(CompileException=SyntaxError)
        self._cupy = SimpleNamespace(
            cuda=cuda,
            ndarray=lambda shape, dtype, pointer: np.frombuffer(
                pointer.memory.data, dtype, *shape, pointer.offset
            ).view(_Array),
            RawKernel=lambda code, name: _Kernel(self, name),
        )
        self._driver = SimpleNamespace(
            CUresult=Status,
            CUstreamCaptureMode=Mode,
            cuIpcCloseMemHandle=self._close_import,
            cuMemGetAddressRange=self._range,
            cuMemHostGetDevicePointer=lambda address, flags: (Status.CUDA_SUCCESS, address),
            cuThreadExchangeStreamCaptureMode=self._exchange_mode,
        )

    @contextmanager
    def installed(self):
        """Whatever is built inside keeps using the fake."""
        with mock.patch("kvcache.cuda.gpu.import_cuda", lambda: (self._cupy, self._driver)):
            yield self

    @contextmanager
    def stalled(self):
        """Work queued inside does not start until the end."""
        gate = threading.Event()
        for stream in self.streams:
            stream.worker.launch(gate.wait)
        try:
            yield
        finally:
            gate.set()

    def unexportable(self, num_bytes):
        return self._track(np.full(num_bytes, 0xAA, np.uint8))

    def check(self, call):
        self.calls[call] += 1
        if call in ("query", "Memory", "hostRegister") and any(stream.capturing for stream in self.streams):
            self.spoiled |= getattr(self._thread, "mode", 0) != Mode.CU_STREAM_CAPTURE_MODE_RELAXED
        if call in self.failing:
            raise RuntimeError(f"fake error from {call}")
        if self.faulted and call in _FAIL_AFTER_A_FAULT:
            raise RuntimeError(_FAULT)

    def queue(self, stream, addresses, work):
        def run():
            held = [self._holding(address) for address in addresses]
            self.faulted |= any(allocation is None for allocation in held)
            if not self.faulted:
                work()

        stream.worker.launch(run)

    def _calls(self, **calls):
        def checked(name, call):
            return lambda *args, **kwargs: self.check(name) or call(*args, **kwargs)

        return SimpleNamespace(**{name: checked(name, call) for name, call in calls.items()})

    def _exchange_mode(self, mode):
        previous, self._thread.mode = getattr(self._thread, "mode", Mode(0)), mode
        return Status.CUDA_SUCCESS, previous

    def _track(self, array):
        allocation = array.view(_Allocation)
        self._live[allocation.ptr] = allocation
        return allocation

    def _holding(self, address):
        allocations = [each for ref in self._live.valuerefs() if (each := ref()) is not None]
        return next((each for each in allocations if 0 <= address - each.ptr < each.size), None)

    def _range(self, address):
        if (allocation := self._holding(address)) is None:
            return Status.CUDA_ERROR_NOT_FOUND, None, None
        return Status.CUDA_SUCCESS, allocation.ptr, allocation.size

    def _malloc(self, num_bytes):
        memory = HostMemory(num_bytes)
        memory.array[:] = 0xAA
        self._exportable[memory.address] = memory
        return self._track(memory.array)

    def _export(self, base):
        if base not in self._exportable:
            raise RuntimeError("cudaErrorInvalidValue: invalid argument")
        return describe(self._exportable[base]).ljust(64, b" ")

    def _import(self, handle):
        try:
            allocation = self._track(PeerMemory(handle.rstrip(b" ")).array)
        except LinkError:
            raise RuntimeError("cudaErrorInvalidResourceHandle: invalid resource handle") from None
        self.imports[allocation.ptr] = allocation
        return allocation.ptr

    def _close_import(self, base):
        del self.imports[base]
        return (Status.CUDA_SUCCESS,)

    def _memset(self, address, value, num_bytes, stream):
        self.queue(self.streams[stream], (address,), lambda: ctypes.memset(address, value, num_bytes))

    def _memcpy(self, dst, src, num_bytes, kind, stream):
        self.queue(self.streams[stream], (dst, src), lambda: ctypes.memmove(dst, src, num_bytes))


def _at(address, num_bytes):
    return np.frombuffer((ctypes.c_uint8 * num_bytes).from_address(address), np.uint8)


class _Event:
    def __init__(self, fake):
        self._fake, self.fence = fake, None

    @property
    def done(self):
        self._fake.check("query")
        return not self._fake.faulted and (self.fence is None or self.fence.stopped)


class _Stream:
    def __init__(self, fake):
        self._fake, self._device = fake, fake.device
        self.worker, self.ptr = HostStream("fake-cuda"), len(fake.streams)
        self.capturing = False
        self._outer = []
        fake.streams.append(self)

    def __enter__(self):
        assert self._fake.device == self._device
        self._outer.append(self._fake.current_stream)
        self._fake.current_stream = self

    def __exit__(self, *exc_info):
        self._fake.current_stream = self._outer.pop()

    def is_capturing(self):
        return self.capturing

    def record(self, event):
        self._fake.check("record")
        self._fake.spoiled |= self.capturing
        event.fence = self.worker.record()
        return event

    def wait_event(self, event):
        self._fake.check("wait_event")
        self._fake.spoiled |= self.capturing
        self.worker.wait(event.fence)

    def synchronize(self):
        self._fake.check("synchronize")
        self.worker.record().wait()
        if self._fake.faulted:
            raise RuntimeError(_FAULT)


class _Kernel:
    def __init__(self, fake, name):
        self._fake, self._name = fake, name

    def compile(self):
        self._fake.check("compile")
        host_kernel()

    def __call__(self, grid, block, arguments):
        self._fake.check("launch")
        self._fake.grids.append(grid[0])
        values = [each.ctypes.data if isinstance(each, np.ndarray) else int(each) for each in arguments]
        pointers = [value for value in values[: _NUM_POINTERS[self._name]] if value]
        launch = getattr(host_kernel(), f"launch_{self._name}")
        words = (ctypes.c_int64 * (2 + len(values)))(*grid, *block, *values)
        self._fake.queue(self._fake.current_stream, pointers, lambda: launch(words))


def device_in_child():
    """A `CudaDevice` on the fake. A child process, which has none yet, keeps one for the rest of its life."""
    if multiprocessing.parent_process() is not None:
        _FOR_GOOD.enter_context(FakeCuda().installed())
    return CudaDevice()
