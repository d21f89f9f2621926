"""Checks of callers' arguments."""

import operator
import struct
import sys
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from kvcache.errors import InvalidArgument, InvalidType


class _Tensor(Protocol):
    def __array__(self) -> NDArray[Any]: ...


Integers = Sequence[int] | _Tensor
"""A list, `array`, NumPy array or CPU tensor of integers."""
_INT64 = np.dtype(np.int64)
_OF_PYTHON_OBJECTS = (list, tuple, range)
_MIN_LONG_LIST = 512  # from which `array` is quicker than `struct`


def integer(value: SupportsIndex, name: str, low: int = 0, high: int = sys.maxsize) -> int:
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise InvalidType(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= value <= high:
        bounds = f"at least {low}" if high == sys.maxsize else f"from {low} to {high}"
        raise InvalidArgument(f"{name} must be {bounds}, not {value}")
    return value


def text(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidType(f"{name} must be a string, not {type(value).__name__}")
    return value


def integers(values: Integers, name: str) -> NDArray[np.int64]:
    """`values` as one contiguous int64 array, which may share their memory. No message quotes a value."""
    if type(values) is np.ndarray and values.dtype is _INT64 and values.strides == (8,):
        return values
    try:
        if isinstance(values, _OF_PYTHON_OBJECTS) and not (values and type(values[0]) is bool):
            return _packed(values)
        found = np.asarray(values, order="C")
    except (TypeError, ValueError, OverflowError, RuntimeError, struct.error) as error:
        raise InvalidType(f"{name} must be 64-bit integers in CPU memory: {error}") from None
    kind = found.dtype.kind
    if found.ndim != 1 or (kind not in "iu" and found.size) or isinstance(values, bytearray):
        raise InvalidType(
            f"{name} must be a flat list, array or CPU tensor of integers, "
            f"not {type(values).__name__} of {found.dtype} with shape {found.shape}"
        )
    if kind == "u" and found.size and found.max() >= 1 << 63:
        raise InvalidType(f"{name} must fit in signed 64-bit integers")
    return found.astype(_INT64, copy=False)


def _packed(values: Sequence[int]) -> NDArray[np.int64]:
    """Unlike NumPy, `array` and `struct` take nothing but integers."""
    if type(values) is list and len(values) >= _MIN_LONG_LIST:
        with suppress(OverflowError):
            # CPython reads unsigned integers three times as quickly as signed ones.
            (unsigned := array("Q")).fromlist(values)
            if (found := np.frombuffer(unsigned, _INT64)).min() >= 0:
                return found
    return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), _INT64)
