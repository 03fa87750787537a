"""Each draw of features either gives every request the reply that it gets alone, or is refused by the table."""

import contextlib
import random
import re
import subprocess
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest
import torch

from banyan.settings.config import StartupError
from combinations import steady
from combinations.draws import AXES, FURTHER_KINDS, KINDS, LEAST, Draw, covering
from combinations.folders import Folders
from combinations.trials import Bench
from parallel.ranks import started

DRAWS = [Draw.of(seed) for seed in range(400)]
ALLOWED = [draw for draw in DRAWS if not draw.conflicts]
COVERING = covering(ALLOWED, len(KINDS) + 1)
# A few more change with each commit, so that CI goes through the others in time. A test's name gives its seed.
COMMIT = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True).stdout
QUICK = COVERING + random.Random(COMMIT).sample(ALLOWED, 3)
REACHED = {"retraction", "accepted drafts", "cache hit", "host hit", "shared span", "chunk", "jump", "abort midway"}
REACHED |= {"adapter", "image", "prompt logprobs", "update", "reload", "handoff", "long copy", "recent outputs"}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        ranks = cache(lambda: stack.enter_context(started(2, steady.__file__)))
        bench = Bench(Folders(tmp_path_factory.mktemp("models")), ranks, stack.enter_context(steady.Steady()))
        bench.run = cache(bench.run)
        yield bench


def assert_refused(bench, draw):
    with pytest.raises(StartupError, match=f"^Banyan cannot use ({'|'.join(map(re.escape, draw.conflicts))})"):
        bench.run(draw)


@pytest.mark.parametrize(
    "draw",
    [pytest.param(draw, marks=() if draw in QUICK else pytest.mark.slow, id=f"seed {draw.seed}") for draw in DRAWS],
)
def test_crowd_gets_what_each_request_gets_alone_or_is_refused(bench, draw):
    print(draw)
    if draw.conflicts:
        assert_refused(bench, draw)
    else:
        bench.run(draw)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["4-bit", "fp8"])
@pytest.mark.parametrize("kind", FURTHER_KINDS)
def test_further_family_takes_a_head_adapters_quantized_weights_two_ranks_and_the_host_tier(bench, kind, weights):
    split = "ep" if FURTHER_KINDS[kind].experts and weights == "fp8" else "tp"
    features = {"drafts": "eagle3 tree", "adapters": True, "split": split, "prefixes": "host tier"}
    draw = LEAST._replace(seed=1, kind=kind, weights=weights, chunk=13, page=4, overlap=True, **features)
    assert {"accepted drafts", "adapter", "host hit"} <= bench.run(draw)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tp", "dp attention"])
@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.assistant])
def test_assistant_drafts_on_two_ranks_behind_the_host_tier(bench, kind, split):
    features = {"drafts": "assistant tree", "split": split, "prefixes": "host tier"}
    draw = LEAST._replace(seed=1, kind=kind, chunk=13, page=4, overlap=True, **features)
    assert {"accepted drafts", "cache hit"} <= bench.run(draw)


def test_quick_draws_reach_what_they_are_for(bench):
    assert REACHED.difference(*map(bench.run, COVERING)) == set()


def test_quick_draws_cover_every_value_and_most_pairs():
    covered, possible = (set().union(*(draw.pairs for draw in draws)) for draws in (COVERING, ALLOWED))
    assert all(set(values) <= {getattr(draw, axis) for draw in COVERING} for axis, values in AXES.items())
    assert len(covered) > 0.5 * len(possible)


def test_each_pair_that_the_axes_can_make_is_refused_by_name(bench):
    draws = [
        LEAST._replace(**dict(zip(axes, values)))
        for axes in combinations(AXES, 2)
        for values in product(*map(AXES.get, axes))
    ]
    by_pair = {draw.conflicts[0]: draw for draw in draws if draw.is_meaningful and len(draw.conflicts) == 1}
    assert len(by_pair) == 15
    for draw in by_pair.values():
        assert_refused(bench, draw)


def test_roundings_forgive_noise_and_nothing_more():
    roundings = steady.Roundings()
    roundings.begin(LEAST.config("model"))
    edge = 1.0625  # between the codes 1 and 1.125
    vectors = torch.tensor([[edge - 1e-6, 2], [edge + 1e-6, 2], [edge + 1e-3, 2]])
    assert roundings.narrowed(vectors, torch.float8_e4m3fn).float()[:, 0].tolist() == [1, 1, 1.125]
