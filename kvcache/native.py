"""Copies and checksums of host memory."""

import zlib

import numpy as np
from numpy.typing import NDArray

from kvcache.geometry import Offsets
from kvcache.plan import execute as execute


def checksum(memory: NDArray[np.uint8], offsets: Offsets, lengths: Offsets) -> int:
    value = 0
    for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
        value = zlib.crc32(memory[offset : offset + length].data, value)
    return value
