"""How well a student drafts: the loss that it learns from, and the acceptance that it would have.

A draft's origin is the position in a sample from which its chain starts.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from banyan.models.transformer import Transformer
from banyan.training.batches import PaddedBatch
from banyan.training.student import DEPTH, Student
from banyan.training.teacher import teach

DEPTH_WEIGHTS = [0.8**depth for depth in range(DEPTH)]


def loss(student: Student, target: Transformer, batch: PaddedBatch) -> Tensor:
    """The cross-entropy to the target's distribution over the draft vocabulary, averaged over depths and origins."""
    lesson = teach(target, batch.tokens, student.taps)
    wanted = target.capped(F.linear(lesson.final.to(student.dtype), student.output)).softmax(2)
    terms = []
    logits_by_depth = student.unroll(batch.tokens, lesson.tapped)
    for depth, (logits, counted) in enumerate(zip(logits_by_depth, _counted(batch))):
        entropies = -(wanted.roll(-1 - depth, 1) * logits.log_softmax(2, dtype=torch.float32)).sum(2)
        terms.append(DEPTH_WEIGHTS[depth] * (entropies * counted).sum() / counted.sum().clamp(min=1))
    return torch.stack(terms).sum() / sum(DEPTH_WEIGHTS)


@torch.no_grad()
def hits(student: Student, target: Transformer, batch: PaddedBatch) -> Tensor:
    """[DEPTH, rows, width]: whether the first draft at each depth and origin is the target's first choice."""
    lesson = teach(target, batch.tokens, student.taps)
    chosen = target.head(lesson.final.flatten(0, 1)).argmax(1).view(lesson.final.shape[:2])
    drafts = [student.vocabulary[logits.argmax(2)] for logits in student.unroll(batch.tokens, lesson.tapped)]
    return torch.stack([draft == chosen.roll(-1 - depth, 1) for depth, draft in enumerate(drafts)])


def acceptance(student: Student, target: Transformer, batches: list[PaddedBatch]) -> list[float]:
    """For each depth, the share of drafts that are right, of those whose earlier drafts were."""
    right, tried = torch.zeros(2, DEPTH, device=student.vocabulary.device)
    for batch in batches:
        alive = torch.ones_like(batch.scored)
        for depth, (hit, counted) in enumerate(zip(hits(student, target, batch), _counted(batch))):
            tried[depth] += (alive & counted).sum()
            alive = alive & counted & hit
            right[depth] += alive.sum()
    return (right / tried.clamp(min=1)).tolist()


def _counted(batch: PaddedBatch) -> Iterator[Tensor]:
    """For each depth, the origins whose drafts so far lie within an answer."""
    counted = torch.ones_like(batch.scored)
    for depth in range(DEPTH):
        counted = counted & batch.scored.roll(-1 - depth, 1)
        yield counted
