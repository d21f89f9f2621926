"""A synthetic coding-agent load: long prompts that share a system prompt and grow turn by turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np

from stress.workload import Request, Workload

BLOCK_SIZE = 64
NUM_SYSTEM_BLOCKS = 256
MIN_PROMPT_TOKENS = 40_000
MAX_PROMPT_TOKENS = 120_000

# Inclusive ranges, in tokens. A conversation computes about 100k tokens over 12 or 13 prompts that
# average 80k, which is what puts reuse at 90%.
_FIRST_PROMPT = (MIN_PROMPT_TOKENS, 50_000)
_OUTPUT = (100, 600)
_TOOL_RESULT = (500, 11_500)

_NUM_OWN_BLOCKS = -(-MAX_PROMPT_TOKENS // BLOCK_SIZE) - NUM_SYSTEM_BLOCKS
# Ids must stay below 2**31, so they repeat after this many conversations (about 16 million requests).
_NUM_ID_RANGES = (2**31 - NUM_SYSTEM_BLOCKS) // _NUM_OWN_BLOCKS


def coding_agents(num_requests: int, seed: int) -> Workload:
    """A cache that never evicts reuses about 90% of the prompt tokens, given a few hundred requests."""
    if num_requests < 0:
        raise ValueError(f"num_requests must not be negative, got {num_requests}")
    max_tokens = MAX_PROMPT_TOKENS + _OUTPUT[1]
    return Workload("coding-agents", num_requests, max_tokens, _Conversations(num_requests, seed))


@dataclass(frozen=True)
class _Conversations:
    num_requests: int
    seed: int

    def __iter__(self) -> Iterator[list[Request]]:
        rng = Random(self.seed)
        num_left, index = self.num_requests, 0
        while num_left:
            turns = _conversation(rng, index)[:num_left]
            num_left -= len(turns)
            index += 1
            yield turns


def _conversation(rng: Random, index: int) -> list[Request]:
    blocks = np.arange(NUM_SYSTEM_BLOCKS + _NUM_OWN_BLOCKS, dtype=np.int64)
    blocks[NUM_SYSTEM_BLOCKS:] += index % _NUM_ID_RANGES * _NUM_OWN_BLOCKS
    blocks.flags.writeable = False  # every turn is a view of this array
    turns = []
    num_tokens = rng.randint(*_FIRST_PROMPT)
    while num_tokens <= MAX_PROMPT_TOKENS:
        num_output_tokens = rng.randint(*_OUTPUT)
        num_blocks = -(-num_tokens // BLOCK_SIZE)
        turns.append(Request(blocks[:num_blocks], BLOCK_SIZE, num_tokens, num_output_tokens))
        num_tokens += num_output_tokens + rng.randint(*_TOOL_RESULT)
    return turns
