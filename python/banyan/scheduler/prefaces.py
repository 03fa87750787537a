"""Lays out the slot of a request whose text attends across to something else, which then comes first."""

import hashlib

from msgspec.structs import replace

from banyan.cache.keys import encode
from banyan.protocol.capacity import Capacity, EncoderDecoder, picture_places, preface_places
from banyan.protocol.messages import GenerateRequest, Hooks, Span
from banyan.protocol.plan import Preface, View


def lay_out(source: GenerateRequest, capacity: Capacity) -> tuple[GenerateRequest, Preface | None]:
    """The request, with a token for each place of its slot."""
    if capacity.encoder_decoder:
        return _before_decoder(source, capacity.encoder_decoder)
    if capacity.crosses_to_pictures and source.hooks and source.hooks.pictures:
        return _after_pictures(source, source.hooks)
    return source, None


def _before_decoder(source: GenerateRequest, model: EncoderDecoder) -> tuple[GenerateRequest, Preface]:
    """The prompt is the encoder's input, and the text begins with the decoder's start tokens."""
    prompt = source.token_ids
    places = preface_places(len(prompt))
    token_ids = [*prompt, *[0] * (places - len(prompt)), *model.start_ids]
    span = Span(0, places, hashlib.sha256(encode(prompt)).digest(), whole=True)
    preface = Preface(places, range(len(prompt)), (View(places, 0, len(prompt)),))
    return replace(source, token_ids=token_ids, spans=(span,)), preface


def _after_pictures(source: GenerateRequest, hooks: Hooks) -> tuple[GenerateRequest, Preface]:
    """From its own token on, the text sees a picture, with any that came straight before it, until the next."""
    *starts, places = picture_places(hooks.pictures)
    moved, spans = [], []
    views: list[View] = []
    for picture, start, after in zip(hooks.pictures, starts, [*starts[1:], places]):
        moved.append(replace(picture, start=start, length=picture.grid[0] * picture.grid[1]))
        spans.append(Span(start, after, b"%b at %d" % (picture.digest, start), whole=True))
        first = places + picture.start
        views.append(View(first, views[-1].start if views and views[-1].first == first - 1 else start, moved[-1].stop))
    # These say in the cache's key which of the text's tokens each picture belongs to.
    spans += [Span(places + each.start, places + each.stop, each.digest) for each in hooks.pictures]
    token_ids, logprobs = [0] * places + source.token_ids, source.logprobs
    if logprobs and logprobs.prompt_start is not None:
        logprobs = replace(logprobs, prompt_start=places + logprobs.prompt_start)
    hooks, preface = replace(hooks, pictures=tuple(moved)), Preface(places, range(places, len(token_ids)), tuple(views))
    return replace(source, token_ids=token_ids, logprobs=logprobs, hooks=hooks, spans=tuple(spans)), preface
