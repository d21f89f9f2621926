"""Prefill is killed or frozen while its bytes are landing, on each real link, through the public workers."""

import itertools
import signal
from contextlib import ExitStack, closing

import numpy as np
import pytest

from kvcache.host import HostDevice
from kvfence import DecodeWorker, Timeouts
from tests.kvfence.prefill_process import (
    NUM_LAYERS,
    PrefillProcess,
    Setup,
    fill,
    fraction_filled,
    planes,
    prompt,
    seed_of,
    until,
)
from tests.rdma import rails

# A transfer has to be more than a stopped sender can leave behind it: 32 MiB is more than TCP's buffers hold,
# and 16,384 fragments are more than two rails' send queues do.
VICTIM_PAGES = 1024
BYSTANDER_PAGES = 32
SETUPS = {
    "shm": Setup("shm", 2048, Timeouts(abort_s=0.02, check_s=0.1)),
    "tcp": Setup("tcp", 2048, Timeouts(abort_s=0.02, check_s=0.1)),
    "rdma": Setup("rdma", 128, Timeouts(abort_s=0.02, retry_s=0.5, check_s=2, stall_s=300)),
}
SPARE_TRIES = 20


class Cluster:
    """A decode worker, a prefill process that comes to harm, and another whose transfer is open throughout."""

    def __init__(self, setup, stack):
        self.link, self._setup, self._stack = setup.link, setup, stack
        self._seeds = itertools.count(1)
        self.cache = setup.cache(VICTIM_PAGES + BYSTANDER_PAGES, stack.enter_context(HostDevice()))
        self._scatter_free_pages()
        self.decode = DecodeWorker(self.cache, setup.network(rails.RECEIVER), timeouts=setup.timeouts)
        stack.enter_context(self.decode)
        self.bystander, self.victim = self._start(BYSTANDER_PAGES), self._start(VICTIM_PAGES)

    def wait(self, condition, what, wait_s=0.002):
        until(condition, what, lambda: self.decode.poll(wait_s))

    def start_transfers(self):
        """Returns as soon as the victim's first bytes are seen."""
        self._other = self._request(self.bystander, BYSTANDER_PAGES)
        self.request = self._request(self.victim, VICTIM_PAGES)
        self._pages, seed = self.request.transfer.pages, int(self.request.request_id)
        first_page = planes(self.cache)[0][self._pages[0]]
        self.bystander.tell("send", range(NUM_LAYERS // 2))
        self.victim.tell("finish")
        self.wait(lambda: seed_of(first_page[0]) == seed, "the first bytes land", wait_s=0)

    def abort(self):
        self.bystander.tell("send", range(NUM_LAYERS - 1))
        self.request.abort()

    def fraction_landed(self):
        return fraction_filled(self.cache, self._pages, int(self.request.request_id))

    def refill(self):
        """Give the victim's pages to a new request as soon as the cache will. Returns how much had landed in them."""
        self.wait(lambda: not self.cache.stats().draining, "the pages come back")
        landed = self.fraction_landed()
        self._heir_seed = next(self._seeds)
        self._heir = self.cache.acquire(prompt(self._heir_seed, VICTIM_PAGES))
        assert set(self._heir.pages.tolist()) == set(self._pages.tolist())
        fill(self.cache, self._heir.pages, self._heir_seed)
        return landed

    def finish_bystander(self):
        assert not self._other.ready
        self._complete(self.bystander, self._other)

    def await_victim(self):
        self.wait(lambda: self.victim.ask("is_idle"), "the resumed process has stopped writing")

    def replace_victim(self):
        self.wait(lambda: self.victim.exitcode is not None, "the killed process has gone")
        assert self.victim.exitcode == -signal.SIGKILL
        self.victim.close()
        self.victim = self._start(VICTIM_PAGES)

    def verify(self):
        """The resumed or restarted victim serves one more request first, which goes behind anything left on its way."""
        self._check_and_release(self._other)
        self._complete(self.victim, later := self._request(self.victim, BYSTANDER_PAGES))
        self._check_and_release(later)
        assert fraction_filled(self.cache, self._heir.pages, self._heir_seed) == 1, "a late write corrupted the pages"
        self._heir.release()
        assert self.cache.stats().free == self.cache.num_pages
        assert self.decode.stats().open == 0

    def _start(self, num_pages):
        return self._stack.enter_context(closing(PrefillProcess(self._setup, num_pages, rails.SENDER)))

    def _scatter_free_pages(self):
        seqs = [self.cache.acquire([0]) for _ in range(self.cache.num_pages)]
        for n in np.random.default_rng(0).permutation(len(seqs)):
            seqs[n].release()

    def _request(self, prefill, num_pages):
        seed = next(self._seeds)
        prefill.ask("compute", seed, num_pages)
        return self.decode.receive(str(seed), prompt(seed, num_pages), prefill.address)

    def _complete(self, prefill, request):
        prefill.tell("finish")
        self.wait(lambda: request.ready or request.error, "an unharmed transfer ends")
        assert request.error is None
        self.wait(lambda: prefill.ask("is_idle"), "the sender's pages come back")

    def _check_and_release(self, request):
        assert fraction_filled(self.cache, request.seq.pages, int(request.request_id)) == 1
        self.cache.discard(request.seq)
        request.seq.release()


def kill(cluster):
    cluster.victim.kill()
    cluster.abort()
    landed = cluster.refill()
    cluster.finish_bystander()
    cluster.replace_victim()
    return landed


def kill_without_abort(cluster):
    """The decode worker finds out by itself. RDMA gives it no sign, so there it takes the request's timeout."""
    cluster.victim.kill()
    cluster.wait(lambda: cluster.request.ready or cluster.request.error, "the decode worker notices")
    if cluster.request.ready:
        assert cluster.fraction_landed() == 1
        cluster.request.abort()
    landed = cluster.refill()
    cluster.finish_bystander()
    cluster.replace_victim()
    return landed


def freeze(cluster):
    if cluster.link == "shm":
        landed = freeze_past_the_deadline(cluster)
        cluster.victim.resume()
        cluster.refill()
    else:
        cluster.victim.freeze()
        cluster.abort()
        landed = cluster.refill()
        cluster.finish_bystander()
        assert cluster.victim.is_frozen()
        cluster.victim.resume()
    cluster.await_victim()
    return landed


def freeze_then_kill(cluster):
    landed = freeze_past_the_deadline(cluster)
    cluster.victim.kill()
    cluster.refill()
    cluster.replace_victim()
    return landed


def freeze_past_the_deadline(cluster):
    """Shared memory cannot be revoked, so a frozen writer's pages go on draining."""
    cluster.victim.freeze()
    landed, revocations = cluster.fraction_landed(), cluster.decode.stats().revocations
    cluster.abort()
    cluster.wait(
        lambda: cluster.decode.stats().revocations > revocations or cluster.request.fence.stopped, "the deadline passes"
    )
    cluster.finish_bystander()
    assert cluster.victim.is_frozen()
    if landed < 1:
        assert cluster.cache.stats().draining == VICTIM_PAGES, "pages came back from a writer that can still write"
    return landed


def cases():
    faults = {
        "shm": (kill, freeze, kill_without_abort, freeze_then_kill),
        "tcp": (kill, freeze, kill_without_abort),
        "rdma": (kill, freeze),
    }
    for link in SETUPS:
        short, full, marks = (2, 20, [pytest.mark.rdma]) if link == "rdma" else (5, 100, [])
        for fault in faults[link]:
            yield pytest.param(link, fault, short, marks=marks)
            yield pytest.param(link, fault, full, marks=[*marks, pytest.mark.slow, pytest.mark.timeout(1500)])


@pytest.mark.parametrize(("link", "fault", "num_trials"), list(cases()))
def test_a_fault_in_mid_transfer_corrupts_nothing_and_leaks_nothing(link, fault, num_trials):
    partial, num_tries = [], 0
    with ExitStack() as stack:
        cluster = Cluster(SETUPS[link], stack)
        while len(partial) < num_trials:
            num_tries += 1
            assert num_tries <= 4 * num_trials + SPARE_TRIES, f"only {len(partial)} transfers were cut short"
            cluster.start_transfers()
            landed = fault(cluster)
            cluster.verify()
            assert landed > 0
            if landed < 1:  # a fault that came too late is checked like any other, but does not count
                assert not cluster.request.ready
                partial.append(landed)
    print(
        f"{link} {fault.__name__}: {num_trials} of {num_tries} cut short, at {min(partial):.0%} to {max(partial):.0%}"
    )
