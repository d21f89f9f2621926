"""What matches, and what is evicted first."""

from array import array

import numpy as np
import pytest
import torch

from kvcache import Fence, KVCache, OutOfPages
from tests.kvcache.helpers import counts, hit, prompt, publish

TOKENS = prompt(0, 12)
INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FORMS = {
    "tuple": tuple,
    "NumPy scalars": lambda tokens: list(np.array(tokens)),
    "strided": lambda tokens: np.repeat(tokens, 2)[::2],
    "reversed": lambda tokens: np.array(tokens[::-1])[::-1],
    "big-endian": lambda tokens: np.array(tokens, ">i8"),
    "read-only": lambda tokens: np.frombuffer(np.array(tokens).tobytes(), np.int64),
    "tensor": torch.tensor,
    "strided int32 tensor": lambda tokens: torch.tensor(tokens, dtype=torch.int32).repeat_interleave(2)[::2],
    **{f"array {code}": lambda tokens, code=code: array(code, tokens) for code in "bBhHiIlLqQ"},
    **{name: lambda tokens, name=name: np.array(tokens, name) for name in INTEGER_TYPES},
}


@pytest.fixture
def cache():
    return KVCache(8, 4)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_tokens_names_the_same_pages(cache, form):
    seq = cache.acquire(form(TOKENS[:6]))
    seq.append(form(TOKENS[6:11]))
    cache.step([seq], form(TOKENS[11:]))
    seq.commit()
    assert hit(cache, TOKENS) == cache.match(form([*TOKENS, 0])).cached_tokens == 12


@pytest.mark.parametrize("odd", [7, -1, -(1 << 63), (1 << 63) - 1, np.int32(7)])
def test_a_long_list_names_the_same_pages_as_an_array(odd):
    cache, tokens = KVCache(400, 4), [*range(600), odd, *range(199)]
    publish(cache, tokens)
    assert cache.match(np.array([*tokens, 0], np.int64)).cached_tokens == 800


@pytest.mark.parametrize("length", [511, 512])
def test_a_subclass_of_list_is_read_alike_at_any_length(length):
    class Shifted(list):
        def __iter__(self):
            return (token + 1 for token in super().__iter__())

    cache = KVCache(400, 4)
    publish(cache, Shifted(range(length)))
    assert cache.match(np.arange(length) + 1).cached_tokens == 508


def test_the_cache_keeps_its_own_copy_of_the_tokens(cache):
    tokens = np.array(TOKENS)
    seq = cache.acquire(tokens)
    tokens[:] = 7
    seq.commit()
    assert (hit(cache, TOKENS), hit(cache, tokens)) == (12, 0)


@pytest.mark.parametrize("change", [1, 1 << 32, -(1 << 62)])
@pytest.mark.parametrize("position", range(12))
def test_any_changed_token_ends_the_match_at_its_page(cache, position, change):
    publish(cache, TOKENS)
    other = list(TOKENS)
    other[position] += change
    assert hit(cache, other) == position // 4 * 4


def test_a_hit_shares_the_pages_and_leaves_a_token_to_compute(cache):
    pages = publish(cache, TOKENS)
    found, seq = cache.match(TOKENS), cache.acquire(TOKENS)
    assert (found.cached_tokens, found.hits, found.pages_needed) == (8, {"device": 8}, 1)
    assert seq.cached_tokens == 8 and seq.pages[:2].tolist() == pages[:2] and seq.pages[2] not in pages
    assert cache.acquire(TOKENS, max_cached=7).cached_tokens == 4


def test_namespaces_share_nothing(cache):
    publish(cache, TOKENS, "a")
    assert [hit(cache, TOKENS, namespace) for namespace in ("a", "b", "")] == [12, 0, 0]


@pytest.mark.parametrize(
    ("extra_keys", "expected"),
    [([(5, 2, b"a")], 12), (None, 4), ([(5, 2, b"b")], 4), ([(5, 2, "a")], 4), ([(5, 3, b"a")], 4),
     ([(9, 1, b"c"), (5, 2, b"a")], 8), ([(0, 1, b"c"), (5, 2, b"a")], 0)],
)  # fmt: skip
def test_an_extra_key_counts_from_its_first_page_on(cache, extra_keys, expected):
    publish(cache, TOKENS, extra_keys=[(5, 2, b"a")])
    assert hit(cache, TOKENS, extra_keys=extra_keys) == expected


def test_with_lookahead_a_page_depends_on_the_token_after_it():
    cache = KVCache(8, 4, key_lookahead=1)
    publish(cache, TOKENS)
    assert hit(cache, TOKENS) == 8  # the last page's next token was never named
    assert hit(cache, [*TOKENS[:8], 99]) == hit(cache, TOKENS, extra_keys=[(8, 1, "image")]) == 4


