"""Lays out the slot of a request whose text attends across to something else, which then comes first."""

import hashlib

from msgspec.structs import replace

from banyan.cache.keys import encode
from banyan.messages import Capacity, EncoderDecoder, GenerateRequest, Span, preface_places
from banyan.plan import Preface, View


def lay_out(source: GenerateRequest, capacity: Capacity) -> tuple[GenerateRequest, Preface | None]:
    """The request, with a token for each place of its slot."""
    return _before_decoder(source, capacity.encoder_decoder) if capacity.encoder_decoder else (source, None)


def _before_decoder(source: GenerateRequest, model: EncoderDecoder) -> tuple[GenerateRequest, Preface]:
    """The prompt is the encoder's input, and the text begins with the decoder's start tokens."""
    prompt = source.token_ids
    places = preface_places(len(prompt))
    token_ids = [*prompt, *[0] * (places - len(prompt)), *model.start_ids]
    span = Span(0, places, hashlib.sha256(encode(prompt)).digest(), whole=True)
    preface = Preface(places, range(len(prompt)), (View(places, 0, len(prompt)),))
    return replace(source, token_ids=token_ids, spans=(span,)), preface
