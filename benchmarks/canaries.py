"""The share of single-page corruptions of the canaries' own pages that they catch, and their false alarms.

    python benchmarks/canaries.py [--model NAME] [--dtype fp32] [--device cpu] [--trials 24] [--clean 100] [--seed 0]

A prefill and a decode worker, both with host and disk tiers, record a reference. Each trial then sends one canary
down one path that reuses or moves KV, and damages one random page after it has arrived and before it is read.
Clean probes take all five paths, in between the trials and among other requests.
"""

import argparse
import itertools
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import torch

from hicache import DiskTier, HostTier
from kvfence.canary import PATHS, CanaryReference
from kvfence.reference import (
    DEFAULT_MODEL,
    Cluster,
    ClusterProber,
    DecodeServer,
    Engine,
    EngineProber,
    Model,
    PrefillServer,
    default_canaries,
)

TARGET = 0.99
OTHER = "Please list the planets of the solar system in order, with one surprising fact about each of them. " * 4
# Which of a page's planes and tokens are hit, and what they become.
KINDS = {
    "another request's page": ("all", "other"),
    "zeros": ("all", "zeros"),
    "random bytes": ("all", "noise"),
    "torn: half is another request's": ("half", "other"),
    "one token is another request's": ("token", "other"),
    "one layer is another request's": ("layer", "other"),
    "one layer's K or V is zeros": ("plane", "zeros"),
    "one token of one layer's K or V is another request's": ("row", "other"),
    "one flipped bit": ("value", "bit"),
}


def donor_pages(model, num_pages):
    """Another request's KV, by plane. Its first token differs from the canaries', so all of it does."""
    with Engine(model, num_pages=num_pages + 1) as engine:
        (generation,) = engine.start([model.tokenizer.encode(OTHER)[: num_pages * engine.cache.page_size]], 1)
        pages = generation.seq.pages.tolist()
        return {(n, part.name): engine.cache.tensor(n, part.name)[pages] for n, part in engine.layout.planes}


def damage(cache, seq, place, kind, donor, rng):
    """Returns whether any byte changed."""
    where, what = KINDS[kind]
    layer, name = rng.choice(list(donor))
    planes = {"layer": [(layer, "k"), (layer, "v")]} | dict.fromkeys(("plane", "row", "value"), ((layer, name),))
    token, changed = rng.randrange(cache.page_size), False
    rows = {"half": slice(cache.page_size // 2, None), "token": token, "row": token}.get(where, slice(None))
    for plane in planes.get(where, donor):
        page = cache.tensor(*plane)[int(seq.pages[place])]
        raw = page.view(torch.uint8).view(-1)
        before = raw.clone()
        if what == "bit":
            raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
        elif what == "noise":
            raw.random_(256)
        else:
            page[rows] = donor[plane][place][rows] if what == "other" else 0
        changed |= not torch.equal(raw, before)
    return changed


def damaged_probe(reference, prober, path, kind, donor, rng):
    """The result, or None if the damage happened to change nothing."""
    score, changed = EngineProber.score, []

    def damage_and_score(self, seq, start, tokens, num_scored):
        place = rng.randrange(start // self._cache.page_size)
        changed.append(damage(self._cache, seq, place, kind, donor, rng))
        return score(self, seq, start, tokens, num_scored)

    with mock.patch.object(EngineProber, "score", damage_and_score):
        result = probe(reference, prober, path)
    prober.forget(reference.answers[0][0], path)  # damage that was missed must not add to the next trial's
    return result if changed == [True] else None


def probe(reference, prober, path):
    (result,) = reference.check(prober, [path]).results
    if result.outcome not in ("passed", "deviated"):
        raise SystemExit(f"a probe of the {path} path was not scored: {result.outcome}")
    return result


def measure(cluster, model, options):
    rng, prober, canaries = (
        random.Random(options.seed),
        ClusterProber(cluster, "d", "p", evict=True),
        default_canaries(model),
    )
    whole = CanaryReference.record(prober, canaries, max_tolerance=float("inf"))
    singles = [CanaryReference(whole.setup, whole.tolerance, [answer]) for answer in whole.answers]
    donor, damaged, clean = donor_pages(model, len(canaries[0].prompt) // 16), defaultdict(list), []
    paths = {kind: itertools.cycle(PATHS[1:]) for kind in KINDS} | {None: itertools.cycle(PATHS)}
    plan = [*KINDS] * options.trials + [None] * options.clean
    rng.shuffle(plan)
    for kind in plan:
        path, result = next(paths[kind]), None
        if kind is None:
            if rng.random() < 0.2:
                cluster.submit([rng.randrange(model.vocab_size) for _ in range(20)], 2)
            clean.append(probe(rng.choice(singles), prober, path))
            continue
        while result is None:
            result = damaged_probe(rng.choice(singles), prober, path, kind, donor, rng)
        damaged[kind].append(result)
    return whole.tolerance, damaged, clean


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--trials", type=int, default=24, help="for each kind of damage")
    parser.add_argument("--clean", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.trials, options.clean) < 1:
        parser.error("--trials and --clean must be at least 1")
    torch.manual_seed(options.seed)
    model = Model(options.model, dtype=options.dtype, device=options.device)
    with tempfile.TemporaryDirectory(prefix="kvfence-") as folder:

        def engine(name):
            return Engine(model, num_pages=64, tier=HostTier(128, below=[DiskTier(Path(folder, name), 1 << 29)]))

        with Cluster({"p": PrefillServer(engine("p")), "d": DecodeServer(engine("d"))}) as cluster:
            tolerance, damaged, clean = measure(cluster, model, options)

    print(f"{model.name}, {options.dtype} on {options.device}; tolerance {tolerance:.2g}\n")
    print("| Damage to one page | Caught | Smallest deviation |\n|---|---|---|")
    caught = Counter({kind: sum(result.outcome == "deviated" for result in damaged[kind]) for kind in KINDS})
    for kind in KINDS:
        print(f"| {kind} | {caught[kind]} of {options.trials} | {min(r.deviation for r in damaged[kind]):.2g} |")
    for title, kinds in (("All kinds", list(KINDS)), ("Without the flipped bits", list(KINDS)[:-1])):
        count, total = sum(caught[kind] for kind in kinds), len(kinds) * options.trials
        verdict = "met" if count >= TARGET * total else "missed"
        print(f"\n{title}: {count} of {total} ({count / total:.1%}); the target of {TARGET:.0%} is {verdict}.", end="")
    alarms, largest = sum(result.outcome == "deviated" for result in clean), max(result.deviation for result in clean)
    print(f"\nFalse alarms: {alarms} of {len(clean)} clean probes, whose largest deviation was {largest:.2g}.")


if __name__ == "__main__":
    main()
