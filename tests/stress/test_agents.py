import tracemalloc
from itertools import islice, pairwise

import numpy as np
import pytest

from stress.agents import coding_agents


def requests(workload):
    return [request for turns in workload.conversations for request in turns]


def contents(workload):
    return [(r.blocks.tolist(), r.num_prompt_tokens, r.num_output_tokens) for r in requests(workload)]


@pytest.mark.parametrize("seed", range(4))
def test_a_cache_that_never_evicts_reuses_90_percent(seed):
    children, num_hit, num_total = {}, 0, 0
    for request in requests(coding_agents(300, seed)):
        tokens = request.tokens().tobytes()
        page_bytes, node = 64 * 8, None
        for start in range(0, len(tokens) - page_bytes + 1, page_bytes):
            key = (node, tokens[start : start + page_bytes])
            num_hit += 64 * (key in children)
            node = children.setdefault(key, len(children))
        num_total += request.num_prompt_tokens
    assert num_hit / num_total == pytest.approx(0.90, abs=0.015)


@pytest.mark.parametrize("num_requests", [0, 1, 2, 13, 1000])
def test_the_request_count_is_exact(num_requests):
    workload = coding_agents(num_requests, seed=1)
    assert workload.num_requests == len(requests(workload)) == num_requests
    assert all(workload.conversations)


def test_a_negative_count_is_refused():
    with pytest.raises(ValueError, match="must not be negative, got -1"):
        coding_agents(-1, seed=0)


def test_lengths_stay_in_range():
    workload = coding_agents(2000, seed=2)
    for request in requests(workload):
        assert 40_000 <= request.num_prompt_tokens <= 120_000
        assert 100 <= request.num_output_tokens <= 600
        assert request.num_prompt_tokens + request.num_output_tokens <= workload.max_tokens
        assert request.block_size == 64
        assert 0 <= len(request.blocks) * 64 - request.num_prompt_tokens < 64


def test_each_turn_extends_the_one_before():
    for turns in coding_agents(60, seed=3).conversations:
        for before, after in pairwise(turns):
            assert after.num_prompt_tokens > before.num_prompt_tokens + before.num_output_tokens
            assert np.array_equal(after.tokens()[: before.num_prompt_tokens], before.tokens())


def test_conversations_share_the_system_prompt_and_nothing_else():
    prompts = [turns[-1].blocks.tolist() for turns in coding_agents(200, seed=4).conversations]
    assert all(blocks[:256] == list(range(256)) for blocks in prompts)
    own = [block for blocks in prompts for block in blocks[256:]]
    assert len(set(own)) == len(own)
    assert min(own) == 256


def test_the_seed_decides_every_pass():
    workload = coding_agents(50, seed=5)
    assert contents(workload) == contents(workload) == contents(coding_agents(50, seed=5))
    assert contents(workload) != contents(coding_agents(50, seed=6))


def test_memory_is_flat():
    tracemalloc.start()
    try:
        for _ in islice(coding_agents(10**9, seed=0).conversations, 1000):
            pass
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1_000_000  # holding the 1,000 conversations would take 15 MB
