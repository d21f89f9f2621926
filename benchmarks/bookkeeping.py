"""Times KVCache's bookkeeping, with real pending fences and the cost of noticing them.

python benchmarks/bookkeeping.py
"""

import gc
import itertools
import time

import numpy as np

from kvcache import Fence, KVCache
from stress.agents import coding_agents

BATCH = 256


def agent_prompts():
    """Sixteen conversations take turns."""
    conversations = iter(coding_agents(1 << 20, seed=0).conversations)
    live = [iter(()) for _ in range(16)]
    for n in itertools.cycle(range(len(live))):
        if (request := next(live[n], None)) is None:
            live[n] = iter(next(conversations))
        else:
            yield request.tokens()


def chat_prompts():
    rng = np.random.default_rng(0)
    system = rng.integers(150_000, size=256)
    while True:
        yield np.concatenate([system, rng.integers(150_000, size=rng.integers(700, 836))])


def time_requests(cache, prompts, count):
    """Each request's fence is still pending at its release, and succeeds during the next request."""
    samples, previous = [], Fence()
    for prompt in itertools.islice(prompts, count):
        start = time.perf_counter()
        seq, done = cache.acquire(prompt), Fence()
        previous.succeed()
        seq.commit(len(seq), after=done)
        seq.release(after=done)
        samples.append(time.perf_counter() - start)
        previous = done
    previous.succeed()
    return samples[count // 2 :]  # once the pool is full, so that every request evicts


def time_steps(cache, prompts):
    time_requests(cache, prompts, 1000)
    seqs, samples = [cache.acquire(next(prompts)) for _ in range(BATCH)], []
    for token in range(512):
        tokens = np.full(BATCH, token)
        start = time.perf_counter()
        cache.step(seqs, tokens)
        samples.append(time.perf_counter() - start)
    return samples


def main():
    gc.freeze()
    print(f"{'work':32}{'page':>6}{'median µs':>12}{'p99 µs':>10}")
    for page_size in (64, 16):
        large, small = (1 << 21) // page_size, (1 << 19) // page_size
        for name, samples in {
            "40k-120k agent request": time_requests(KVCache(large, page_size), agent_prompts(), 1000),
            "1k chat request": time_requests(KVCache(small, page_size), chat_prompts(), 4000),
            f"decode step, {BATCH} requests": time_steps(KVCache(small, page_size), chat_prompts()),
        }.items():
            median, p99 = np.percentile(samples, [50, 99]) * 1e6
            print(f"{name:32}{page_size:6}{median:12.1f}{p99:10.1f}")


if __name__ == "__main__":
    main()
