"""The examples, and the code in the docs, run as they are written."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_in(page, language="python"):
    """Samples that need a language model or a GPU are fenced as `py`."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


def test_the_readme_shows_what_repro_prints(tmp_path):
    shown = python_in(ROOT / "README.md", "text")
    assert "free-on-abort" in shown
    assert run("-m", "stress.cli", "repro", "pd-abort", cwd=tmp_path).startswith(shown)


def test_the_engine_example(tmp_path):
    assert "b'first token' and 100 tokens, intact: True" in run(ROOT / "examples/prefill_decode.py", cwd=tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda page: page.name)
def test_a_page_s_code_runs_in_order(page, tmp_path):
    run("-c", python_in(page), cwd=tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.gpu if page.name == "gpu.md" else pytest.mark.slow)
        for page in PAGES
        if python_in(page, "py")
    ],
)
def test_a_page_s_heavy_code_runs_in_order(page, tmp_path):
    (script := tmp_path / "sample.py").write_text(python_in(page, "py"))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], (file, anchor)


def test_the_docs_and_examples_import_only_what_a_package_exports():
    sources = [python_in(page, "(?:py|python)") for page in PAGES]
    sources += [example.read_text() for example in (ROOT / "examples").glob("*.py")]
    imported = {
        (node.module, alias.name)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and (ROOT / node.module.split(".")[0] / "py.typed").exists()
        for alias in node.names
    }
    assert ("kvcache", "KVCache") in imported
    assert {(module, name) for module, name in imported if name not in exports(module)} == set()


def exports(package):
    module = importlib.import_module(package)
    return getattr(module, "__all__", ()) if hasattr(module, "__path__") else ()
