"""The command's start-up, what the pytest plug-in adds to another project's run, and the simulator's rate.

    python benchmarks/command.py [--repeats 3]

Each is a new process in an empty folder, so kvfence must be installed. Bytecode is cached, as after `pip install`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

KVFENCE = ("-c", "from stress.cli import main; main()")  # as the installed script does
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
STARTS = {
    "`python` alone": ("-c", "pass"),
    "`import numpy`": ("-c", "import numpy"),
    "`import kvcache`": ("-c", "import kvcache"),
    "`import stress`": ("-c", "import stress"),
    "`from stress import Sanitizer`": ("-c", "from stress import Sanitizer"),
    "`from stress import scenario`": ("-c", "from stress import scenario"),
    "`kvfence --help`": (*KVFENCE, "--help"),
    "`kvfence list`": (*KVFENCE, "list"),
    "`pytest` on one unrelated test, with no plug-in": PYTEST,
    "the same with kvfence's": (*PYTEST, "-p", "pytest_kvfence"),
}
ONCE = {"`kvfence doctor`": (*KVFENCE, "doctor"), "`kvfence repro`": (*KVFENCE, "repro")}
# The command that is timed, with its imports left out.
SIMULATE = """
import importlib, sys, time
from stress.cli import main
importlib.import_module(f"stress.commands.{sys.argv[1]}")
start = time.perf_counter()
try:
    main()
finally:
    print(time.perf_counter() - start)
"""
LOADS = {"2 to 7 pages": ("soak", "--requests", "600"), "40k-120k tokens": ("stress", "--requests", "200")}


def run(arguments, folder):
    """Its seconds and its output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=folder, env=environment)
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not 1 <= options.repeats <= 1000:
        parser.error("--repeats must be from 1 to 1000")
    with TemporaryDirectory() as folder:
        Path(folder, "test_unrelated.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
        # They take turns, and the first round writes the bytecode.
        rounds = [[run(each, folder)[0] for each in STARTS.values()] for _ in range(1 + options.repeats)][1:]
        print(f"Python {sys.version.split()[0]}. The median of {options.repeats}, but one run of the last two.\n")
        print("| From start to exit | ms |\n|---|--:|")
        for name, times in zip(STARTS, zip(*rounds, strict=True), strict=True):
            print(f"| {name} | {1000 * statistics.median(times):,.0f} |", flush=True)
        for name, arguments in ONCE.items():
            print(f"| {name} | {1000 * run(arguments, folder)[0]:,.0f} |", flush=True)
        print("\n| Simulator, one core | Prompts | Requests a second | Prompt tokens a second |\n|---|---|--:|--:|")
        for prompts, arguments in LOADS.items():
            report, seconds = map(json.loads, run(("-c", SIMULATE, *arguments, "--json"), folder)[1].splitlines())
            rates = " | ".join(f"{report[key] / seconds:,.0f}" for key in ("requests", "prompt_tokens"))
            print(f"| `kvfence {' '.join(arguments)}` | {prompts} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
