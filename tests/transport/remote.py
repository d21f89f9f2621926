"""Objects that live in a child process of the test, used as if they were here."""

import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from operator import call
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvcache import Fence

ROOT = Path(__file__).parents[2]
_DATA = (type(None), int, str, bytes, np.ndarray, BaseException)


class _Handle(NamedTuple):
    position: int


class Remote:
    """Attributes and calls go to the child. Plain data comes back by value, and anything else as a `Remote`."""

    def __init__(self, child, handle):
        self._child, self._handle = child, handle

    def __getattr__(self, name):
        return self._child.run(getattr, self, name)

    def __call__(self, *args):
        return self._child.run(call, self, *args)


class Child:
    def __init__(self):
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", f"from {serve.__module__} import serve; serve({theirs.fileno()})"]
            self.process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])
        self.frozen = False

    @property
    def alive(self):
        return self.process.poll() is None

    def run(self, function, *args):
        """Call a function there. It must be importable, so it cannot be defined in a test module."""
        assert not self.frozen, "a frozen child cannot answer"
        self._pipe.send((function, [arg._handle if isinstance(arg, Remote) else arg for arg in args]))
        value, error = self._pipe.recv()
        if error is not None:
            raise error
        return Remote(self, value) if isinstance(value, _Handle) else value

    def forget(self):
        """Drop every object that was made there."""
        self._pipe.send(None)

    def freeze(self):
        """Returns once every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        assert os.waitid(os.P_PID, self.process.pid, os.WSTOPPED).si_code == os.CLD_STOPPED
        self.frozen = True

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def serve(fd):
    pipe, objects, fences = Connection(fd), [], []
    while True:
        # Like the owner of a cache, keep asking after pending fences: a link may make its progress then.
        while (fences := [fence for fence in fences if fence.pending]) and not pipe.poll(0.001):
            pass
        try:
            request = pipe.recv()
        except EOFError:
            return
        if request is None:
            objects, fences = [], []
        else:
            pipe.send(_answer(*request, objects, fences))


def _answer(function, args, objects, fences):
    try:
        value = function(*(objects[arg.position] if isinstance(arg, _Handle) else arg for arg in args))
    except Exception as error:
        error.add_note(f"In the child process:\n{traceback.format_exc()}")
        return None, error
    if isinstance(value, _DATA):
        return value, None
    if isinstance(value, Fence):
        fences.append(value)
    objects.append(value)
    return _Handle(len(objects) - 1), None
