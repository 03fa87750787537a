"""What the host computes between a step's forward pass and its sampling: grammar masks, and custom processors' calls.

The step before has been committed by then, so the host has every token that these rows follow.
"""

from banyan.grammar.masks import Grammars
from banyan.grammar.trees import mask_drafts
from banyan.protocol.messages import Finish
from banyan.protocol.plan import Processing, TokenMasks
from banyan.scheduler.step import ScheduledStep


def grammar_masks(grammars: Grammars, step: ScheduledStep) -> tuple[TokenMasks | None, dict[int, Finish | list[int]]]:
    """What the step's rows may sample, and for the rows where a grammar leaves no choice, what it dictates."""
    matchers = {}
    for row, allocation in enumerate(step.rows):
        request = allocation.request
        if request.matcher and step.plan.samples[row] and request.status == "running":
            matchers[row] = request.matcher
    if not matchers:
        return None, {}
    rows = [row for row, matcher in matchers.items() if matcher.restricts]
    bits, outcomes = grammars.masks([matchers[row] for row in rows])
    masks = TokenMasks(rows, bits)
    dictated = {row: outcome for row, outcome in zip(rows, outcomes) if outcome}
    if step.plan.drafts:
        trees = {row: (matcher, None if row in dictated else step.rows[row].tree) for row, matcher in matchers.items()}
        masks = mask_drafts(grammars, masks, list(step.plan.drafts), trees)
    return masks, dictated


def processor_calls(step: ScheduledStep) -> list[Processing]:
    calls = []
    for row, allocation in enumerate(step.rows):
        request = allocation.request
        extras = request.source.extras
        if not (extras and extras.processor and step.plan.samples[row]) or request.status == "finished":
            continue
        prompt = request.encoder_kv.prompt if request.encoder_kv else range(request.num_prompt)
        prompt_ids = [] if extras.embeds else request.prompt.token_ids[prompt.start : prompt.stop]
        calls.append(Processing(row, extras.processor, extras.params, prompt_ids, request.output.copy()))
    return calls
