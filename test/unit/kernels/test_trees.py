"""The kernels that read, accept and draft trees: each on a case worked out by hand, and against its twin at random."""

import copy
from dataclasses import replace

import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.slots import BARRED, MAX_NODES, AcceptRows, Beam, Setting, Slots, Trees
from draft_trees import random_trees, skips_for

VOCAB, PAGE = 2500, 4


@pytest.fixture(params=["reference", "triton"])
def kernels(request, triton_kernels):
    return reference if request.param == "reference" else triton_kernels


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=device)


def make_slots(device, count, trees, length=96):
    matrix = torch.zeros(count, 48 + length, dtype=torch.int32, device=device)
    history = matrix.new_zeros(count, VOCAB)
    slots = Slots(matrix[:, : len(Setting)], matrix[:, 16:48], matrix[:, 48:], history, history.float(), trees, PAGE)
    slots.pages[:] = torch.randperm(count * 32, generator=torch.Generator().manual_seed(0)).view(count, 32)
    return slots


@pytest.fixture
def forked(device, ints):
    """Slot 0 has 6 tokens, 100 to 105, and the drafts 7 and 8 under the last, then 9 under 8 and 9 under 7."""
    trees = Trees(ints([[0, 7, 8, 9, 9]]), torch.tensor([skips_for([0, 0, 2, 1])], device=device))
    slots = make_slots(device, 1, trees)
    slots.tokens[0, :6], slots.pages[0, :3] = ints(range(100, 106)), ints([5, 2, 7])
    slots.settings[0, Setting.LENGTH], slots.settings[0, Setting.ADJUSTED] = 5, 1
    return slots


def test_drafts_take_the_next_places_and_the_positions_of_their_depths(kernels, forked, ints):
    tokens = kernels.prepare_tokens(forked, ints([0] * 5), ints(range(5)), ints(range(5)), Setting.LENGTH, 0)
    expected = [[105, 7, 8, 9, 9], [5, 6, 6, 7, 7], [5, 6, 7, 8, 9], [9, 10, 11, 28, 29], [0, 0, 2, 4, 6]]
    assert [column.tolist() for column in tokens] == expected
    tokens = kernels.prepare_tokens(forked, ints([0, 0]), ints([1, 4]), ints([0, 0]), Setting.PREVIOUS_LENGTH, 1)
    assert (tokens.ids.tolist(), tokens.addresses.tolist()) == ([102, 105], [21, 8])


def test_rope_shift_moves_the_positions_of_the_target_alone(kernels, forked, ints):
    forked.settings[0, Setting.ROPE_SHIFT] = -3
    rows = ints([0] * 5), ints(range(5)), ints(range(5))
    tokens = kernels.prepare_tokens(forked, *rows, Setting.LENGTH, 0)
    assert (tokens.positions.tolist(), tokens.key_indices.tolist()) == ([2, 3, 3, 4, 4], [5, 6, 7, 8, 9])
    assert kernels.prepare_tokens(forked, *rows, Setting.LENGTH, 1).positions.tolist() == [5, 6, 6, 7, 7]


