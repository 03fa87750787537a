"""What the Responses and Messages APIs share on the wire."""

import orjson

from banyan.api.answer import Answer
from banyan.api.body import Json


class NamedEventsAnswer(Answer):
    """An answer with one choice, whose stream names each event by its type and simply ends."""

    TERMINATOR = b""

    def frame(self, chunk: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), orjson.dumps(chunk))
