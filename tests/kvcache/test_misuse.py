"""Every misuse raises a typed error and changes nothing."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvcache import (
    Fence,
    HostDevice,
    InvalidArgument,
    InvalidState,
    InvalidType,
    KVCache,
    Layout,
    OutOfPages,
    SequenceTooLong,
    StaleHandle,
)
from tests.kvcache.helpers import FakeEvent, counts, hit, prompt, publish


class Scene:
    """Eight pages: one free, two cached, four held and one draining."""

    def __init__(self):
        self.cache = cache = KVCache(8, 4)
        publish(cache, prompt(100, 4))
        publish(cache, prompt(200, 4))
        self.a, self.b = cache.acquire(prompt(0, 7)), cache.acquire(prompt(50, 7), extra_keys=[(2, 4, "image")])
        self.gone, self.done = cache.acquire([9]), Fence()
        cache.step([self.a, self.b, self.gone], [7, 57, 9])
        self.a.commit(4)
        self.b.commit(4)
        self.gone.release(after=self.done)
        self.foreign = KVCache(8, 4).acquire([1])

    def play_on(self):
        """All that can be seen now, and in a future that shows the order of the free list and of eviction."""
        cache, batch = self.cache, [self.a, self.b]
        seen = [counts(cache), [(seq.digest(), seq.reserved_tokens, seq.pages.tolist()) for seq in batch]]
        seen += [cache.weights_version, cache.step(batch, [8, 58]).tolist()]
        self.a.truncate(4)
        self.done.succeed()
        for seq in batch:
            seq.commit()
            seq.release()
        return [*seen, counts(cache), hit(cache, prompt(0, 8)), cache.acquire(prompt(300, 32)).pages.tolist()]


def refused(error, misuse):
    scene = Scene()
    with pytest.raises(error) as raised:
        misuse(scene)
    assert scene.play_on() == Scene().play_on()
    return raised.value


def unrecorded_event():
    event = FakeEvent()
    event.done, event.cuda_event = True, 0  # what torch.cuda.Event says until it is recorded
    return event


NOT_TOKENS = {
    "floats": [1.0],
    "a late float": [1, 2.5],
    "strings": ["1"],
    "bools": [True],
    "nested": [[1]],
    "ragged": [[1], [1, 2]],
    "none inside": [None],
    "too large": [1 << 63],
    "too small": [-(1 << 63) - 1],
    "long, with a float": [1] * 600 + [2.5],
    "long, with one too large": [1] * 600 + [1 << 63],
    "long, with one past 64 bits": [1] * 600 + [1 << 64],
    "long, of bools": [True] * 600,
    "text": "a",
    "bytes": b"a",
    "bytearray": bytearray(b"a"),
    "none": None,
    "scalar": 1,
    "set": {1},
    "iterator": iter([1]),
    "float array": array("d", [1]),
    "float NumPy": np.ones(1),
    "bool NumPy": np.ones(1, bool),
    "matrix": np.ones((1, 1), int),
    "large uint64": np.array([1 << 63], np.uint64),
    "float tensor": torch.ones(1),
    "bf16 tensor": torch.ones(1, dtype=torch.bfloat16),
    "tensor with grad": torch.ones(1, requires_grad=True),
    "tensor off the CPU": torch.ones(1, dtype=torch.int64, device="meta"),
}
TAKING_TOKENS = {
    "match": lambda s, tokens: s.cache.match(tokens),
    "acquire": lambda s, tokens: s.cache.acquire(tokens),
    "append": lambda s, tokens: s.a.append(tokens),
    "step": lambda s, tokens: s.cache.step([s.a], tokens),
    "reserve": lambda s, lengths: s.cache.reserve([s.a], lengths),
}
TAKING_AFTER = {
    "commit": lambda s, after: s.a.commit(after=after),
    "truncate": lambda s, after: s.a.truncate(4, after=after),
    "release": lambda s, after: s.a.release(after=after),
    "fence": lambda s, after: s.a.fence(after=after),
    "hold": lambda s, after: s.cache.ledger.hold(s.a.pages, until=after),
}
TAKING_A_BATCH = {
    "step": lambda s, batch: s.cache.step(batch, [1, 1]),
    "reserve": lambda s, batch: s.cache.reserve(batch, [9, 9]),
    "block_table": lambda s, batch: s.cache.block_table(batch),
}
BAD_BATCHES = {
    "released": (StaleHandle, lambda s: [s.a, s.gone]),
    "foreign": (InvalidArgument, lambda s: [s.a, s.foreign]),
    "not a sequence": (InvalidType, lambda s: [s.a, None]),
    "not a batch": (InvalidType, lambda s: s.a),
}
ON_A_RELEASED_SEQUENCE = {
    "release": lambda s: s.gone.release(),
    "commit": lambda s: s.gone.commit(),
    "append": lambda s: s.gone.append([1]),
    "truncate": lambda s: s.gone.truncate(0),
    "len": lambda s: len(s.gone),
    "pages": lambda s: s.gone.pages,
    "cached_tokens": lambda s: s.gone.cached_tokens,
    "reserved_tokens": lambda s: s.gone.reserved_tokens,
    "slots": lambda s: s.gone.slots(0, 1),
    "fence": lambda s: s.gone.fence(),
    "digest": lambda s: s.gone.digest(),
    "discard": lambda s: s.cache.discard(s.gone),
    "the last batch again": lambda s: s.cache.step([s.a, s.b, s.gone], [1, 1, 1]),
}
OTHERS = {
    "empty prompt": (InvalidArgument, lambda s: s.cache.acquire([])),
    "empty array": (InvalidArgument, lambda s: s.cache.match(np.array([]))),
    "namespace": (InvalidType, lambda s: s.cache.acquire([1], namespace=None)),
    "negative allocate_upto": (InvalidArgument, lambda s: s.cache.acquire([1], allocate_upto=-1)),
    "float max_cached": (InvalidType, lambda s: s.cache.acquire([1], max_cached=1.0)),
    "bare extra key": (InvalidType, lambda s: s.cache.acquire([1], extra_keys=(0, 1, "a"))),
    "extra key past the end": (InvalidArgument, lambda s: s.cache.acquire([1], extra_keys=[(0, 2, "a")])),
    "empty extra key": (InvalidArgument, lambda s: s.cache.acquire([1], extra_keys=[(0, 0, "a")])),
    "extra key's digest": (InvalidType, lambda s: s.cache.acquire([1], extra_keys=[(0, 1, 5)])),
    "prompt larger than the pool": (SequenceTooLong, lambda s: s.cache.acquire(prompt(0, 33))),
    "the same in chunks": (SequenceTooLong, lambda s: s.cache.acquire(prompt(0, 33), allocate_upto=1)),
    "growth past the pool": (SequenceTooLong, lambda s: s.cache.reserve([s.a], [1 << 62])),
    "no room for a prompt": (OutOfPages, lambda s: s.cache.acquire(prompt(100, 13))),
    "no room to append": (OutOfPages, lambda s: s.a.append(prompt(0, 13))),
    "no room for the last of a batch": (OutOfPages, lambda s: s.cache.reserve([s.a, s.b], [16, 16])),
    "twice in a step": (InvalidArgument, lambda s: s.cache.step([s.a, s.a], [1, 1])),
    "twice in a reserve": (InvalidArgument, lambda s: s.cache.reserve([s.a, s.a], [9, 9])),
    "too few tokens": (InvalidArgument, lambda s: s.cache.step([s.a, s.b], [1])),
    "too few lengths": (InvalidArgument, lambda s: s.cache.reserve([s.a, s.b], [9])),
    "negative length": (InvalidArgument, lambda s: s.cache.reserve([s.a, s.b], [9, -1])),
    "commit past the end": (InvalidArgument, lambda s: s.a.commit(9)),
    "commit of a fence": (InvalidType, lambda s: s.a.commit(Fence())),
    "truncate past the end": (InvalidArgument, lambda s: s.a.truncate(9)),
    "truncate a committed page": (InvalidArgument, lambda s: s.a.truncate(3)),
    "truncate a committed page's image": (InvalidArgument, lambda s: s.b.truncate(5)),
    "slots not reserved": (InvalidArgument, lambda s: s.a.slots(0, 9)),
    "discard of a foreign sequence": (InvalidArgument, lambda s: s.cache.discard(s.foreign)),
    "discard of a list of sequences": (InvalidArgument, lambda s: s.cache.discard([s.a])),
    "discard of a sequence in a namespace": (InvalidArgument, lambda s: s.cache.discard(s.a, "other")),
    "weights version": (InvalidType, lambda s: s.cache.invalidate(2)),
    "tensor with no layout": (InvalidState, lambda s: s.cache.tensor(0, "k")),
    "hold on the padding": (StaleHandle, lambda s: s.cache.ledger.hold([*s.a.pages, 0], until=Fence())),
}


def each(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


@each("tokens", NOT_TOKENS)
@each("call", TAKING_TOKENS)
def test_tokens_that_are_not_integers(call, tokens):
    refused(InvalidType, lambda s: call(s, tokens))


@pytest.mark.parametrize(
    "after", [True, 0.5, "done", Fence().wait, [Fence(), 1], SimpleNamespace(query=True)], ids=type
)
@each("call", TAKING_AFTER)
def test_something_that_is_not_a_fence(call, after):
    refused(InvalidType, lambda s: call(s, after))


@each("call", TAKING_AFTER)
def test_an_event_that_was_never_recorded(call):
    assert "recorded" in str(refused(InvalidArgument, lambda s: call(s, unrecorded_event())))


@each(("error", "batch"), BAD_BATCHES)
@each("call", TAKING_A_BATCH)
def test_a_batch_with_a_bad_member(call, error, batch):
    refused(error, lambda s: call(s, batch(s)))


@each("misuse", ON_A_RELEASED_SEQUENCE)
def test_use_after_release(misuse):
    refused(StaleHandle, misuse)


@each(("error", "misuse"), OTHERS)
def test_other_misuse(error, misuse):
    refused(error, misuse)


def test_a_refusal_says_how_short_the_pool_is():
    error = refused(OutOfPages, lambda s: s.cache.acquire(prompt(300, 16)))
    assert (type(error), error.needed, error.available, error.draining) == (OutOfPages, 4, 3, 1)


def test_an_error_quotes_no_token():
    assert "31337" not in str(refused(InvalidType, lambda s: s.cache.acquire([31337, 31337.5])))


def test_a_cache_with_bad_arguments():
    layout = Layout.mha(1, 1, 1, "fp16")
    with HostDevice() as device:
        for options in (
            {"num_pages": 0},
            {"num_pages": 1 << 31},
            {"num_pages": True},
            {"page_size": 0},
            {"page_size": 4.0},
            {"key_lookahead": 5},
            {"model": None},
            {"layout": layout},
            {"device": device},
            {"layout": "mha", "device": device},
            {"layout": layout, "device": "cpu"},
            {"layout": layout, "device": torch.device("cpu")},
            {"layout": layout, "device": HostDevice},
            {"layout": layout, "device": device, "tier": "host"},
        ):
            with pytest.raises(InvalidArgument):
                KVCache(**{"num_pages": 8, "page_size": 4, **options})
