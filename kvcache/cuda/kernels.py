"""The host's half of `copy_plan.cu` and `checksum.cu`: bounds, tables, and launches on CuPy's current stream."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from itertools import accumulate

import numpy as np

from kvcache.checks import integer
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.memory import kernel_address
from kvcache.device import Memory
from kvcache.errors import InvalidArgument
from kvcache.geometry import Offsets
from kvcache.plan import CopyPlan

TILE_BYTES = 8192  # what a warp copies at a time
ENGINE_BYTES = 1 << 20  # about 20 µs of PCIe 5, which hides the few that a call takes
_BLOCK_WARPS = 16
_BLOCK_THREADS = 32 * _BLOCK_WARPS
_CHECKSUM_BLOCKS = 32
_MIN_SPAN_BYTES = 1024  # joining a thread's register to the rest costs about as much as summing this many

Launch = Callable[[int], object]  # takes the GPU's address of its table


def kernel_source(name: str) -> str:
    return files("kvcache.cuda").joinpath(f"{name}.cu").read_text()


class Kernels:
    def __init__(self, device: Gpu, max_blocks: int, engine_bytes: int) -> None:
        self._max_blocks = integer(max_blocks, "the blocks of a copy", low=1)
        self._engine_bytes = integer(engine_bytes, "engine_bytes", low=1)
        self._device = device
        self._copy, self._checksum = (device.kernel(kernel_source(name), name) for name in ("copy_plan", "checksum"))

    def copies(self, plans: Sequence[CopyPlan], src: Memory, dst: Memory) -> tuple[list[Offsets], list[Launch]]:
        """The rows of one table for all the plans, and a launch for each."""
        if not all(len(plan.src) == len(plan.dst) == len(plan.length) for plan in plans):
            raise InvalidArgument("there must be as many offsets as lengths")
        sources, destinations, lengths = (np.concatenate(column, dtype=np.int64) for column in zip(*plans, strict=True))
        _check(src, sources, lengths)
        _check(dst, destinations, lengths)
        edges = [0, *accumulate(len(plan.length) for plan in plans)]
        tiles = _running_sum((lengths + (TILE_BYTES - 1)) // TILE_BYTES)
        tiles_each, bytes_each = (np.diff(sums[edges]).tolist() for sums in (tiles, _running_sum(lengths)))
        addresses, crosses_bus = (kernel_address(src), kernel_address(dst)), (src.gpu is None) != (dst.gpu is None)
        launches: list[Launch] = []
        for plan, first, num_tiles, num_bytes in zip(plans, edges, tiles_each, bytes_each, strict=False):
            count = len(plan.length)
            if not num_bytes or (crosses_bus and num_bytes >= count * self._engine_bytes):
                launches.append(partial(self._copy_by_engine, plan, src.address, dst.address))
            else:
                num_blocks = min(-(-num_tiles // _BLOCK_WARPS), self._max_blocks)
                launches.append(partial(self._copy_by_kernel, num_blocks, *addresses, edges[-1], first, first + count))
        return [sources, destinations, lengths, tiles[1:]], launches

    def checksum(self, memory: Memory, offsets: Offsets, lengths: Offsets) -> tuple[list[Offsets], Launch]:
        """The rows of a table whose first word gets the result, and the launch."""
        if len(offsets) != len(lengths):
            raise InvalidArgument("there must be as many offsets as lengths")
        _check(memory, offsets, lengths)
        ends, address = _running_sum(lengths), kernel_address(memory)
        total = int(ends[-1])
        span = _MIN_SPAN_BYTES * max(-(-total // (_MIN_SPAN_BYTES * _BLOCK_THREADS * _CHECKSUM_BLOCKS)), 1)
        num_blocks = max(-(-total // (span * _BLOCK_THREADS)), 1)

        def launch(table: int) -> None:
            self._checksum((num_blocks,), (_BLOCK_THREADS,), as_words(address, table, len(lengths), total, span))

        return [np.zeros(1, np.int64), offsets, ends[1:]], launch

    def _copy_by_kernel(self, blocks: int, src: int, dst: int, count: int, first: int, stop: int, table: int) -> None:
        self._copy((blocks,), (_BLOCK_THREADS,), as_words(src, dst, table, count, first, stop, TILE_BYTES))

    def _copy_by_engine(self, plan: CopyPlan, src: int, dst: int, table: int) -> None:
        runtime, stream = self._device.runtime, self._device.cupy.cuda.get_current_stream().ptr
        for a, b, length in zip(*(column.tolist() for column in plan), strict=True):
            if length:
                runtime.memcpyAsync(dst + b, src + a, length, runtime.memcpyDefault, stream)


def as_words(*arguments: int) -> tuple[np.int64, ...]:
    """Every parameter of our kernels is 64 bits wide."""
    return tuple(map(np.int64, arguments))


def _running_sum(values: Offsets) -> Offsets:
    """From zero, so it is one longer."""
    sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=sums[1:])
    return sums


def _check(memory: Memory, offsets: Offsets, lengths: Offsets) -> None:
    """One stray access would end every stream of the process."""
    if len(offsets) and (min(offsets.min(), lengths.min()) < 0 or (lengths > memory.array.nbytes - offsets).any()):
        raise InvalidArgument("a fragment lies outside its memory, or has a negative length")
