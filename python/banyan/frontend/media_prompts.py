"""Turns jobs that have images into jobs of token ids and multimodal items."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from banyan.frontend.job import Job
from banyan.frontend.tokenizer_manager import TokenizerManager
from banyan.frontend.validator import check_size
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError, RequestExtras
from banyan.text.tokenizer import TooManyTokens

if TYPE_CHECKING:
    from banyan.media.reader import Allowance, MediaReader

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
    return [
        await _attach(reader, manager, job, own, ordered, allowance) if own else job for job, own in zip(jobs, media)
    ]


async def _attach(
    reader: "MediaReader",
    manager: TokenizerManager,
    job: Job,
    media: Sequence[Media | None],
    ordered: bool,
    allowance: "Allowance",
) -> Job:
    options, param = job.options, job.options.name("prompt")
    if options.truncation:
        raise RequestError("`truncate_prompt_tokens` cannot cut a prompt that has images.", "truncate_prompt_tokens")
    usable = manager.capacity.context_length
    limit = 4 * usable  # so that a prompt that is only somewhat too long is told its exact length
    try:
        token_ids = job.prompt
        if isinstance(token_ids, str):
            token_ids = await manager.encoder.encode(
                token_ids, job.add_special_tokens, options.cache_salt, limit, usable
            )
        if len(token_ids) > limit:
            raise TooManyTokens(limit)
        if not ordered:
            media = reader.in_prompt_order(token_ids, list(filter(None, media)), param)
        prompt = await reader.attach(token_ids, media, options.cache_salt, limit, allowance)
    except TooManyTokens as error:
        size = f"With its images, the prompt has more than {error.bound:,} tokens"
        raise manager.validator.too_long(size, param, options.is_chat) from None
    extras = msgspec.structs.replace(options.extras or RequestExtras(), items=prompt.items)
    return replace(job, prompt=prompt.token_ids, options=replace(options, extras=extras, truncates=False))
