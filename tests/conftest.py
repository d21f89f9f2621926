import json
import subprocess
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--traces", type=Path, help="a folder with the public traces: see docs/testbed.md")


@pytest.fixture
def traces(request):
    if (folder := request.config.getoption("--traces")) is None:
        pytest.skip("the public traces are other people's data; name their folder with --traces")
    return folder


@pytest.fixture
def kvfence():
    """Runs the command in a process of its own, and checks its exit status."""

    def run(*arguments, status=0, env=None, timeout=None):
        command = [sys.executable, "-m", "stress.cli", *map(str, arguments)]
        root = Path(__file__).parent.parent
        done = subprocess.run(command, capture_output=True, text=True, cwd=root, env=env, timeout=timeout)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "--json" in command and status < 2 else done

    return run
