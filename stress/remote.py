"""A child on another machine. A command such as ssh starts this module there, and it relays the child's pipe."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvcache import Unavailable
from stress.child import Child, Launch


@dataclass(frozen=True)
class Remote:
    python: str  # a command that runs that machine's Python, with its standard input and output
    host: str  # that machine's address


class RemoteChild:
    """The pipe carries pickles and the run's secret, so the command must be one that is trusted to run code."""

    def __init__(self, launch: Launch, remote: Remote) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                command = [*shlex.split(remote.python), "-m", "stress.remote"]
                self._relay = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
            except (OSError, ValueError) as error:
                raise Unavailable(f"cannot run {remote.python!r}: {error}") from None
            self.pipe: Connection[Any, Any] = Connection(ours.detach())
        self.send(("launch", launch))

    def send(self, order: tuple[Any, ...]) -> None:
        with suppress(ConnectionError):  # the next read reports it
            self.pipe.send(order)

    def kill(self) -> None:
        self.pipe.close()  # the relay kills its child at the end of its input
        self._relay.wait()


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
