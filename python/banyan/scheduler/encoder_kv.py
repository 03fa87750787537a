"""Lays out the slot of a request with cross attention: the encoder KV comes first, and the text follows."""

import hashlib

from msgspec.structs import replace

from banyan.cache.keys import encode
from banyan.protocol.capacity import Capacity, EncoderDecoder, encoder_kv_length, encoder_kv_starts
from banyan.protocol.messages import GenerateRequest, RequestExtras, Span
from banyan.protocol.plan import CrossAttentionRange, EncoderKV


def lay_out(source: GenerateRequest, capacity: Capacity) -> tuple[GenerateRequest, EncoderKV | None]:
    """The request, with a token for each position of its slot."""
    if capacity.encoder_decoder:
        return _before_decoder(source, capacity.encoder_decoder)
    if capacity.crosses_to_images and source.extras and source.extras.items:
        return _after_images(source, source.extras)
    return source, None


def _before_decoder(source: GenerateRequest, model: EncoderDecoder) -> tuple[GenerateRequest, EncoderKV]:
    """The prompt is the encoder's input, and the text begins with the decoder's start tokens."""
    prompt = source.token_ids
    length = encoder_kv_length(len(prompt))
    padding = [0] * (length - len(prompt))
    span = Span(0, length, hashlib.sha256(encode(prompt)).digest(), whole=True)
    whole_prompt = CrossAttentionRange(first=length, start=0, stop=len(prompt))
    laid_out = replace(source, token_ids=[*prompt, *padding, *model.start_ids], spans=(span,))
    return laid_out, EncoderKV(length, range(len(prompt)), (whole_prompt,))


def _after_images(source: GenerateRequest, extras: RequestExtras) -> tuple[GenerateRequest, EncoderKV]:
    """From its own token on, the text sees an image, with any that came straight before it, until the next."""
    *starts, length = encoder_kv_starts(extras.items)
    moved_items = []
    spans = []
    ranges: list[CrossAttentionRange] = []
    for item, start, next_start in zip(extras.items, starts, [*starts[1:], length]):
        moved = replace(item, start=start, length=item.grid[0] * item.grid[1])
        moved_items.append(moved)
        spans.append(Span(start, next_start, b"%b at %d" % (item.digest, start), whole=True))
        first = length + item.start
        follows_another = bool(ranges) and ranges[-1].first == first - 1
        ranges.append(CrossAttentionRange(first, ranges[-1].start if follows_another else start, moved.stop))
    # These spans say in the cache's key which of the text's tokens each image belongs to.
    spans += [Span(length + item.start, length + item.stop, item.digest) for item in extras.items]

    token_ids = [0] * length + source.token_ids
    logprobs = source.logprobs
    if logprobs and logprobs.prompt_start is not None:
        logprobs = replace(logprobs, prompt_start=length + logprobs.prompt_start)
    extras = replace(extras, items=tuple(moved_items))
    laid_out = replace(source, token_ids=token_ids, logprobs=logprobs, extras=extras, spans=tuple(spans))
    return laid_out, EncoderKV(length, range(length, len(token_ids)), tuple(ranges))
