"""A step between its launch and its collection: what is on its way to the host, and the result that it makes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from banyan.protocol.messages import Finish
from banyan.protocol.plan import StepPlan, StepResult, Tree
from banyan.runner.batch import Rows
from banyan.runner.host_copies import Stopwatch
from banyan.runner.outputs.logprobs import Scores
from banyan_kernel.slots import ancestors


@dataclass(slots=True)
class InFlightStep:
    plan: StepPlan
    rows: Rows
    tokens: int  # that the step was padded to
    commits: bool = False  # as in Step
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)  # with their rows
    scored: list[int] = field(default_factory=list)  # the rows of logits in `scores`
    scores: Scores | None = None
    chosen: Tensor | None = None
    paths: Tensor | None = None  # if the step verifies drafts
    trees: list[Tensor] = field(default_factory=list)  # the tokens and the skips, if the plan asks
    copied: Tensor | None = None  # as in StepResult
    states: Tensor | None = None  # of the rows that the plan captures, end to end, or a pooled vector for each row
    failures: dict[int, Finish] = field(default_factory=dict)
    stopwatch: Stopwatch | None = None
    wait: Callable[[], None] | None = None

    def logit_rows(self) -> list[range]:
        """Those of each row, the root's first."""
        ends = (self.rows.drafts + 1).cumsum().tolist()
        return list(map(range, [0, *ends], ends))

    def collect(self) -> StepResult:
        assert self.wait is not None, "the step has not been sampled"
        self.wait()
        if self.chosen is None:
            return self._without_tokens()
        chosen = self.chosen.tolist()
        runs = self._accepted_logit_rows()
        token_ids = [[chosen[logit_row] for logit_row in run] for run in runs]
        seconds = self.stopwatch.seconds() if self.stopwatch else None
        copied = () if self.copied is None else self.copied.tolist()
        result = StepResult(self.plan.step, token_ids, copied=copied, failures=self.failures, seconds=seconds)
        if self.scores is not None:
            logprobs = dict(zip(self.scored, self.scores.read()))
            for row, run in enumerate(runs):
                if run and run[0] in logprobs:
                    result.logprobs[row] = [logprobs[logit_row] for logit_row in run]
        for row, scores in self.prompt_scores:
            result.prompt_logprobs.setdefault(row, []).extend(scores.read())
        if self.states is not None:
            counts = [self.plan.counts[row] for row in self.plan.captures]
            for row, states in zip(self.plan.captures, self.states.split(counts)):
                result.states[row] = states.numpy()
        if self.trees and self.plan.drafting:
            all_tokens, all_skips = (table.tolist() for table in self.trees)
            for row, tokens, skips in zip(self.plan.drafting.reported, all_tokens, all_skips):
                parents = [ancestors(node, skips[node])[-1] for node in range(1, len(skips))]
                result.trees[row] = Tree(tokens[1:], parents)
        return result

    def _accepted_logit_rows(self) -> list[list[int]]:
        """For each row, the rows of logits whose draws make up its run."""
        if self.paths is None:
            return [[row] if samples else [] for row, samples in enumerate(self.plan.samples)]
        runs = []
        for logit_rows, path, samples in zip(self.logit_rows(), self.paths.tolist(), self.plan.samples):
            runs.append([logit_rows[node] for node in path if node >= 0] if samples else [])
        return runs

    def _without_tokens(self) -> StepResult:
        """Of a model that pools, or of an earlier stage of a pipeline."""
        result = StepResult(self.plan.step, [[] for _ in self.plan.slots])
        if self.states is not None:
            vectors = self.states.numpy()
            result.states.update((pool.row, vectors[pool.row]) for pool in self.plan.pools)
        return result