def test_a_digest_covers_all_that_the_kv_depends_on():
    def digest(tokens=TOKENS, namespace="", extra_keys=None, page_size=4, **options):
        return KVCache(8, page_size, **options).acquire(tokens, namespace, extra_keys=extra_keys).digest()

    changes = [{}, {"tokens": TOKENS[:-1]}, {"namespace": "a"}, {"extra_keys": [(0, 1, "a")]}, {"page_size": 2}]
    changes += [{"key_lookahead": 1}, {"model": "a"}, {"weights_version": "a"}]
    assert len({digest(**change) for change in changes}) == len(changes) and digest() == digest()


def test_eviction_takes_the_oldest_prefix_from_its_end(cache):
    old, new = prompt(0, 16), prompt(100, 16)
    publish(cache, old)
    publish(cache, new)
    left = []
    for _ in range(8):
        cache.acquire([-1])
        left.append((hit(cache, old), hit(cache, new)))
    assert left == [(12, 16), (8, 16), (4, 16), (0, 16), (0, 12), (0, 8), (0, 4), (0, 0)]


def test_acquire_is_a_use_of_what_it_matches_and_match_is_not(cache):
    old, new = prompt(0, 16), prompt(100, 12)
    publish(cache, old)
    publish(cache, new)
    cache.acquire(old[:9]).release()
    cache.match(new)
    cache.acquire(prompt(200, 16))
    assert (hit(cache, old), hit(cache, new)) == (8, 8)


def test_a_shared_prefix_outlives_all_its_branches(cache):
    stem = prompt(0, 8)
    branches = [stem + prompt(first, 8) for first in (100, 200, 300)]
    for branch in branches:
        publish(cache, branch)
    cache.acquire(prompt(400, 20))
    assert [hit(cache, branch) for branch in branches] == [8, 8, 12]


def test_a_request_never_evicts_its_own_match(cache):
    pages = publish(cache, TOKENS)
    other = cache.acquire(prompt(100, 16))
    with pytest.raises(OutOfPages) as refusal:
        cache.acquire(prompt(0, 20))
    assert (refusal.value.needed, refusal.value.available) == (2, 1)
    other.commit()
    other.release()
    assert cache.acquire(prompt(0, 32)).pages[:3].tolist() == pages


def test_duplicates_keep_their_tables_and_end_as_one_copy(cache):
    first, second = cache.acquire(TOKENS), cache.acquire(TOKENS)
    table = cache.block_table([first, second])
    first.commit()
    second.commit()
    assert (cache.block_table([first, second]) == table).all() and counts(cache) == (2, 0, 6, 0)
    first.release()
    assert cache.acquire(TOKENS).pages[:2].tolist() == second.pages[:2].tolist()
    assert counts(cache) == (4, 0, 4, 0)


def test_discard_reaches_what_others_built_on_the_pages(cache):
    bad, done = cache.acquire(TOKENS[:8]), Fence()
    bad.commit()
    publish(cache, TOKENS)
    follower = cache.acquire([*TOKENS[:8], 7, 7, 7, 7])
    follower.commit(after=done)
    publish(cache, [5] * 4)
    cache.discard(bad)
    done.succeed()
    assert [hit(cache, tokens) for tokens in (TOKENS, [5] * 4)] == [0, 4] and bad.fence().failed
    bad.release()
    follower.release()
    assert counts(cache) == (7, 1, 0, 0)


def test_discard_by_tokens_stops_sequences_that_have_yet_to_publish(cache):
    live, released, done = cache.acquire(TOKENS[:8]), cache.acquire(TOKENS[:4]), Fence()
    other = cache.acquire(TOKENS[:4], "other")
    released.commit(after=done)
    released.release()
    publish(cache, TOKENS)
    cache.discard(TOKENS[:3])
    cache.discard(TOKENS, extra_keys=[(0, 1, "image")])
    assert hit(cache, TOKENS) == 12 and not live.fence().failed
    cache.discard(TOKENS[:4])
    done.succeed()
    for seq in (live, other):
        seq.commit()
    assert hit(cache, TOKENS) == 0 and live.fence().failed and cache.match(TOKENS, "other").cached_tokens == 4
    live.release()
    other.release()
    assert counts(cache) == (7, 1, 0, 0)


def test_nothing_begun_before_invalidate_is_published(cache):
    publish(cache, [5] * 4)
    early, late, done = cache.acquire(TOKENS), cache.acquire(TOKENS), Fence()
    early.commit(after=done)
    cache.invalidate("v2")
    done.succeed()
    late.commit()
    assert hit(cache, TOKENS) == hit(cache, [5] * 4) == 0
    early.release()
    publish(cache, TOKENS)
    assert hit(cache, TOKENS) == 12


def test_duplicates_survive_a_match_that_ends_inside_them(cache):
    first, second = cache.acquire(TOKENS), cache.acquire(TOKENS)
    first.commit()
    second.commit()
    cache.acquire(TOKENS[:5]).release()
    first.release()
    assert cache.acquire([*TOKENS, 0]).pages[:3].tolist() == second.pages.tolist()
    assert counts(cache) == (4, 0, 4, 0)
