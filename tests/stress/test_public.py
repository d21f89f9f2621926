"""`stress` itself is the whole public API, and loads only what is used."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import stress

ROOT = Path(__file__).parents[2]


def test_type_checkers_and_the_interpreter_see_the_same_names():
    nodes = ast.walk(ast.parse(Path(stress.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("stress.")]
    typed = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(typed) == stress.__all__ and set(typed) <= set(dir(stress))
    assert all(getattr(stress, name) is getattr(sys.modules[module], name) for name, module in typed.items())
    assert not hasattr(stress, "nonsense")


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        ("from stress.cli import app; app(['--help'], standalone_mode=False)", "numpy"),
        ("from stress import Sanitizer", "stress.sim"),
        ("from stress import scenario", "stress.scenarios"),
    ],
)
def test_it_loads_only_what_it_uses(code, unused):
    script = f"{code}; import sys; assert {unused!r} not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
