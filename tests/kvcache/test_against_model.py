"""KVCache against the reference model, through the public API, with fences stopping in any order.

The model says exactly which pages hit, which are evicted and what each count is. Beside it the machine keeps
what each page holds and which operations touch it, so the safety checks do not rest on the model's rules.
"""

from concurrent.futures import Future
from dataclasses import astuple, dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvcache import Fence, InvalidArgument, KVCache, OutOfPages, SequenceTooLong
from tests.kvcache.helpers import FakeEvent
from tests.kvcache.model import Model, Op, Request

picks = st.integers(0, 23)  # taken modulo the number of choices
few_tokens = st.lists(st.integers(0, 1), max_size=5)
afters = st.sampled_from([None, Fence, Fence, Future, FakeEvent])
rarely = st.sampled_from([False, False, False, True])
limits = st.sampled_from([None] * 8 + [0, 2, 3, 5])
extras = st.sampled_from([[]] * 6 + [[(1, 4, "a")], [(1, 4, "b")], [(4, 2, "a")], [(4, 1, "b"), (0, 1, "a")]])
namespaces = st.sampled_from(["", "", "", "other"])
with_sequences = precondition(lambda self: self.live)


@dataclass
class Work:
    op: Op
    fence: object
    touches: list
    writes: dict  # what each page holds if the operation succeeds


