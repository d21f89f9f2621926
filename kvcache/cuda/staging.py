"""Room for the tables that kernels read: pinned memory to write them in, and GPU memory to upload them to.

An upload from pageable memory could block, and so could an allocation. So the room is made once, and grows only
when more tables are in flight than ever before.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvcache.cuda.gpu import Gpu
from kvcache.cuda.memory import PinnedMemory
from kvcache.errors import Unavailable
from kvcache.geometry import Offsets

CHUNK_BYTES = 2 << 20  # 65,536 fragments of a copy
_WORD_BYTES = 8


@dataclass
class _Chunk:
    host: PinnedMemory
    device: Any
    used_bytes: int = 0
    num_tables: int = 0


class Table(NamedTuple):
    words: Offsets
    host_address: int
    address: int  # on the GPU
    chunk: _Chunk

    def release(self) -> None:
        """Once, after the work that uses it has stopped."""
        self.chunk.num_tables -= 1
        if not self.chunk.num_tables:
            self.chunk.used_bytes = 0


class Staging:
    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._chunks: list[_Chunk] = []
        for _ in range(2):  # one drains while the other fills
            self._grow(CHUNK_BYTES)

    def take(self, num_words: int) -> Table:
        size = num_words * _WORD_BYTES
        roomy = (chunk for chunk in self._chunks if chunk.used_bytes + size <= len(chunk.host.array))
        chunk = next(roomy, None) or self._grow(max(CHUNK_BYTES, 1 << size.bit_length()))
        start = chunk.used_bytes
        chunk.used_bytes += size
        chunk.num_tables += 1
        words = chunk.host.array[start : start + size].view(np.int64)
        return Table(words, chunk.host.address + start, chunk.device.ptr + start, chunk)

    def close(self) -> None:
        self._chunks.clear()

    def _grow(self, num_bytes: int) -> _Chunk:
        try:
            with self._device.current():
                on_gpu = self._device.cupy.cuda.Memory(num_bytes)
        except RuntimeError as error:
            raise Unavailable(f"GPU {self._device.index} could not allocate {num_bytes} bytes ({error})") from None
        self._chunks.append(_Chunk(PinnedMemory(self._device, num_bytes), on_gpu))
        return self._chunks[-1]
