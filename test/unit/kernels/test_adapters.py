import itertools

import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.adapters import BAND, LoraBank


@pytest.mark.parametrize(
    "tokens, inputs, widths, places, bands",
    [
        (1, 64, (32,), 1, 1),
        (70, 1100, (80, 16, 16), 3, 2),
        (20, 72, (36, 10), 11, 1),
        (260, 64, (144, 144), 3, 1),
        (1030, 32, (16,), 2, 1),
        (64, 4096, (256, 64), 8, 1),
    ],
)
def test_each_token_gains_its_own_adapter(
    triton_kernels, device, dtype, assert_near, tokens, inputs, widths, places, bands
):
    torch.manual_seed(0)
    sizes = [len(widths) * BAND * inputs, BAND * sum(widths)]
    down, up = (torch.randn(places, bands, sum(sizes), device=device) / 8).to(dtype).split(sizes, 2)
    edges = torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32, device=device)
    bank = LoraBank(down.unflatten(2, (len(widths), BAND, -1)), up.unflatten(2, (BAND, -1)), edges, widths)
    place = torch.randint(places, (tokens,))
    place[64:128] = places - 1  # a tile of one prompt
    filled = (place % bands + 1) * (torch.arange(tokens) % 5 != 4)
    filled[128:192] = 0
    choices = torch.stack([place, filled], 1).int().to(device)
    x, before = (torch.randn(tokens, width, device=device).to(dtype) for width in (inputs, sum(widths)))
    x[filled == 0] = torch.nan  # as padding may be

    exact = before.double()
    for token, (place, count) in enumerate(choices.tolist()):
        for band, piece in itertools.product(range(count), range(len(widths))):
            columns = slice(sum(widths[:piece]), sum(widths[: piece + 1]))
            low = bank.down[place, band, piece].double() @ x[token].double()
            exact[token, columns] += low @ bank.up[place, band, :, columns].double()
    for kernels in reference, triton_kernels:
        product = before.clone()
        kernels.expand(kernels.shrink(x, bank, choices), bank, choices, product)
        assert_near(product, exact)
        assert torch.equal(product[filled == 0], before[filled == 0])
