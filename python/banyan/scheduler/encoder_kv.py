"""Lays out the slot of a request whose text attends across to something else, which then comes first."""

import hashlib

from msgspec.structs import replace

from banyan.cache.keys import encode
from banyan.protocol.capacity import Capacity, EncoderDecoder, picture_places, preface_places
from banyan.protocol.messages import GenerateRequest, RequestExtras, Span
from banyan.protocol.plan import CrossAttentionRange, EncoderKV


def lay_out(source: GenerateRequest, capacity: Capacity) -> tuple[GenerateRequest, EncoderKV | None]:
    """The request, with a token for each place of its slot."""
    if capacity.encoder_decoder:
        return _before_decoder(source, capacity.encoder_decoder)
    if capacity.crosses_to_pictures and source.extras and source.extras.pictures:
        return _after_pictures(source, source.extras)
    return source, None


def _before_decoder(source: GenerateRequest, model: EncoderDecoder) -> tuple[GenerateRequest, EncoderKV]:
    """The prompt is the encoder's input, and the text begins with the decoder's start tokens."""
    prompt = source.token_ids
    places = preface_places(len(prompt))
    token_ids = [*prompt, *[0] * (places - len(prompt)), *model.start_ids]
    span = Span(0, places, hashlib.sha256(encode(prompt)).digest(), whole=True)
    preface = EncoderKV(places, range(len(prompt)), (CrossAttentionRange(places, 0, len(prompt)),))
    return replace(source, token_ids=token_ids, spans=(span,)), preface


def _after_pictures(source: GenerateRequest, extras: RequestExtras) -> tuple[GenerateRequest, EncoderKV]:
    """From its own token on, the text sees a picture, with any that came straight before it, until the next."""
    *starts, places = picture_places(extras.pictures)
    moved, spans = [], []
    views: list[CrossAttentionRange] = []
    for picture, start, after in zip(extras.pictures, starts, [*starts[1:], places]):
        moved.append(replace(picture, start=start, length=picture.grid[0] * picture.grid[1]))
        spans.append(Span(start, after, b"%b at %d" % (picture.digest, start), whole=True))
        first = places + picture.start
        views.append(
            CrossAttentionRange(
                first, views[-1].start if views and views[-1].first == first - 1 else start, moved[-1].stop
            )
        )
    # These say in the cache's key which of the text's tokens each picture belongs to.
    spans += [Span(places + each.start, places + each.stop, each.digest) for each in extras.pictures]
    token_ids, logprobs = [0] * places + source.token_ids, source.logprobs
    if logprobs and logprobs.prompt_start is not None:
        logprobs = replace(logprobs, prompt_start=places + logprobs.prompt_start)
    extras, preface = (
        replace(extras, pictures=tuple(moved)),
        EncoderKV(places, range(places, len(token_ids)), tuple(views)),
    )
    return replace(source, token_ids=token_ids, logprobs=logprobs, extras=extras, spans=tuple(spans)), preface
