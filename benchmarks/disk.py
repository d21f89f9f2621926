"""Reads from the disk tier, with checksums, as a share of a plain sequential read of the same bytes. Both are cold.

    python benchmarks/disk.py [--folder PATH] [--mib 256] [--repeats 7] [--cuda]

Both read the tier's own data file into the same host pool, and take turns. The tier fills the pool's pages in a
random order. "Shuffled" also asks for them in a random order. "Sparse" asks for a random 32nd of them, so that hardly
any are neighbours: the worst that eviction can leave.
Cold means that mincore finds none of the file in this kernel's page cache. A hypervisor or drive may still cache it.
"""

import argparse
import ctypes
import mmap
import os
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial

import numpy as np

from hicache import DiskTier
from hicache.store import page_keys
from kvcache import Component, Geometry, HostDevice, Layout, Pool

SIZES_KIB = (4, 32, 256, 2048, 8192)
PLAIN_READ_BYTES = 2 << 20
ORDERS = ("in order", "shuffled", "sparse")
SPARSE = 32
TARGET = 0.8


def make_cold(fd):
    os.fsync(fd)
    for _ in range(10):  # the last read's read-ahead may still be landing
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        mapped = np.frombuffer(mmap.mmap(fd, 0, prot=mmap.PROT_READ), np.uint8)
        resident = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        if ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), resident.ctypes):
            raise SystemExit("mincore failed, so nothing shows that the reads are cold")
        if not (resident & 1).any():
            return
    raise SystemExit("the file stays in memory, as on a tmpfs: pass --folder with a folder on a disk")


def plain_read(file, memory):
    file.seek(0)
    for start in range(0, len(memory), PLAIN_READ_BYTES):
        part = memory[start : start + PLAIN_READ_BYTES]
        if file.readinto(part) != len(part):
            raise SystemExit("the plain read was short")
    return len(memory)


def tier_read(tier, keys, pages, page_bytes):
    if (result := tier.read(keys, pages)) != (len(keys), None):
        raise SystemExit(f"the tier missed: {result}")
    return len(keys) * page_bytes


def measure(device, parent, page_bytes, total_bytes, repeats):
    """Each kind of read's rate in each repeat, in GB/s."""
    count, rng = max(total_bytes // page_bytes, 1), np.random.default_rng(0)
    geometry = Geometry(Layout(1, (Component("kv", 1, page_bytes, "uint8"),)), count, 1, page_first=True)
    pool = Pool(geometry, device.allocate_host(geometry), device)
    memory = pool.memory.array[page_bytes:]
    memory[:] = np.frombuffer(rng.bytes(len(memory)), np.uint8)
    keys = page_keys(b"", [b"%d" % n for n in range(count)])
    pages = rng.permutation(count).astype(np.int32) + 1
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        closing(DiskTier(folder, 2 * len(pool.memory.array))) as tier,
    ):
        tier.open(pool, "benchmark")
        tier.write(keys, pages)
        with open(tier.folder / "pages", "rb", buffering=0) as file:
            shuffled, few = [keys[n] for n in rng.permutation(count)], max(count // SPARSE, 1)
            reads = {
                "plain": partial(plain_read, file, memory),
                "in order": partial(tier_read, tier, keys, pages, page_bytes),
                "shuffled": partial(tier_read, tier, shuffled, pages, page_bytes),
                "sparse": partial(tier_read, tier, shuffled[:few], pages[:few], page_bytes),
            }
            rates = {name: [] for name in reads}
            for _ in range(repeats):
                for name in rng.permutation(list(reads)):
                    make_cold(file.fileno())
                    start = time.perf_counter()
                    rates[name].append(reads[name]() / (time.perf_counter() - start) / 1e9)
    return rates


def share(rates, name):
    ratios = [ours / plain for ours, plain in zip(rates[name], rates["plain"], strict=True)]
    return f"{statistics.median(ratios):.0%} ({min(ratios):.0%}-{max(ratios):.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where to put the temporary store (default: the system's temporary folder)")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cuda", action="store_true", help="read into a pinned pool of the CUDA device")
    args = parser.parse_args()
    if args.mib < 1 or args.repeats < 1:
        parser.error("--mib and --repeats must be at least 1")
    if args.cuda:
        from kvcache.cuda.device import CudaDevice as Device
    else:
        Device = HostDevice
    print(f"{args.mib} MiB, median (range) of {args.repeats} paired runs; the target in order is {TARGET:.0%}")
    print(f"{'page KiB':>8} {'plain GB/s':>11} {'tier GB/s':>10} " + " ".join(f"{name:>18}" for name in ORDERS))
    with closing(Device()) as device:
        for kib in SIZES_KIB:
            rates = measure(device, args.folder, kib << 10, args.mib << 20, args.repeats)
            plain, tier = (statistics.median(rates[name]) for name in ("plain", "in order"))
            print(f"{kib:>8} {plain:>11.2f} {tier:>10.2f} " + " ".join(f"{share(rates, name):>18}" for name in ORDERS))


if __name__ == "__main__":
    main()
