"""How the kernels' 4-bit codes lie in 32-bit words.

Of 32 codes, word c holds codes 8j + 2c and 8j + 2c + 1 in nibble j of its low and its high half. Those are the pairs
that one thread gives to the tensor cores.
"""

import torch
from torch import Tensor

RUN = 32  # codes that share four words


def split_bytes(octets: Tensor) -> Tensor:
    """The two codes of each byte, the low one first."""
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def join_bytes(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def pack_words(codes: Tensor) -> Tensor:
    """[..., inputs / 8] int32, from uint8 codes [..., inputs] in whole runs."""
    by_word = codes.unflatten(-1, (-1, 4, 4, 2)).movedim(-3, -1)  # from [run, j, c, half] to [run, c, half, j]
    return join_bytes(by_word.flatten(-4)).contiguous().view(torch.int32)


def unpack_words(words: Tensor) -> Tensor:
    by_word = split_bytes(words.view(torch.uint8)).unflatten(-1, (-1, 4, 2, 4))
    return by_word.movedim(-1, -3).flatten(-4)
