"""Takes the luck out of a comparison, in this process and, run as a program, in another rank."""

import bisect
import contextlib
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

import banyan_kernel
from banyan.models.fallback import attention
from banyan_kernel.attention.worklist import WorkPlanner
from banyan_kernel.reference import drafting, matmul, mla, pointwise
from banyan_kernel.weights import narrowed
from parallel.ranks import follow_each

FEW = [40, 41, 42, 43]  # the letters I to L
NOISE = 1e-4  # of a vector's largest element


class Roundings:
    """Float32 noise between two shapes of batch can push an element over the edge between two FP8 codes, and all that
    follows then differs by percents. So a vector that equals an earlier one, but for that noise, is rounded as that one
    was. A vector that is wrong finds no match, and the comparison needs no more tolerance than without FP8."""

    def __init__(self):
        self._seed, self._seen = None, {}

    def begin(self, config):
        if config.chat.random_seed != self._seed:
            self._seed, self._seen = config.chat.random_seed, defaultdict(lambda: ([], []))

    def narrowed(self, x, dtype):
        if dtype != torch.float8_e4m3fn:
            return narrowed(x, dtype)
        vectors = x.flatten(0, -2).numpy().copy()
        keys, seen = self._seen[x.shape[-1]]
        direction = np.cos(np.arange(x.shape[-1])) / x.shape[-1]  # so that keys differ by less than their vectors do
        bounds = NOISE * np.abs(vectors).max(1)
        for vector, key, bound in zip(vectors, (vectors @ direction).tolist(), bounds.tolist()):
            near = seen[bisect.bisect_left(keys, key - bound) : bisect.bisect_right(keys, key + bound)]
            if near and (distances := np.abs(np.array(near) - vector).max(1)).min() <= bound:
                vector[:] = near[distances.argmin()]
            elif np.isfinite(key):
                keys.insert(at := bisect.bisect(keys, key), key)
                seen.insert(at, vector)
        return narrowed(torch.from_numpy(vectors).view(x.shape), dtype)


class Steady(contextlib.ExitStack):
    """While it is entered, roundings are remembered, and what tiny models seldom do is made common: random heads favour
    FEW, as most requests do, a short match is copied from, and attention reads a shared span once however little that
    saves."""

    def __init__(self):
        super().__init__()
        self.roundings, self.spans = Roundings(), 0

    def __enter__(self):
        branch, find_spans = banyan_kernel.branch, WorkPlanner._spans

        def favour(logits, *rest):
            logits[:, FEW[0] : FEW[-1] + 1] += 9
            branch(logits, *rest)

        def share(planner, *rows):
            spans = find_spans(replace(planner, min_saving=0, token_cost=0), *rows)
            self.spans += len(spans)
            return spans

        self.enter_context(mock.patch.object(banyan_kernel, "branch", favour))
        self.enter_context(mock.patch.object(drafting, "LONG_MATCH", 3))
        self.enter_context(mock.patch.object(WorkPlanner, "_spans", share))
        for module in attention, mla, pointwise, matmul:
            self.enter_context(mock.patch.object(module, "narrowed", self.roundings.narrowed))
        return self


if __name__ == "__main__":
    with Steady() as steady:
        follow_each(steady.roundings.begin)
