"""Runs helper processes, in Linux namespaces if need be."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def unshare(*options):
    """The start of a command that runs in new namespaces. Skips the test where they are not allowed."""
    if shutil.which("unshare") is None:
        pytest.skip("needs the unshare command, from util-linux")
    command = ["unshare", *options, *(["-r"] if os.geteuid() else [])]
    trial = subprocess.run([*command, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"namespaces are not allowed here: {trial.stderr.strip()}")
    return command


def run(command):
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout
