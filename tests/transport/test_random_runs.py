"""Everything at once, from a seed. Then the faults stop: every request must end, and every page come back."""

import contextlib
import random
from collections import Counter

import pytest

from kvcache import Fence, OutOfPages, Shard
from tests.transport.cluster import LAYOUT, SimCluster, prompt
from transport import Timeouts

FAULTS = {"lost-message": 0.1, "late-message": 0.05, "repeated-message": 0.1, "congestion": 0.03, "send-error": 0.01}
TIMEOUTS = Timeouts(request_s=4, abort_s=0.3, check_s=0.4, stall_s=2, idle_s=1.5)


class Run:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sim = SimCluster(seed % 2 == 0, seed, FAULTS)
        self.sizes = {role: self.random.choice([1, 1, 2]) for role in ("prefill", "decode")}
        self.checksum = self.random.random() < 0.3
        self.ranks = {role: [self.start(role, rank) for rank in range(size)] for role, size in self.sizes.items()}
        self.requests, self.jobs, self.reads = [], [], []
        self.counts = Counter()

    def start(self, role, rank):
        options = {"checksum": self.checksum} if role == "decode" else {}
        layout = LAYOUT.shard(Shard(rank, self.sizes[role]))
        return getattr(self.sim, role)(f"{role}{rank}", layout=layout, num_pages=16, timeouts=TIMEOUTS, **options)

    def submit(self):
        request_id, tokens = self.random.choice("abc"), prompt(self.random.randrange(6), self.random.choice([3, 8, 14]))
        with contextlib.suppress(OutOfPages):
            for side in self.ranks["decode"]:
                self.requests.append((side, side.receive(request_id, tokens, *self.ranks["prefill"]), tokens))
            for side in self.ranks["prefill"]:
                job = side.worker.begin(request_id, tokens)
                self.jobs.append((side, job))
                for layer in range(LAYOUT.num_layers):
                    side.compute(job.seq, tokens, layer=layer)
                    if self.random.random() < 0.5:
                        job.send(layer=layer)
                computed = Fence()
                job.finish(after=computed)
                end = computed.fail if self.random.random() < 0.05 else computed.succeed
                self.sim.world.at(self.sim.world.now + self.random.choice([0, 0, 0.2]), end)

    def abort(self):
        if recent := self.requests[-3:] + self.jobs[-1:]:
            self.counts["abort-in-flight"] += bool(self.sim.world.writing)
            self.random.choice(recent)[1].abort()

    def stall(self):
        self.random.choice(self.sim.sides).node.stall(self.random.choice([0.1, 1, 3]))

    def restart(self):
        role = self.random.choice(list(self.ranks))
        rank = self.random.randrange(self.sizes[role])
        if self.random.random() < 0.5:
            self.sim.crash(self.ranks[role][rank])
        else:
            self.ranks[role][rank].worker.close()
        self.ranks[role][rank] = self.start(role, rank)

    def consume(self):
        for side, request, tokens in self.requests:
            if request.ready and not request.seq.released and not side.node.dead:
                self.reads.append(side.read(request.seq, tokens))
                request.seq.release()

    def play(self):
        sim = self.sim
        for act in self.random.choices([self.submit, self.abort, self.stall, self.restart], [14, 6, 1, 1], k=50):
            self.counts[act.__name__] += 1
            act()
            sim.run(self.random.choice([0.002, 0.02, 0.3, 0.3, 2]))
            self.consume()
        sim.world.faults.rates.clear()
        sim.until(lambda: all(each.fence.stopped for side, each, *_ in self.requests + self.jobs if not side.node.dead))
        sim.run(1)
        self.consume()
        sim.settle()
        assert all(all(verdicts) for verdicts in self.reads)
        for side in self.ranks["prefill"]:
            assert sorted(map(id, side.decided)) == sorted(id(job) for owner, job in self.jobs if owner is side)
        return self.counts + sim.world.faults.counts + Counter(planes_read=sum(map(len, self.reads)))


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 300), marks=pytest.mark.slow)], ids=["short", "long"]
)
def test_random_runs(seeds):
    counts = Counter()
    for seed in seeds:
        print("seed", seed)
        counts += Run(seed).play()
    assert all(counts[kind] for kind in [*FAULTS, "abort-in-flight", "stall", "restart", "planes_read"]), counts
