"""The vLLM connector on real CPU servers: time to first token from the tiers, and its cost when nothing hits.

    build/envs/vllm-cpu/bin/python -m benchmarks.vllm_connector [--tokens 512 2048] [--repeats 3] [--rounds 4]

A server with no connector and one with host and disk tiers take turns, on the same prompts of random tokens. Between
storing and loading, the second server is restarted and its file is dropped from the kernel's page cache. Each load is
checked against vLLM's counts. Those prompts fill the tiers, so the rounds with no hits evict, as in a server that has
run for a while. Times are the client's, over HTTP. The default run takes about 4 minutes on 2 cores.
"""

import argparse
import functools
import json
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.disk import make_cold
from tests.engines.vllm.servers import BLOCK_SIZE, Server, connector

CLOCKS = "KVFENCE_BENCHMARK_CLOCKS"
THREADS = {"rank's thread": "kvfence-rank", "copies to host": "kvfence-write-back", "disk": "kvfence-disk"}
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # of SmolLM2-135M in float32
WARM_UP_TOKENS = 256
WORKLOADS = {"one request, 512 in, 1 out": (1, 512, 1), "8 at once, 64 in, 16 out": (8, 64, 16)}


@functools.cache
def __getattr__(name):
    """In the server: the connector, with a clock around every call. A reset only writes the clocks to a file."""
    if name != "TimedConnector":
        raise AttributeError(name)
    from kvfence.vllm import KVFenceConnector

    spent = {"calls": 0.0, "steps": 0}

    def timed(method):
        def call(*arguments, **options):
            start = time.thread_time()
            result = method(*arguments, **options)
            spent["calls"] += time.thread_time() - start
            spent["steps"] += method.__name__ == "build_connector_meta"
            return result

        return call

    def reset_cache(self):
        found = Counter(spent, engine=time.thread_time())  # with one rank, the scheduler and the model share a thread
        for thread in threading.enumerate():
            for part, prefix in THREADS.items():
                if thread.name.startswith(prefix):
                    found[part] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        Path(os.environ[CLOCKS]).write_text(json.dumps(found))

    methods = {key: timed(value) for key, value in vars(KVFenceConnector).items() if callable(value) and key[0] != "_"}
    return type(name, (KVFenceConnector,), methods | {"reset_cache": reset_cache})


def start_ours(folder, prompts):
    """Its disk holds the prompts and both warm-ups. A prefetch may fill only half of the host tier at a time."""
    host_tokens, disk_tokens = 2 * max(map(len, prompts)), sum(map(len, prompts)) + 2 * WARM_UP_TOKENS + BLOCK_SIZE
    host_gib, disk_gib = ((tokens + BLOCK_SIZE) * TOKEN_BYTES / (1 << 30) for tokens in (host_tokens, disk_tokens))
    config = connector(host_gib=host_gib, disk=str(folder / "kv"), disk_gib=disk_gib, lookup_timeout_s=60)
    config |= {"kv_connector": "TimedConnector", "kv_connector_module_path": "benchmarks.vllm_connector"}
    return Server(folder / "ours.log", config, environment={CLOCKS: str(folder / "clocks")})


def warm_up(server):
    timed(server.ready(), [fresh(WARM_UP_TOKENS // 2) for _ in range(2)], 4)


def fresh(length):
    return random.choices(range(100, 40_000), k=length)


def timed(server, prompts, max_tokens=1):
    """The seconds until all are answered, and the texts."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        texts = list(clients.map(lambda prompt: server.text(prompt, max_tokens=max_tokens), prompts))
        return time.perf_counter() - start, texts


def clocks(server, folder):
    server.reset(tiers=True)
    return json.loads((folder / "clocks").read_text())


def no_hits(plain, ours, folder, rounds):
    num_loaded = ours.blocks("load")
    for name, (count, length, max_tokens) in WORKLOADS.items():
        before, seconds = clocks(ours, folder), {plain: [], ours: []}
        for turn in range(rounds):
            prompts = [fresh(length) for _ in range(count)]
            for server in (plain, ours) if turn % 2 else (ours, plain):
                seconds[server].append(timed(server, prompts, max_tokens)[0])
        used = {key: value - before[key] for key, value in clocks(ours, folder).items()}
        assert ours.blocks("load") == num_loaded
        low, median, high = statistics.quantiles([b / a - 1 for a, b in zip(*seconds.values(), strict=True)])
        print(
            f"{name}: {statistics.median(seconds[plain]) * 1e3:.0f} ms without the connector, {median:+.1%} with it "
            f"(quartiles {low:+.1%} to {high:+.1%}, {rounds} pairs)\n"
            f"  CPU time, as a share of the engine thread's {used['engine']:.1f} s in {used['steps']} steps: "
            + ", ".join(f"{part} {used[part] / used['engine']:.2%}" for part in ("calls", *THREADS))
        )


def first_tokens(plain, ours, prompts):
    seconds, num_same = {"recomputed": [], "disk": [], "host": []}, 0
    for prompt in prompts:
        texts = set()
        for path, server in [("recomputed", plain), ("disk", ours), ("host", ours)]:
            server.reset()
            before = server.metric("prompt_tokens_cached_by_source_total", source=path)
            elapsed_s, (text,) = timed(server, [prompt])
            loaded = server.metric("prompt_tokens_cached_by_source_total", source=path) - before
            assert loaded == (server is ours) * ((len(prompt) - 1) // BLOCK_SIZE * BLOCK_SIZE), (path, loaded)
            seconds[path].append(elapsed_s)
            texts.add(text)
        num_same += len(texts) == 1
    assert not ours.blocks("load", "failed")
    medians = ", ".join(f"{path} {statistics.median(each) * 1e3:.0f} ms" for path, each in seconds.items())
    print(f"first token of {len(prompts[0])}: {medians}; the same token on all paths for {num_same} of {len(prompts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args()
    if options.rounds < 2 or options.repeats < 1 or not all(2 * BLOCK_SIZE <= n < 2304 for n in options.tokens):
        parser.error(f"it needs 2 rounds, 1 repeat, and prompts of {2 * BLOCK_SIZE} to 2303 tokens")
    random.seed(0)
    groups = [[fresh(length) for _ in range(options.repeats)] for length in options.tokens]
    prompts = [prompt for group in groups for prompt in group]
    with tempfile.TemporaryDirectory(dir=options.folder) as name, Server((folder := Path(name)) / "plain.log") as plain:
        with start_ours(folder, prompts) as ours:
            warm_up(plain)
            warm_up(ours)
            for prompt in prompts:
                timed(ours, [prompt])
            ours.reset()
            ours.shut_down()
        with (folder / "kv" / "dp0-tp0" / "pages").open("rb") as pages:
            make_cold(pages.fileno())
        with start_ours(folder, prompts) as ours:
            warm_up(ours)
            for group in groups:
                first_tokens(plain, ours, group)
            no_hits(plain, ours, folder, options.rounds)


if __name__ == "__main__":
    main()
