"""Turns jobs that have images into jobs of token ids and multimodal items."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from banyan.frontend.job import Job
from banyan.frontend.tokenizer_manager import TokenizerManager
from banyan.frontend.validator import check_size
from banyan.media.parts import Media, TooManyPixels
from banyan.protocol.messages import RequestError, RequestExtras
from banyan.text.tokenizer import TooManyTokens

if TYPE_CHECKING:
    from banyan.media.reader import Expanded, MediaReader

MAX_MEDIA = 1 << 16
MAX_MEDIA_CHARACTERS = 1 << 31  # an image that a batch's prompts share is read for each


async def attach_media(
    reader: "MediaReader",
    manager: TokenizerManager,
    jobs: Sequence[Job],
    media: Sequence[Sequence[Media | None]],
    ordered: bool,
) -> list[Job]:
    manager.validator.check_jobs(jobs)
    given = [each for own in media for each in own if each]
    check_size(len(given), MAX_MEDIA, "images and videos over all its prompts", jobs[0].options.name("prompt"))
    characters = sum(len(source) for each in given for source in each.sources)
    check_size(characters, MAX_MEDIA_CHARACTERS, "characters of images over all the prompts", given[0].where)
    allowance = reader.allowance()
    limit = 4 * manager.capacity.context_length  # so that a prompt that is only somewhat too long is told its length
    gathered = {}
    for index, (job, own) in enumerate(zip(jobs, media)):
        if own:
            with _as_overflow(manager, job):
                token_ids = await _encode(manager, job, limit)
                if not ordered:
                    own = reader.in_prompt_order(token_ids, list(filter(None, own)), job.options.name("prompt"))
                gathered[index] = await reader.gather(token_ids, own, job.options.cache_salt, allowance)
    attached = list(jobs)
    for index, prompt in gathered.items():
        with _as_overflow(manager, jobs[index]):
            attached[index] = _with_prompt(jobs[index], await reader.expand(prompt, limit, allowance))
    return attached


async def _encode(manager: TokenizerManager, job: Job, limit: int) -> list[int]:
    if job.options.truncation:
        raise RequestError("`truncate_prompt_tokens` cannot cut a prompt that has images.", "truncate_prompt_tokens")
    token_ids = job.prompt
    if isinstance(token_ids, str):
        usable = manager.capacity.context_length
        salt = job.options.cache_salt
        token_ids = await manager.encoder.encode(token_ids, job.add_special_tokens, salt, limit, usable)
    if len(token_ids) > limit:
        raise TooManyTokens(limit)
    return token_ids


def _with_prompt(job: Job, prompt: "Expanded") -> Job:
    extras = msgspec.structs.replace(job.options.extras or RequestExtras(), items=prompt.items)
    return replace(job, prompt=prompt.token_ids, options=replace(job.options, extras=extras, truncates=False))


@contextmanager
def _as_overflow(manager: TokenizerManager, job: Job) -> Iterator[None]:
    """Too many pixels get an overflow's code and words too, so that an agent drops old turns and can go on."""
    param = job.options.name("prompt")
    try:
        yield
    except TooManyTokens as error:
        size = f"With its images, the prompt has more than {error.bound:,} tokens"
        raise manager.validator.too_long(size, param, job.options.is_chat) from None
    except TooManyPixels as error:
        context = f"this model's maximum context length is {manager.capacity.max_request_tokens} tokens"
        message = f"{error} That overflows the context, even though {context}. Send fewer or smaller images."
        raise RequestError(message, param, code="context_length_exceeded") from None
