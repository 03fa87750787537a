"""The scheduler's record of a step in flight."""

from dataclasses import dataclass, field
from typing import NamedTuple

from banyan.protocol.messages import Finish
from banyan.protocol.plan import StepPlan
from banyan.scheduler.request import Allocation


class Verification(NamedTuple):
    offer: int  # among Capacity.drafts
    drafts: int


@dataclass(slots=True)
class ScheduledStep:
    plan: StepPlan
    rows: list[Allocation]
    counts: list[int]  # the positions that each row computes, any encoder KV included
    verifying: dict[int, Verification]  # by row
    # By row: the end of its request, or the tokens that must come next, where a grammar leaves no choice.
    dictated: dict[int, Finish | list[int]] = field(default_factory=dict)
    # Memory that must outlast the step:
    leaving: list[Allocation] = field(default_factory=list)
    duplicates: list[int] = field(default_factory=list)
