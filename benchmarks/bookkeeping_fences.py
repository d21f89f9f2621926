"""What the fences cost on a run with no faults, against a cache with no fences, holds or polling.

    python benchmarks/bookkeeping_fences.py [--model NAME]

The two caches do the same work and take turns. Times are CPU time on the host device, with nothing overlapped.

With a model, end to end is all of the reference engine's work on one thread: prefill, decode, sampling and release.

With none, it is a serving loop's step, in which a 1k chat request joins a batch of 32 and another leaves. The forward
pass only writes the new tokens' KV and reads the batch's, at 1 KiB a token, so this is close to a worst case.
"""

import argparse
import gc
from collections import deque
from functools import cache as remembered
from time import process_time_ns
from unittest import mock

import numpy as np
import torch
from bookkeeping_streams import chats, tokens_of

from kvcache import HostDevice, KVCache, Layout
from kvfence.reference import DEFAULT_MODEL, Engine, Model

TARGET = 0.02
PAGE_SIZE = 64
NUM_PAGES = 2048
BATCH = 32
LAYOUT = Layout.mha(num_layers=4, num_kv_heads=1, head_dim=64, dtype="fp16")
MODEL_BATCH = 2
MODEL_TOKENS = 32  # of each prompt, and of each answer


class Unfenced(KVCache):
    """Safe only because these loops' work is over when their calls return."""

    array, tensor = remembered(KVCache.array), remembered(KVCache.tensor)

    def _noticer(self):
        return lambda: None

    def _after_compute(self, after):
        return None


class Event:
    """Has to be asked, as CUDA's do. It is pending until the next step."""

    done = False

    def query(self):
        return self.done


def serve(cache):
    """Gives the ns of each step's bookkeeping, and of all of it."""
    batch, tokens, event, fenced = deque(), np.arange(BATCH), Event(), not isinstance(cache, Unfenced)
    for prompt in map(tokens_of, chats(0)):
        start = process_time_ns()
        event.done, event = True, Event()
        after = event if fenced else None
        decoding = list(batch)
        batch.append(new := cache.acquire(prompt))
        slots = np.append(cache.step(decoding, tokens[: len(decoding)]), new.slots(new.cached_tokens, len(new)))
        table = cache.block_table(batch)
        planes = [cache.array(layer, component.name) for layer, component in LAYOUT.planes]
        if fenced:
            cache.ledger.hold(new.pages, until=event)  # as a send or a write-back does
        new.commit(after=after)
        if len(batch) > BATCH:
            batch[0].commit(after=after)
            batch.popleft().release(after=after)
        booked = process_time_ns()
        for plane in planes:
            plane.reshape(-1, plane.shape[-1])[slots] = 1
            plane.take(table, 0)
        yield booked - start, process_time_ns() - start


def generate(engine):
    """Gives the ns of each forward pass, with all the engine's work around it."""
    rng, running = np.random.default_rng(0), []
    while True:
        start = process_time_ns()
        if running:
            engine.step(running)
        else:
            running = engine.start(
                rng.integers(engine.model.vocab_size, size=(MODEL_BATCH, MODEL_TOKENS)), MODEL_TOKENS
            )
        for generation in running:
            if generation.done:
                engine.release(generation)
        running = [generation for generation in running if not generation.done]
        yield process_time_ns() - start


def in_turns(fenced, unfenced, num_warm, num_steps):
    """The µs of each side's steps. Each goes first every other time."""
    gc.freeze()
    steps = [
        [next(run) for run in (fenced, unfenced)[::order]][::order] for order in (1, -1) * ((num_warm + num_steps) // 2)
    ]
    return np.swapaxes(steps[num_warm:], 0, 1) / 1000


def report(title, fenced, unfenced):
    """The cost is the median over pairs of steps, with a 95% interval from their ranks."""
    costs, reach = 1 - unfenced / fenced, 0.98 / len(fenced) ** 0.5
    low, cost, high = np.quantile(costs, [0.5 - reach, 0.5, 0.5 + reach])
    verdict = "met" if high < TARGET else "MISSED" if low > TARGET else "undecided"
    print(f"{title}\n  median step: {np.median(fenced):.0f} µs fenced, {np.median(unfenced):.0f} µs unfenced")
    print(f"  throughput lost: {cost:.1%} (95% interval {low:.1%} to {high:.1%}); under {TARGET:.0%} {verdict}")


def without_a_model():
    with HostDevice() as device:
        caches = [kind(NUM_PAGES, PAGE_SIZE, layout=LAYOUT, device=device) for kind in (KVCache, Unfenced)]
        (booked, whole), (bare_booked, bare_whole) = (times.T for times in in_turns(*map(serve, caches), 200, 600))
    report("No model", whole, bare_whole)
    added = np.median(booked - bare_booked)
    print(f"  the fences add {added:.0f} µs to the bookkeeping: {TARGET:.0%} of {added / TARGET / 1000:.1f} ms")


def with_a_model(model):
    with Engine(model) as fenced, mock.patch("kvfence.reference.engine.KVCache", Unfenced), Engine(model) as unfenced:
        unfenced.confirm = lambda seq: None
        report(model.name, *in_turns(generate(fenced), generate(unfenced), 4, 200))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help="or a folder")
    name = parser.parse_args().model
    torch.set_num_threads(1)
    without_a_model()
    with_a_model(Model(name))
