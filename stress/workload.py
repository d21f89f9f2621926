"""What a stress run serves: conversations of requests, with prompts described by block ids."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Request:
    """Two prompts share tokens exactly where they share block ids. The last block may be partial."""

    blocks: NDArray[np.int64]
    block_size: int
    num_prompt_tokens: int
    num_output_tokens: int

    def tokens(self) -> NDArray[np.int64]:
        ramp = np.arange(self.block_size, dtype=np.int64)
        return ((self.blocks << 32)[:, None] + ramp).ravel()[: self.num_prompt_tokens]


@dataclass(frozen=True)
class Workload:
    """A conversation's turns run one after another, and conversations run side by side."""

    name: str
    num_requests: int
    max_tokens: int  # no request's prompt and output together are longer
    conversations: Iterable[list[Request]]
