"""kvfence's shm and TCP links beside NIXL, Mooncake and a raw socket: 256 MiB of scattered KV, and one page.

    python benchmarks/transfer.py
    python benchmarks/transfer.py --only kvfence-cuda-ipc    # two processes on one GPU

Each contender has a sending and a receiving process, and they take turns, so that a change in the machine's load
falls on all of them. Every one moves the same fragments of a 32-layer pool, and every byte of every transfer is
checked. The clock runs from a common start until the receiver knows that it has the bytes. For kvfence that
includes acquiring pages, the grant, planning and the fences. The others are given both sides' pages beforehand.
One page is also timed like for like, "from KV ready": both sides have their pages, and prefill has the grant.

The first run installs the peers in build/envs (500 MB). It needs 9 GiB of memory, and `unshare` and `ip`: Mooncake
listens on every interface, so everything runs in a network namespace that has only loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Pipe
from pathlib import Path
from statistics import median

import numpy as np
import transfer_ends
import transfer_peers
from transfer_ends import NUM_PLANES, Workload
from transfer_kvfence import SHAPES

from kvcache import CopyPlan

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / "build/envs/transfer"
TOTAL_BYTES = 256 << 20
PAGE_ROUNDS_PER_ROUND = 8
LEAD_S = 0.002
PATIENCE_S = 120
CONTENDERS = {
    "kvfence-shm": ("transfer_kvfence.Kvfence", "shm"),
    "nixl-shm-write": ("transfer_peers.Nixl", "sm,self,tcp", "WRITE"),
    "nixl-shm-read": ("transfer_peers.Nixl", "sm,self,tcp", "READ"),
    "kvfence-tcp": ("transfer_kvfence.Kvfence", "tcp"),
    "raw-socket": ("transfer_ends.RawSocket",),
    "nixl-tcp-write": ("transfer_peers.Nixl", "tcp", "WRITE"),
    "nixl-tcp-read": ("transfer_peers.Nixl", "tcp", "READ"),
    "mooncake-tcp": ("transfer_peers.Mooncake",),
    "kvfence-cuda-ipc": ("transfer_kvfence.Kvfence", "cuda-ipc"),
}
ON_HOST = [name for name in CONTENDERS if "cuda" not in name]
TARGETS = [  # ours is at least this many times as fast as the best of these, at these sizes
    ("kvfence-shm", 2.0, ["nixl-shm-write", "nixl-shm-read"], SHAPES),
    ("kvfence-tcp", 2.0, ["nixl-tcp-write", "nixl-tcp-read", "mooncake-tcp"], [4]),
    ("kvfence-tcp", 0.9, ["raw-socket"], SHAPES),
]


def is_peer(name):
    return CONTENDERS[name][0].startswith(transfer_peers.__name__)


class Pair:
    """A contender's two processes."""

    def __init__(self, name, work, stack):
        self._name, self._pipes = name, []
        driver, *options = CONTENDERS[name]
        python = PEERS / "bin/python" if is_peer(name) else sys.executable
        for sender, between in zip((True, False), Pipe(), strict=True):
            ours, theirs = Pipe()
            with theirs, between:
                fds = [theirs.fileno(), between.fileno()]
                command = [python, transfer_ends.__file__, *map(str, fds)]
                process = stack.enter_context(subprocess.Popen(command, pass_fds=fds, stdout=sys.stderr))
            self._pipes.append(stack.enter_context(ours))
            stack.callback(process.kill)
            ours.send((driver, options, work.fragment_bytes, work.num_pages, sender))

    def transfer(self, num_pages, pages_known):
        """The seconds that it took."""
        is_told, _ = self._ask((num_pages, pages_known))
        (send_start, sent), (receive_start, received) = self._ask(time.monotonic() + LEAD_S)
        self._ask(None)
        return (received if is_told else sent) - min(send_start, receive_start)

    def finish(self):
        self._ask(None)

    def _ask(self, message):
        try:
            for pipe in self._pipes:
                pipe.send(message)
            if all(pipe.poll(PATIENCE_S) for pipe in self._pipes):
                return [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            pass
        sys.exit(f"{self._name} failed or hung")


def measure(names, size_kib, num_rounds):
    size = size_kib << 10
    work = Workload(size, TOTAL_BYTES // (NUM_PLANES * size))
    sources, destinations = (work.rows(sender, work.num_pages) * size for sender in (True, False))
    for offsets in (sources, destinations):  # in no order, and on neither side, could two be joined
        ordered = np.sort(offsets)
        num_fragments = len(CopyPlan(ordered, ordered, np.full_like(ordered, size)).merged().length)
        assert num_fragments == TOTAL_BYTES // size, num_fragments

    with ExitStack() as stack:
        pairs = {name: Pair(name, work, stack) for name in names}

        def take_turns(num_pages, count, pages_known=False):
            seconds = {name: [] for name in names}
            order = np.random.default_rng(0)
            for _ in range(count + 1):
                for name in order.permutation(names):
                    seconds[name].append(pairs[name].transfer(num_pages, pages_known))
            return {name: samples[1:] for name, samples in seconds.items()}  # the first connects and warms up

        result = {"fragment_kib": size_kib, "fragments": num_fragments}
        result["bulk_s"] = take_turns(work.num_pages, num_rounds)
        result["load"] = os.getloadavg()[0]
        result["page_s"] = take_turns(1, num_rounds * PAGE_ROUNDS_PER_ROUND)
        result["ready_page_s"] = take_turns(1, num_rounds * PAGE_ROUNDS_PER_ROUND, pages_known=True)
        for pair in pairs.values():
            pair.finish()
    return result


def judge(result):
    """A ratio is the median of the ratios within each round, against the rival with the best median."""
    bulk = result["bulk_s"]
    for ours, target, rivals, sizes in TARGETS:
        if result["fragment_kib"] in sizes and bulk.keys() >= {ours, *rivals}:
            rival = min(rivals, key=lambda name: median(bulk[name]))
            ratio = median(theirs / mine for theirs, mine in zip(bulk[rival], bulk[ours], strict=True))
            yield {"contender": ours, "rival": rival, "ratio": ratio, "target": target, "met": ratio >= target}


def show(result):
    size_kib = result["fragment_kib"]
    print(f"\n{result['fragments']} fragments of {size_kib} KiB; load {result['load']:.1f} on {os.cpu_count()} CPUs")
    print(f"  {'':44}one page of {size_kib * NUM_PLANES} KiB, µs (90th percentile)")
    print(f"  {'':18}{'GB/s (slowest-fastest)':26}{'from the request':20}from KV ready")
    for name, seconds in result["bulk_s"].items():
        slowest, usual, fastest = TOTAL_BYTES / 1e9 / np.percentile(seconds, [100, 50, 0])
        whole, ready = (
            "{:5.0f} ({:.0f})".format(*1e6 * np.percentile(result[figure][name], [50, 90]))
            for figure in ("page_s", "ready_page_s")
        )
        print(f"  {name:18}{f'{usual:5.2f} ({slowest:.2f}-{fastest:.2f})':26}{whole:20}{ready}")
    for t in result["targets"]:
        verdict = "met" if t["met"] else "MISSED"
        print(f"  {t['contender']} is {t['ratio']:.2f}x {t['rival']}: target {t['target']:g}x {verdict}", flush=True)


def rerun_in_private_network():
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    env = {**os.environ, "PATH": os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"}
    try:
        subprocess.run([*command, "true"], check=True, env=env)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"no private network namespace: it needs util-linux, iproute2, and root or user namespaces ({error})")
    os.execvpe(command[0], [*command, sys.executable, *sys.argv, "--isolated"], env)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=ON_HOST, metavar="CONTENDER")
    parser.add_argument("--sizes", nargs="+", type=int, choices=SHAPES, default=SHAPES, help="of a fragment, in KiB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="print every sample, as one object")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = [name for name in CONTENDERS if name in args.only]
    if not args.isolated and any(map(is_peer, names)):
        subprocess.run([ROOT / "scripts/make-env", "transfer", PEERS], check=True, stdout=sys.stderr)
        rerun_in_private_network()
    results = []
    for size_kib in args.sizes:
        results.append(result := measure(names, size_kib, args.rounds))
        result["targets"] = list(judge(result))
        if not args.json:
            show(result)
    if args.json:
        print(json.dumps({"cpus": os.cpu_count(), "results": results}))


if __name__ == "__main__":
    main()
