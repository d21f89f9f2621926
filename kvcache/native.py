"""Copies, checksums and socket I/O of host memory, by the C library in native/.

Every call releases the GIL, and raises `InvalidArgument` before any byte moves if a fragment is out of bounds.
"""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvcache.errors import InvalidArgument, InvalidType, Unavailable
from kvcache.geometry import Offsets
from kvcache.plan import CopyPlan

LIBRARY = Path(__file__).with_name("libkvfence.host.so")

_OUT_OF_BOUNDS = -(1 << 63)
_SMALL_COLUMN = 1024  # copying this many offsets costs less than asking NumPy for their address
_BYTE, _OFFSET = np.dtype(np.uint8), np.dtype(np.int64)
_FD, _SIZE, _POINTER = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
_FRAGMENTS = (_POINTER, _POINTER, _SIZE)
_SIGNATURES = {
    "kvf_measure": (_SIZE, *_FRAGMENTS),
    "kvf_copy": (_POINTER, _SIZE, _POINTER, _POINTER, _SIZE, *_FRAGMENTS),
    "kvf_crc32c": (_POINTER, _SIZE, *_FRAGMENTS),
    "kvf_crc32c_each": (_POINTER, _SIZE, *_FRAGMENTS, _POINTER),
    "kvf_send": (_FD, _POINTER, _SIZE, _POINTER, _SIZE, *_FRAGMENTS),
    "kvf_receive": (_FD, _FD, _POINTER, _SIZE, *_FRAGMENTS),
}


@functools.cache
def require() -> ctypes.CDLL:
    """Load the library, or raise `Unavailable`."""
    try:
        library = ctypes.CDLL(str(LIBRARY))
        for name, arguments in _SIGNATURES.items():
            function = getattr(library, name)
            function.argtypes, function.restype = arguments, _SIZE
    except (OSError, AttributeError) as error:
        raise Unavailable(
            f"kvfence's C library is missing or out of date ({error}). Install a C compiler (apt install gcc "
            "libc6-dev, or dnf install gcc), then install kvfence again with pip's --force-reinstall --no-cache-dir. "
            "The simulator works without it."
        ) from None
    return library


def execute(plan: CopyPlan, src: NDArray[np.uint8], dst: NDArray[np.uint8]) -> None:
    """Run a plan, none of whose destinations may overlap a source. From 4 MiB it uses up to 8 of the caller's CPUs."""
    sources, destinations, lengths = _columns(*plan)
    source, destination = _span(src), _span(dst, written=True)
    _result(require().kvf_copy(*source, sources, *destination, destinations, lengths, len(plan.length)))


def checksum(memory: NDArray[np.uint8], offsets: Offsets, lengths: Offsets) -> int:
    """The CRC32C of the fragments' bytes in order, however they are split."""
    return _result(require().kvf_crc32c(*_span(memory), *_columns(offsets, lengths), len(lengths)))


def checksums(memory: NDArray[np.uint8], offsets: Offsets, lengths: Offsets) -> NDArray[np.uint32]:
    """The CRC32C of each fragment by itself."""
    out = np.zeros(len(lengths), np.uint32)
    _result(require().kvf_crc32c_each(*_span(memory), *_columns(offsets, lengths), len(lengths), out.ctypes))
    return out


def measure(memory: NDArray[np.uint8], offsets: Offsets, lengths: Offsets) -> int:
    """Check the fragments' bounds, and return their total length."""
    return _result(require().kvf_measure(len(memory), *_columns(offsets, lengths), len(lengths)))


def send(fd: int, head: bytes, memory: NDArray[np.uint8], offsets: Offsets, lengths: Offsets) -> None:
    """Send `head` and the fragments on a stream socket, or raise `OSError`. Shutting the socket down ends the call."""
    _result(require().kvf_send(fd, head, len(head), *_span(memory), *_columns(offsets, lengths), len(lengths)))


def receive(fd: int, stop_fd: int, memory: NDArray[np.uint8], offsets: Offsets, lengths: Offsets) -> int:
    """Fill the fragments from a stream socket, or raise `OSError`. Stops short once `stop_fd` is readable.

    Returns the number of bytes received.
    """
    destination = _span(memory, written=True)
    return _result(require().kvf_receive(fd, stop_fd, *destination, *_columns(offsets, lengths), len(lengths)))


def _span(memory: NDArray[np.uint8], written: bool = False) -> tuple[int, int]:
    if not isinstance(memory, np.ndarray) or memory.dtype != _BYTE or memory.ndim != 1:
        raise InvalidType("host memory must be a one-dimensional NumPy array of uint8")
    flags = memory.flags
    if not flags.c_contiguous or (written and not flags.writeable):
        raise InvalidArgument("host memory must be contiguous, and writable if it is the destination")
    return memory.ctypes.data, len(memory)


def _columns(*columns: Offsets) -> list[object]:
    """Arguments that point to each column as int64, and keep it alive."""
    pointers: list[object] = []
    for column in columns:
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "iu" or column.ndim != 1:
            raise InvalidType("offsets and lengths must be one-dimensional NumPy arrays of integers")
        if len(column) != len(columns[0]):
            raise InvalidArgument("there must be as many offsets as lengths")
        column = np.ascontiguousarray(column, _OFFSET)
        pointers.append(column.tobytes() if len(column) <= _SMALL_COLUMN else column.ctypes)
    return pointers


def _result(value: int) -> int:
    if value == _OUT_OF_BOUNDS:
        raise InvalidArgument("a fragment lies outside its memory, or has a negative length")
    if value < 0:
        raise OSError(-value, os.strerror(-value))
    return value
