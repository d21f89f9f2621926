"""The Python time for each RDMA work request, and the line rate that one thread could feed at that cost.

    python benchmarks/rdma_posting.py                       # natively; with no device, only the first table
    scripts/rdma-guest python benchmarks/rdma_posting.py    # emulated, so far slower than any real machine

The first table runs the link's own striping and posting code on real pyverbs requests, with the driver's
post and poll calls left out. It is an upper bound on the rate, and not a measured transfer.
The second sends between two links in this process, and counts the CPU time of the sender's thread.
"""

import argparse
import statistics
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from kvcache import CopyPlan, Unavailable
from kvcache.host import HostMemory
from transport.links.rdma import RdmaLink, find_ports, verbs
from transport.links.rdma.posting import Chain, Poster, stripe
from transport.links.rdma.queue_pair import SEND_DEPTH

SIZES_KIB = (4, 32, 128)
NUM_RAILS = 2
BASE = 0x7F00_0000_0000


class NoDevice:
    """A queue that completes at once. It also stands before the real chain, to learn what to complete."""

    depth = SEND_DEPTH

    def __init__(self, chain):
        from pyverbs.cq import WC

        self._completion, self._chain, self._pending = WC, chain, []

    def writes(self, src, dst, length, key, serial):
        self._pending.append(serial)
        return self._chain.writes(src, dst, length, key, serial)

    def post(self, first):
        pass

    def poll(self):
        serials, self._pending = self._pending, []
        return [self._completion(wr_id=serial) for serial in serials]


def scattered(num_fragments, fragment_bytes):
    rng = np.random.default_rng(0)
    src, dst = (rng.permutation(num_fragments) * fragment_bytes for _ in range(2))
    return CopyPlan(src, dst, np.full(num_fragments, fragment_bytes))


def python_ns(plan, repeats):
    """The time for each request, in each repeat."""
    queues = [NoDevice(Chain(local_key=1)) for _ in range(NUM_RAILS)]
    for _ in range(repeats):
        posters = [Poster(queue, queue, BASE, BASE, key=1, max_bytes=1 << 30) for queue in queues]
        start = time.thread_time_ns()
        for poster, part in zip(posters, stripe(plan, NUM_RAILS), strict=False):
            poster.add_writes(part)
            while poster.post() | poster.reap():
                pass
        yield (time.thread_time_ns() - start) / sum(poster.num_completed for poster in posters)


def transfer(plan):
    """The sending thread's CPU time and the time that passed, in seconds."""
    source, target = HostMemory(plan.num_bytes), HostMemory(plan.num_bytes)
    source.array[:] = 1
    with closing(RdmaLink(source)) as sender:
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "kvfence-rdma")
        clock = time.pthread_getcpuclockid(thread.ident)
        with closing(RdmaLink(target)) as receiver:
            outbound = sender.connect(receiver.describe())
            window = receiver.accept(outbound.description).open(lambda: (plan.dst, plan.length))
            window.answer(outbound.dial(window.ticket))
            writer = outbound.open(window.ticket)
            start = time.clock_gettime(clock), time.perf_counter()
            (written := writer.write(plan)).wait()
            times = time.clock_gettime(clock) - start[0], time.perf_counter() - start[1]
    if written.failed or not target.array.all():
        raise SystemExit(f"the transfer did not deliver its bytes: {written.error}")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fragments", type=int, default=16384, help="in each plan of the first table")
    parser.add_argument("--repeats", type=int, default=51)
    parser.add_argument("--transfer-mib", type=int, default=16, help="in each transfer of the second table")
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("every count must be at least 1")
    try:
        verbs.load()
    except Unavailable as error:
        parser.exit(2, f"{error}\n")
    where = "EMULATED GUEST" if Path("/sys/class/infiniband/rxe_kvsend0").exists() else "native"

    print(f"Python only, no post or poll call ({where}): {args.fragments} fragments, {args.repeats} repeats")
    print("fragment   ns a request: median (min-max)   could feed")
    for kib in SIZES_KIB:
        times = list(python_ns(scattered(args.fragments, kib << 10), args.repeats))
        median = statistics.median(times)
        spread = f"{median:.0f} ({min(times):.0f}-{max(times):.0f})"
        print(f"{kib:4} KiB   {spread:>30}   {(kib << 10) * 8 / median:.0f} Gbit/s")

    if not (ports := find_ports()):
        print("\nThere is no RDMA device here, so nothing was posted.")
        return
    print(f"\nPosted and delivered ({where}): {args.transfer_mib} MiB once, on {', '.join(p.device for p in ports)}")
    print("Thread time includes polling, and on Soft-RoCE the work of the NIC.")
    print("fragment   thread ns a request   delivered")
    for kib in SIZES_KIB:
        plan = scattered((args.transfer_mib << 10) // kib, kib << 10)
        cpu_s, wall_s = transfer(plan)
        print(f"{kib:4} KiB   {cpu_s * 1e9 / len(plan.length):19.0f}   {plan.num_bytes * 8 / wall_s / 1e9:.2f} Gbit/s")


if __name__ == "__main__":
    main()