@pytest.mark.parametrize(
    ("drafts", "barred", "path", "run"),
    [(4, 1, [0, 2, 3], [8, 9, 50]), (2, 1, [0, 2], [8, 9]), (4, 3, [0, 2], [8, 9]), (4, 2, [0], [8]), (0, 1, [0], [8])],
)
def test_accepted_run_follows_the_draws(kernels, forked, ints, device, drafts, barred, path, run):
    outputs = ints([[9] * 5]), ints([0]), ints(range(20))
    rows = AcceptRows(*map(ints, ([0], [drafts + 1], [drafts], [1], [0], range(10, 15))), *outputs)
    kernels.accept(forked, rows, ints([8, 9, 9, 50, 60]), ints([BARRED if i == barred else -1 for i in range(5)]))
    assert rows.paths.tolist() == [path + [-1] * (5 - len(path))]
    assert forked.tokens[0, 5:10].tolist() == [105, *run] + [0] * (4 - len(run))
    assert forked.settings[0, [Setting.PREVIOUS_LENGTH, Setting.LENGTH]].tolist() == [5, 5 + len(run)]
    assert forked.history[0].nonzero().flatten().tolist() == run
    assert (rows.tips.item(), rows.sources[10 : 10 + len(path)].tolist()) == (10 + path[-1], [10 + i for i in path])

    kv = torch.arange(8 * PAGE, device=device).view(8, 1, PAGE, 1).expand(2, 2, 8, 3, PAGE, 24).float().contiguous()
    kernels.gather_paths(kv, forked, rows.slots, rows.paths)
    addresses = [9, 10, 11, 28, 29]
    for address, node in zip(addresses, path):
        assert (kv[:, :, address // PAGE, :, address % PAGE] == addresses[node]).all()


@pytest.mark.parametrize("nodes", [1, 7, MAX_NODES])
def test_acceptance_matches_its_twin(triton_kernels, device, ints, nodes):
    torch.manual_seed(0)
    count, found = 12, []
    slots = make_slots(device, count, random_trees(count, nodes, 2, device))
    drafts = torch.randint(nodes, (count,)).clamp(min=nodes - 2)
    columns = (
        range(count),
        drafts + 1,
        drafts,
        [0] + [1] * (count - 1),
        range(0, count * nodes, nodes),
        range(count * nodes),
    )
    outputs = ints([[0] * nodes] * count), ints([0] * count), ints([0] * count * nodes)
    rows = AcceptRows(*(ints(list(column)) for column in columns), *outputs)
    chosen, masks = (
        ints(torch.randint(2, (count * nodes,)).tolist()),
        ints(torch.randint(-2, 9, (count * nodes,)).tolist()),
    )
    for kernels in reference, triton_kernels:
        own_slots, own_rows = copy.deepcopy((slots, rows))
        kernels.accept(own_slots, own_rows, chosen, masks)
        found.append([table.tolist() for table in (own_slots.settings, own_slots.tokens, *own_rows)])
    assert found[0] == found[1] and (nodes == 1 or own_rows.paths[:, 2].max() > 0)


def grow(kernels, device, levels, width, kept, vocabulary, temperature=0.0):
    count = len(levels[0]) // width
    slots = make_slots(device, count, Trees(*(table * 0 for table in random_trees(count, MAX_NODES, 2, device))))
    slots.settings[:, Setting.TEMPERATURE] = torch.tensor(temperature).view(torch.int32)
    slots.settings[:, Setting.SEED_LOW] = rows = torch.arange(count, dtype=torch.int32, device=device)
    beam, sources = Beam(rows.flip(0), torch.zeros(count, MAX_NODES, device=device), rows.repeat(width)), []
    for level, logits in enumerate(levels):
        kernels.branch(logits.to(device), vocabulary.to(device, torch.int32), slots, beam, level)
        sources.append(beam.sources.tolist())
    trees = Trees(*(table * 0 for table in random_trees(count, kept, 2, device)))
    kernels.prune(slots.trees, beam, 1 + width * len(levels), trees)
    return trees.tokens[:, 1:].tolist(), trees.skips.tolist(), sources


def test_tree_keeps_the_likeliest_paths(kernels, device):
    # The paths score: 10 0.6, 30 0.3; then 10-20 0.42, 30-30 0.27, and 10-30 only 0.12.
    levels = torch.tensor([[[0.6, 0.1, 0.3], [0.1, 0.8, 0.1]], [[0.1, 0.7, 0.2], [0.05, 0.05, 0.9]]]).log()
    found = grow(kernels, device, levels, 2, 5, torch.tensor([10, 20, 30]))
    assert found == ([[10, 20, 30, 30]], [skips_for([0, 1, 0, 3])], [[0, 0], [0, 1]])


@pytest.mark.parametrize(("depth", "width", "kept"), [(3, 1, 4), (4, 3, 8), (9, 7, 64)])
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_drafting_matches_its_twin(triton_kernels, device, depth, width, kept, temperature):
    torch.manual_seed(0)
    case = device, 3 * torch.randn(depth, 2 * width, 1500), width, kept, torch.randperm(VOCAB)[:1500], temperature
    assert grow(triton_kernels, *case) == grow(reference, *case)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [32_000, 151_936, 248_320, 262_144])
@pytest.mark.parametrize("width", [1, 4])
def test_drafting_matches_its_twin_on_a_real_vocabulary(triton_kernels, device, vocab, width):
    torch.manual_seed(0)
    case = device, 3 * torch.randn(3, 8 * width, vocab), width, 4, torch.arange(vocab)
    assert grow(triton_kernels, *case) == grow(reference, *case)


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 7, 1, 2], [3, 4, 5, 9]),  # the longest match
        ([2, 3, 9, 2, 6, 7, 8, 1, 2], [6, 7, 8, 1]),  # the latest of equals
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),  # which may run into the end
        ([1, 2, 3], [3, 3, 3, 3]),
        ([4, 1, 2, 7, 8, 9, 6, *range(10, 1500), 2, 5, 1, 2], [7, 8, 9, 6]),
    ],
)
def test_ngram_drafts_continue_the_best_match(kernels, device, ints, text, drafts):
    slots = make_slots(device, 2, random_trees(2, 5, 2, device), 1600)
    slots.tokens[1, : len(text)], slots.settings[1, Setting.LENGTH] = ints(text), len(text) - 1
    kernels.continue_matches(slots, ints([0, 1]), slots.tokens)
    assert slots.trees.tokens[1, 1:].tolist() == drafts


