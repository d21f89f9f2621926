"""System calls that `os` lacks in a Python built for an old C library, as conda's and uv's are."""

import ctypes
import functools
import os
import sys

from kvcache.errors import Unavailable

_MFD_CLOEXEC = 1
_RWF_NOWAIT = 8
_SYS_PIDFD_OPEN = 434  # on every architecture but Alpha and MIPS; glibc has had a wrapper only since 2.36


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    if not 0 < pid < 1 << 31:  # ctypes would cut it down to another process's
        raise ProcessLookupError(f"there is no process {pid}")
    return _call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def in_page_cache(fd: int, position: int) -> bool:
    """Whether this byte can be read without waiting. Asking starts the read of its block."""
    byte = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    try:
        return _call("preadv2", fd, vector, 1, ctypes.c_int64(position), _RWF_NOWAIT) > 0
    except OSError:
        return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    if sys.platform != "linux":
        raise Unavailable("the host device needs Linux; the simulator runs anywhere")
    result: int = getattr(_libc(), name)(*arguments)
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
