"""A descriptor that any thread can make readable, to end another thread's wait."""

import contextlib
import os
import threading
import weakref


class Bell:
    def __init__(self) -> None:
        self.fd, self._write_fd = fds = os.pipe()
        for fd in fds:
            os.set_blocking(fd, False)
        self._lock = threading.Lock()  # or a late ring could write to a descriptor that is another file's by then
        self._closers = [weakref.finalize(self, os.close, fd) for fd in fds]

    def ring(self) -> None:
        """Never blocks, and does nothing once the bell is closed."""
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._closers[0].alive:
                os.write(self._write_fd, b"\0")

    def clear(self) -> None:
        """Only when `fd` is readable."""
        os.read(self.fd, 1 << 16)

    def close(self) -> None:
        with self._lock:
            for close in self._closers:
                close()
