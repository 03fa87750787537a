import random

import numpy as np
import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.slots import IN_PROMPT, IS_STOP, SampleRows, Setting, Slots
from draft_trees import random_trees

ON_GPU = torch.cuda.is_available()
DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}


def make_rows(device, vocab, settings, tables=False):
    """A slot and a row for each dict of settings. Row i is seeded with i unless it says otherwise."""
    count = len(settings)
    matrix = np.zeros((count, 32), np.int32)
    for row, chosen in enumerate(settings):
        for name, value in (DEFAULTS | {"seed_low": row} | chosen).items():
            column = Setting[name.upper()]
            (matrix.view(np.float32) if column >= Setting.TEMPERATURE else matrix)[row, column] = value
    matrix = torch.from_numpy(matrix).to(device)
    history = torch.zeros(count if tables else 1, vocab, dtype=torch.int32, device=device)
    slots = Slots(
        matrix[:, :13],
        matrix[:, 13:16],
        matrix[:, 16:],
        history,
        history.float(),
        random_trees(count, 6, vocab, device),
        16,
    )
    ones = torch.ones(count, dtype=torch.int32, device=device)
    masks = torch.zeros(2, -(-vocab // 32), dtype=torch.int32, device=device)
    return slots, SampleRows(ones.cumsum(0).int() - 1, 0 * ones, 0 * ones, -ones, masks, 0 * ones)


def random_case(device, vocab, count):
    draw = random.Random(0)
    options = {
        "temperature": [0, 0.05, 0.7, 1.0, 3.0],
        "top_k": [0, 0, 1, 7, 300, vocab],
        "top_p": [1.0, 1.0, 0.9, 0.3, 1e-9],
        "min_p": [0, 0, 0.05, 1.0],
        "adjusted": [0, 1],
        "frequency_penalty": [0, 0.5],
        "presence_penalty": [0, -1.0],
        "repetition_penalty": [1.0, 1.4],
        "length": range(8),
        "stops_from": [0, 5],
        "seed_high": [0, -5, 2**31 - 1],
    }
    slots, rows = make_rows(
        device, vocab, [{k: draw.choice(v) for k, v in options.items()} for _ in range(count)], True
    )
    torch.manual_seed(0)
    entries = torch.tensor([0, 0, 1, 3, IN_PROMPT, IN_PROMPT | 2, IS_STOP])
    slots.history.copy_(entries[torch.randint(len(entries), slots.history.shape)])
    slots.bias.copy_(torch.randn(count, vocab) * (torch.rand(count, vocab) < 0.1))
    rows.masks.copy_(torch.randint(-(2**31), 2**31, rows.masks.shape))
    rows.masks[1, 3:] = 0
    rows.mask_rows.copy_(torch.randint(-3, 2, (count,)).clamp(min=-1))
    rows.nodes.copy_(torch.randint(6, (count,)))
    rows.offsets.copy_(rows.nodes)
    return (3 * torch.randn(count, vocab)).to(device), slots, rows


def test_sampling_matches_its_twin(triton_kernels, device, dtype, assert_near):
    size = (50_007, 300) if ON_GPU else (5_003, 40)
    (logits, slots, rows), (_, twin_slots, twin_rows) = random_case(device, *size), random_case(device, *size)
    logits = logits.to(dtype)
    adjusted = triton_kernels.adjust_logits(logits, slots, rows)
    torch.testing.assert_close(adjusted, reference.adjust_logits(logits, slots, rows), rtol=1e-5, atol=1e-4)

    triton_kernels.sample(logits, slots, rows, False)
    reference.sample(logits, twin_slots, twin_rows, False)
    assert rows.chosen.tolist() == twin_rows.chosen.tolist()


def test_adjustments_follow_their_definitions(device):
    settings = {
        "adjusted": 1,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.25,
        "repetition_penalty": 2,
        "temperature": 0.5,
    }
    slots, rows = make_rows(device, 5, [settings], True)
    slots.history[0] = torch.tensor([0, 2, IN_PROMPT, IN_PROMPT, 0])
    slots.bias[0, 4] = 3
    adjusted = reference.adjust_logits(torch.tensor([[4.0, 4, 4, -4, 4]], device=device), slots, rows)
    assert adjusted.tolist() == [[8, 1.5, 4, -16, 14]]


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_any_logits_give_a_token_of_the_vocabulary(triton_kernels, device, fill):
    settings = [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}, {"temperature": 1e-6, "top_p": 0.5}]
    for kernels in reference, triton_kernels:
        slots, rows = make_rows(device, 2500, settings * 3)
        logits = torch.randn(12, 2500, device=device)
        logits[:4], logits[4:8, ::2], rows.mask_rows[8:] = fill, fill, 0  # the last rows may choose nothing
        rows.chosen.fill_(-1)
        kernels.sample(logits, slots, rows, False)
        assert rows.chosen.min() >= 0 and rows.chosen.max() < 2500


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.9), (50, 1.0), (50, 0.8)])
def test_draws_pass_a_chi_square_test(triton_kernels, device, top_k, top_p):
    kernels, vocab, batches, count = (triton_kernels, 128_256, 100, 1000) if ON_GPU else (reference, 500, 1, 1500)
    torch.manual_seed(1)
    logits = 2 * torch.randn(vocab).to(device)
    exact, order = (logits.double() / 0.8).softmax(0).sort(descending=True)
    exact[top_k or vocab :] = 0
    exact /= exact.sum()
    exact[exact.cumsum(0) - exact >= top_p] = 0
    expected = exact / exact.sum() * batches * count

    slots, rows = make_rows(device, vocab, [{"temperature": 0.8, "top_k": top_k, "top_p": top_p}] * count)
    seen, logits = torch.zeros(vocab, device=device), logits.expand(count, -1).contiguous()
    for position in range(batches):
        rows.offsets.fill_(position)
        kernels.sample(logits, slots, rows, False)
        seen += rows.chosen.bincount(minlength=vocab)
    seen = seen[order]
    assert seen[expected == 0].sum() == 0

    # Tokens are pooled by rank into cells that expect at least 10 draws.
    cells = ((expected.cumsum(0) - expected) // 20).long().clamp(max=batches * count // 20 - 1)
    seen, expected = (torch.zeros_like(expected).index_add_(0, cells, x.double()) for x in (seen, expected))
    large = expected >= 10
    statistic, freedom = ((seen - expected)[large] ** 2 / expected[large]).sum(), large.sum().double() - 1
    assert freedom >= 3 and torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-4
