"""Kernel arguments that are passed as one C struct."""

import struct
from typing import NamedTuple

from torch import Tensor


def as_struct(fields: NamedTuple) -> bytes:
    """A tensor becomes its address, None a null pointer, and numbers take 32 bits. Pointers must come first."""
    packed = b"".join(map(_pack, fields))
    return packed + bytes(-len(packed) % 8)


def _pack(field: Tensor | int | float | None) -> bytes:
    match field:
        case int():
            return struct.pack("i", field)
        case float():
            return struct.pack("f", field)
    return struct.pack("Q", 0 if field is None else field.data_ptr())
