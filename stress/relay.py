"""What `stress.remote` starts on the other machine: it runs one child, and relays its pipe over stdin and stdout."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stress.child import Child


def _relay() -> None:
    orders: Connection[Any, Any] = Connection(os.dup(0), writable=False)
    reports: Connection[Any, Any] = Connection(os.dup(1), readable=False)
    os.dup2(sys.stderr.fileno(), 1)  # whatever a library prints must stay out of the pipe
    with TemporaryDirectory(prefix="kvfence-") as folder, suppress(EOFError, ConnectionError, KeyboardInterrupt):
        launch = orders.recv()[1]
        child = Child(launch, Path(folder) / "disk" if launch.spec.num_disk_pages else None)
        try:
            while True:
                if child.pipe in wait([orders, child.pipe]):
                    reports.send_bytes(child.pipe.recv_bytes())
                if orders.poll():
                    child.send(orders.recv())
        finally:
            child.kill()


if __name__ == "__main__":
    _relay()
