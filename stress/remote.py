"""A child on another machine. A command such as ssh starts `stress.relay` there."""

import shlex
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from kvcache import Unavailable
from stress.child import Launch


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
                command = [*shlex.split(remote.python), "-m", "stress.relay"]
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
