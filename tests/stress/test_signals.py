"""A run on real processes that is ended from outside leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest


def processes_of(session):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                found.append(stat.parent)
    return found


def is_importing(session):
    for process in processes_of(session):
        with suppress(OSError):
            if b"forkserver" in (process / "cmdline").read_bytes() and "numpy" in (process / "maps").read_text():
                return True
    return False


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("number", "send", "early"),
    [
        (signal.SIGINT, os.killpg, True),
        (signal.SIGINT, os.killpg, False),
        (signal.SIGTERM, os.kill, False),
        (signal.SIGHUP, os.killpg, False),
    ],
    ids=["ctrl-c-at-the-start", "ctrl-c", "kill", "terminal-closed"],
)
def test_it_ends_quietly_and_leaves_no_process_or_folder(number, send, early):
    defaults = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); s.signal(s.SIGHUP, s.SIG_DFL)"
    command = [sys.executable, "-c", f"{defaults}; from stress.cli import main; main()"]
    command += ["stress", "--backend", "host", "--tiers", "host,disk", "--requests", "300"]
    with TemporaryDirectory() as folder:  # not tmp_path, which is too long for a socket's name
        options = {"env": os.environ | {"TMPDIR": folder}, "cwd": Path(__file__).parents[2], "text": True}
        with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True, **options) as run:
            wait_until(lambda: is_importing(run.pid) if early else len(list(Path(folder).glob("kvfence-*/*"))) == 3)
            send(run.pid, number)
            assert "Traceback" not in run.stderr.read()
        assert run.returncode == 128 + number
        wait_until(lambda: not processes_of(run.pid))
        assert not os.listdir(folder)
