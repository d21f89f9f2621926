"""Installs into new environments, away from the checkout. It needs the package index."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it takes the list of source files from git")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_repro_runs_without_torch(source, tmp_path):
    tree = tmp_path / "tree"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name, follow_symlinks=False)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tree)  # by way of the sdist
        (target,) = (tmp_path / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            run("git", *command.split(), cwd=tree)
        target = f"git+{tree.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    run(programs / "pip", "install", target, **options)
    shutil.rmtree(tree)

    assert "As expected" in run(programs / "kvfence", "repro", **options)
    assert "As expected" in run(programs / "kvfence", "repro", "--backend", "host", "--runs", 1, **options)
    checks = {
        check["name"]: check for check in json.loads(run(programs / "kvfence", "doctor", "--json", **options))["checks"]
    }
    assert "pip install torch" in checks["torch tensors"]["detail"]  # so torch was not there