def pick(items, n):
    return items[n % len(items)]


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        num_pages=st.sampled_from([12, 6, 20]),
        size=st.sampled_from([2, 1, 3]),
        lookahead=st.integers(0, 1),
        auto_poll=st.booleans(),
    )
    def create(self, num_pages, size, lookahead, auto_poll):
        self.cache = KVCache(num_pages, size, key_lookahead=lookahead, auto_poll=auto_poll)
        self.model, self.size = Model(num_pages, size, lookahead), size
        self.live = {}  # the model's request for each sequence
        self.pending = []
        self.contents = {}
        self.prompts = [[0] * 7]
        self.probes = []  # a request for each prefix that has been committed
        self.views = []  # every table that a caller was given, and its values at the time
        self.unnoticed = False

    @rule(
        base=picks,
        cut=st.sampled_from([99, 99, 0, 2, 3, 5]),
        tail=few_tokens,
        namespace=namespaces,
        extra_keys=extras,
        upto=limits,
        max_cached=limits,
        copies=st.sampled_from([1, 1, 2, 3]),
    )
    def acquire(self, base, cut, tail, namespace, extra_keys, upto, max_cached, copies):
        tokens = pick(self.prompts, base)[:cut] + tail or [1]
        extra_keys = [extra for extra in extra_keys if extra[0] + extra[1] <= len(tokens)]
        for _ in range(copies):  # more than one computes the same pages at once
            self.admit(Request(list(tokens), namespace, extra_keys, self.model.epoch), upto, max_cached)

    def admit(self, req, upto, max_cached):
        model, options = self.model, {"extra_keys": req.extras, "max_cached": max_cached}
        hits, length = model.match(req, max_cached), len(req.tokens)
        req.reserved = max(length if upto is None else min(upto, length), len(hits) * self.size)
        seq = self.attempt(
            lambda: self.cache.acquire(req.tokens, req.namespace, allocate_upto=upto, **options),
            model.pages_for(req.reserved) - len(hits),
            length,
            hits,
        )
        if seq is not None:
            assert seq.cached_tokens == len(hits) * self.size
            for depth, page in enumerate(seq.pages[: len(hits)].tolist()):
                assert self.contents[page] == model.name(req, depth), "a hit holds something else"
            model.admit(req, hits)
            self.live[seq] = req
            self.take_new_pages([seq])

    @with_sequences
    @rule(members=st.lists(st.tuples(picks, st.integers(-1, 4)), max_size=3))
    def reserve(self, members):
        more = {pick(list(self.live), n): count for n, count in members}
        lengths = {seq: max(self.live[seq].reserved + count, 0) for seq, count in more.items()}
        new = [(seq, position) for seq, stop in lengths.items() for position in range(self.live[seq].reserved, stop)]
        slots = self.grow(lengths, lambda: self.cache.reserve(lengths, list(lengths.values())))
        if slots is not None:
            assert slots.tolist() == [self.slot(*place) for place in new]

    @with_sequences
    @rule(n=picks, tokens=few_tokens)
    def append(self, n, tokens):
        seq, req = pick(list(self.live.items()), n)
        if self.grow({seq: len(req.tokens) + len(tokens) if tokens else 0}, lambda: seq.append(tokens) or True):
            req.tokens += tokens

    @with_sequences
    @rule(members=st.lists(picks, min_size=1, max_size=3), tokens=few_tokens)
    def step(self, members, tokens):
        """Several steps with no look at the sequences between them, as in a decode loop."""
        batch = list({pick(list(self.live), n): None for n in members})
        for token in tokens:
            new = [(token + place) % 2 for place in range(len(batch))]
            lengths = {seq: len(self.live[seq].tokens) + 1 for seq in batch}
            slots = self.grow(lengths, lambda new=new: self.cache.step(batch, new))
            if slots is not None:
                assert slots.tolist() == [self.slot(seq, length - 1) for seq, length in lengths.items()]
                for seq, named in zip(batch, new, strict=True):
                    self.live[seq].tokens.append(named)

    @with_sequences
    @rule(n=picks, drop=st.integers(0, 6), after=afters)
    def truncate(self, n, drop, after):
        seq, req = pick(list(self.live.items()), n)
        length = max(len(req.tokens), req.reserved) - drop
        if length < self.model.shortest(req):
            with pytest.raises(InvalidArgument):
                seq.truncate(length)
            return
        work = self.start(after, req.pages[length // self.size :] if length < req.reserved else [])
        seq.truncate(length, after=work.fence)
        self.model.truncate(req, length, after and work.op)

    @with_sequences
    @rule(n=picks, short=st.sampled_from([0, 0, 0, 1, 2, 4]), after=afters)
    def commit(self, n, short, after):
        seq, req = pick(list(self.live.items()), n)
        length, first = max(min(len(req.tokens), req.reserved) - short, 0), req.fixed
        work = self.start(after, req.pages[: self.model.pages_for(length)])
        seq.commit(length if short else None, after=work.fence)
        self.model.commit(req, length, work.op)
        work.writes = {req.pages[depth]: self.model.name(req, depth) for depth in range(first, req.fixed)}
        if after is None:
            self.contents.update(work.writes)
        self.prompts.append(list(req.tokens))
        self.probes.append(([*req.tokens, 0], req.namespace, req.extras))

    @with_sequences
    @rule(n=picks, after=afters)
    def release(self, n, after):
        seq = pick(list(self.live), n)
        req = self.live.pop(seq)
        work = self.start(after, list(req.pages))
        seq.release(after=work.fence)
        req.last_use = work.op

    @with_sequences
    @rule(n=picks, computed=afters, read=afters)
    def commit_and_release(self, n, computed, read):
        self.commit(n, 0, computed)
        self.check()
        self.release(n, read)

    @with_sequences
    @rule(n=picks, start=st.integers(0, 3), count=st.integers(1, 4))
    def hold(self, n, start, count):
        work = self.start(Fence, pick(list(self.live.values()), n).pages[start : start + count])
        self.cache.ledger.hold(work.touches, until=work.fence)
        self.model.holds.append((work.op, work.touches))

    @with_sequences
    @rule(n=picks, everything=rarely)
    def discard_or_invalidate(self, n, everything):
        self.cache.poll()
        if everything:
            self.cache.invalidate(f"v{self.model.epoch % 2}")  # an earlier version's name brings nothing back
            self.model.invalidate()
        else:
            seq, req = pick(list(self.live.items()), n)
            self.cache.discard(seq)
            self.model.discard(req)

    @precondition(lambda self: self.pending)
    @rule(stops=st.lists(st.tuples(picks, rarely), min_size=1, max_size=3), look=st.booleans())
    def stop(self, stops, look):
        for n, fail in stops[: len(self.pending)]:
            self.cache.poll()
            work = self.pending.pop(n % len(self.pending))
            work.op.ok = not fail or isinstance(work.fence, FakeEvent)  # an event cannot fail
            if isinstance(work.fence, Future):
                work.fence.set_result(None) if work.op.ok else work.fence.set_exception(OSError())
            else:
                work.fence.succeed() if work.op.ok else work.fence.fail()
            self.contents.update(work.writes if work.op.ok else dict.fromkeys(work.writes, "torn"))
            self.model.settle()
        # Sometimes the next call has to notice the last of them by itself. It asks only a few events.
        self.unnoticed = self.cache.auto_poll and not look and not isinstance(work.fence, FakeEvent)

    @invariant()
    def check(self):
        self.model.settle()
        if self.unnoticed:
            self.unnoticed = False
            return
        cache, model = self.cache, self.model
        cache.poll()
        assert astuple(cache.stats()) == model.counts()
        for seq, req in self.live.items():
            assert (len(seq), seq.reserved_tokens, seq.pages.tolist()) == (len(req.tokens), req.reserved, req.pages)
            self.views.append((seq.pages, list(req.pages)))
            ops = [op.ok for op, _, _ in req.commits]
            fence = seq.fence()
            assert (fence.pending, fence.failed) == (None in ops, req.failed and None not in ops)
        assert all(view.tolist() == pages for view, pages in self.views[-30:])
        for tokens, namespace, extra_keys in self.probes[-6:]:
            hits = len(model.match(Request(tokens, namespace, extra_keys, model.epoch)))
            found = cache.match(tokens, namespace, extra_keys=extra_keys)
            assert (found.cached_tokens, found.pages_needed) == (hits * self.size, model.pages_for(len(tokens)) - hits)

    @rule(last=rarely)
    def wind_down(self, last):
        """With everything stopped and released, the whole pool can be had."""
        while last and (self.live or self.pending):
            self.release(0, None) if self.live else self.stop([(0, False)], look=True)
            self.check()
        if last:
            stats = self.cache.stats()
            assert stats.free + stats.cached == self.cache.num_pages

    def start(self, kind, touches):
        work = Work(Op(None if kind else True), kind and kind(), touches, {})
        if kind:
            self.pending.append(work)
        return work

    def attempt(self, call, needed, longest, hits=()):
        """The call's result, or None if it was rightly refused. `check` then shows that nothing changed."""
        available = self.model.available(hits)
        if longest > self.cache.num_pages * self.size:
            with pytest.raises(SequenceTooLong):
                call()
        elif needed > available:
            with pytest.raises(OutOfPages) as refusal:
                call()
            error = refusal.value
            assert (error.needed, error.available, error.draining) == (needed, available, self.model.coming_back(hits))
        else:
            return call()
        return None

    def grow(self, lengths, call):
        needed = sum(max(self.model.pages_for(n) - len(self.live[seq].pages), 0) for seq, n in lengths.items())
        result = self.attempt(call, needed, max(lengths.values(), default=0))
        if result is not None:
            for seq, length in lengths.items():
                self.live[seq].reserved = max(self.live[seq].reserved, length)
            self.take_new_pages(list(lengths))
        return result

    def take_new_pages(self, batch):
        busy = {page for work in self.pending for page in work.touches}
        busy.update(page for req in self.live.values() for page in req.pages)
        new = []
        for seq, row in zip(batch, self.cache.block_table(batch).tolist(), strict=True):
            req = self.live[seq]
            have, stop = len(req.pages), self.model.pages_for(req.reserved)
            assert row[:have] == req.pages and not any(row[stop:])
            new += row[have:stop]
            req.pages += row[have:stop]
        assert busy.isdisjoint(new), "a page was handed out while it was owned or in use"
        self.model.allocate(new)
        self.contents.update(dict.fromkeys(new, "unwritten"))

    def slot(self, seq, position):
        return self.live[seq].pages[position // self.size] * self.size + position % self.size


@pytest.mark.parametrize("num_runs", [250, pytest.param(2000, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_cache_agrees_with_the_model(num_runs):
    options = settings(
        max_examples=num_runs,
        stateful_step_count=60,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(CacheMachine, settings=options)
