import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("repro pd_abort", "the closest in `kvfence list` is pd-abort"),
        ("repro free-on-abort", "is a mutant, and its scenario is pd-abort"),
        ("repro examples/buggy_allocator.py:reuse", "use `kvfence explore"),
        ("explore examples.buggy_allocator:reuse", "as path/to/file.py:NAME"),
        ("explore examples/buggy_allocator.py::nonsense", "has no scenario 'nonsense'; it has reuse"),
        ("repro pd-abort --all", "not both"),
        ("repro --runs 0", "--runs"),
        ("repro --backend host --link cuda-ipc", "needs pools on a GPU"),
        ("stress --mutant nonsense", "no mutant is called 'nonsense'; see `kvfence list`"),
        ("stress --tiers disk", "through host memory"),
        ("stress --tiers tape", "no tier is called 'tape'"),
        ("stress --rdma-device mlx5_0", "--rdma-device needs"),
        ("stress --requests 0", "--requests"),
        ("stress --trace no-such-file", "no-such-file"),
    ],
)
def test_bad_usage_is_exit_status_2(kvfence, arguments, message):
    done = kvfence(*arguments.split(), "--json", status=2)
    assert message in done.stderr and not done.stdout


def test_a_bad_trace_is_named_with_its_line_and_cause(kvfence, tmp_path):
    good = '{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [1]}\n'
    (path := tmp_path / "[bold]trace.jsonl").write_text(good + good.replace('"input_length": 9, ', ""))
    message = kvfence("stress", "--trace", path, status=2).stderr
    assert f"{path}:2:" in message and "input_length" in message


def test_what_doctor_lacks_is_an_error_and_never_a_fallback(kvfence):
    checks = {check["name"]: check for check in kvfence("doctor", "--json")["checks"]}
    assert all(checks[name]["works"] for name in ("sim back end", "host back end", "shm link", "tcp link"))
    assert checks["cuda back end"]["works"] <= bool(shutil.which("nvidia-smi"))
    for name, arguments in (("cuda back end", "--backend cuda"), ("rdma link", "--backend host --link rdma")):
        if not checks[name]["works"]:
            assert kvfence("repro", *arguments.split(), status=2).stderr.startswith("kvfence: ")


def test_the_version_and_each_command_s_help(kvfence):
    assert kvfence("--version").stdout == f"kvfence {version('kvfence')}\n"
    assert "--requests" in kvfence("stress", "-h").stdout
    assert "Did you mean 'repro'" in kvfence("repo", status=2).stderr


def test_repro_names_a_command_that_draws_the_race(kvfence, tmp_path):
    command = re.search(r"For a timeline:\n(.*)", kvfence("repro", "pd-abort", "--runs", 3).stdout)[1]
    assert subprocess.run(command, shell=True, capture_output=True, cwd=tmp_path).returncode == 1
    assert "B reads wrong bytes" in (tmp_path / "race.html").read_text()


def test_list_names_every_mutant_under_its_scenario(kvfence):
    listed = kvfence("list", "--json")
    under = [mutant for scenario in listed["scenarios"] for mutant in scenario["mutants"]]
    assert set(under) == {mutant["name"] for mutant in listed["mutants"]} and len(under) >= 5
    text = kvfence("list").stdout
    assert all(name in text for name in under)


@pytest.mark.parametrize("arguments", ["list", "list --json"])
def test_a_reader_that_has_gone_is_not_a_finding(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        command = [sys.executable, "-m", "stress.cli", *arguments.split()]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_narrow_ascii_terminal_gets_whole_names_and_numbers(kvfence):
    env = os.environ | {"COLUMNS": "30", "PYTHONIOENCODING": "ascii"}
    text = " ".join(kvfence("repro", "pd-abort", "--runs", 3, env=env).stdout.split())
    assert "ack-only, dead prefill: 0 corrupt runs, 0 races, 12 leaked pages, 3 hung" in text
    text = " ".join(kvfence("stress", "--requests", 1, env=env).stdout.split())
    assert re.match(r"1 requests, (1 completed, 0|0 completed, 1) aborted, 0 corrupt", text)