def test_ngram_drafts_may_come_from_before_the_slots_tokens(kernels, device, ints):
    whole = make_slots(device, 2, random_trees(2, 5, 2, device))
    texts = whole.tokens
    slots = replace(whole, tokens=texts[:, 16:])
    texts[1, 9:21] = ints([1, 2, 6, 7, 8, 9, 5, 2, 4, 3, 1, 2])
    slots.settings[1, Setting.LENGTH] = 4
    kernels.continue_matches(slots, ints([0, 1]), texts)
    assert slots.trees.tokens[1, 1:].tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("matched", "grown", "tokens", "parents"),
    [
        (12, 4, [30, 31, 32, 33, 34], [0, 1, 2, 3, 4]),
        (11, 4, [7, 8, 9, 33, 34], [0, 0, 2, 3, 4]),
        (11, 3, [7, 8, 32, 33, 34], [0, 0, 2, 3, 4]),
        (11, 1, [30, 31, 32, 33, 34], [0, 1, 2, 3, 4]),
    ],
)
def test_long_match_replaces_a_tree_and_a_shorter_one_leaves_it(kernels, device, ints, matched, grown, tokens, parents):
    trees = Trees(ints([[0, 7, 8, 9, 9, 9]] * 2), torch.tensor([skips_for([0, 0, 2, 1, 0])] * 2, device=device))
    slots = make_slots(device, 2, trees, 1600)
    text = [*range(1500), *range(30 - matched, 30)]
    slots.tokens[1, : len(text)] = ints(text)
    slots.settings[1, Setting.LENGTH] = len(text) - 1
    copied = ints([7, 7])
    kernels.copy_long_matches(slots, ints([0, 1]), grown, copied)
    assert copied.tolist() == [0, matched == 12]
    assert trees.tokens[1, 1:].tolist() == tokens
    assert trees.skips[1].tolist() == skips_for(parents)


@pytest.mark.parametrize(("members", "hidden"), [(5, 72), pytest.param(3880, 2048, marks=pytest.mark.gpu)])
def test_best_logit_of_each_class_is_made_exact(kernels, device, dtype, assert_near, members, hidden):
    torch.manual_seed(0)
    x = torch.randn(4, hidden, device=device).to(dtype)
    matrix = torch.randn(members * 64, hidden, device=device).to(dtype)
    shortlist = torch.randint(members, (3, 64), device=device) * 64 + torch.arange(64, device=device)
    rough = (-2 - torch.rand(4, members * 64, device=device)).scatter(1, shortlist, -1).to(dtype)
    rough[3] = torch.nan  # as a row of padding may be
    logits = rough.clone()
    kernels.rescore_shortlist(logits, x, matrix)
    assert_near(logits.gather(1, shortlist), (x.double() @ matrix.double().T).gather(1, shortlist))
    assert torch.equal(logits.scatter(1, shortlist, -1)[:3], rough[:3])
