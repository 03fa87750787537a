"""Turns jobs that have images into jobs of token ids and pictures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from banyan.frontend.job import Job
from banyan.frontend.tokenizer_manager import TokenizerManager
from banyan.media.parts import Media
from banyan.protocol.messages import RequestExtras

if TYPE_CHECKING:
    from banyan.media.reader import MediaReader


async def show_media(
    reader: "MediaReader",
    manager: TokenizerManager,
    jobs: Sequence[Job],
    media: Sequence[Sequence[Media | None]],
    ordered: bool,
) -> list[Job]:
    manager.validator.check_jobs(jobs)
    # Well past the context, so that a prompt that is only somewhat too long is told its exact length.
    limit, allowance, done = 4 * manager.capacity.context_length, reader.allowance(), []
    for job, own in zip(jobs, media):
        if not own:
            done.append(job)
            continue
        options, param, shown = job.options, job.options.name("prompt"), None
        token_ids = job.prompt if isinstance(job.prompt, list) else None
        if isinstance(job.prompt, str):
            token_ids = await manager.encoder.encode(job.prompt, job.add_special_tokens, options.cache_salt, limit)
        if token_ids is not None and len(token_ids) <= limit:
            own = own if ordered else reader.in_prompt_order(token_ids, list(filter(None, own)), param)
            shown = await reader.show(token_ids, own, options.cache_salt, limit, allowance)
        if shown is None:
            size = f"With its images, the prompt has more than {limit:,} tokens"
            raise manager.validator.too_long(size, param, options.is_chat)
        extras = msgspec.structs.replace(options.extras or RequestExtras(), pictures=shown.pictures)
        done.append(replace(job, prompt=shown.token_ids, options=replace(options, extras=extras, truncates=False)))
    return done
