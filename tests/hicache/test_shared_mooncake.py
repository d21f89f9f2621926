"""Runs mooncake_cases.py where Mooncake, which listens on every interface, has only a loopback of its own."""

import importlib.util
import re

import pytest

from tests.hicache.namespaces import python, run, unshare


def test_on_a_real_mooncake(tmp_path):
    if importlib.util.find_spec("mooncake") is None:
        pytest.skip("needs Mooncake Store: pip install 'kvfence[shared]'")
    # When the first process of a PID namespace ends, the kernel kills the rest, so not even a crash leaves a master.
    isolated = unshare("--net", "--pid", "--fork", "--kill-child")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    output = run([*isolated, *python("pytest", "tests/hicache/mooncake_cases.py", *options)])
    if skipped := re.search("^SKIPPED.*", output, re.MULTILINE):
        pytest.skip(skipped[0])
    assert " passed" in output
