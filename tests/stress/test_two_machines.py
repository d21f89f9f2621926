"""Prefill on one host and decode on another: two network namespaces that this test makes, joined by a veth pair."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADDRESSES = ("192.0.2.1", "192.0.2.2")


@pytest.fixture
def hosts():
    """A command prefix for each host."""
    names, ip = [f"kvfence-{os.getpid()}-{n}" for n in range(2)], shutil.which("ip")
    if not ip or subprocess.run([ip, "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("making network namespaces needs root and iproute2")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {c}" for c in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [f"{ip} netns exec {name} {sys.executable}" for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name])


def across(hosts, *arguments):
    machines = ["--host", ADDRESSES[0], "--prefill-host", ADDRESSES[1], "--prefill-python", hosts[1]]
    command = [*hosts[0].split(), "-m", "stress.cli", *arguments, "--backend", "host", "--link", "tcp", *machines]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_a_stress_run(hosts):
    report = across(hosts, "stress", "--requests", "120")
    assert report["completed"] > 80 and report["corrupt"] == report["leaked_pages"] == 0 and report["faults"]


def test_the_late_write(hosts):
    (scenario,) = across(hosts, "repro", "pd-abort", "--runs", "1")["scenarios"]
    assert [variant["corrupt"] for variant in scenario["variants"]] == [1, 1, 0, 0]


@pytest.mark.parametrize(("python", "message"), [("no-such-command", "cannot run"), ("false", "did not start")])
def test_a_command_that_starts_no_worker_is_bad_usage(kvfence, python, message):
    machines = ["--host", "127.0.0.1", "--prefill-host", "127.0.0.1", "--prefill-python", python]
    assert message in kvfence("stress", "--backend", "host", "--link", "tcp", *machines, status=2).stderr
    assert "two machines need" in kvfence("stress", *machines, status=2).stderr
