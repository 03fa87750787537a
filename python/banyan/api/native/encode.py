"""/encode and /classify."""

from typing import Any

from banyan.api.endpoint import Endpoint
from banyan.api.openai.conversation import ConversationFields
from banyan.api.pooling import PoolingBody, VectorAnswer, check_dimensions, pool, pooling_for
from banyan.api.prompts import Texts, TokenIds, is_batch, list_prompts
from banyan.api.service import Service
from banyan.api.text_files import load_uploads
from banyan.chat.reply import Reply
from banyan.protocol.capacity import Pooling
from banyan.protocol.messages import RequestError


class EncodeBody(PoolingBody, ConversationFields):
    REFUSED = {**PoolingBody.REFUSED, **ConversationFields.REFUSED}

    text: Texts | None = None
    input_ids: TokenIds | None = None
    dimensions: int | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = False  # a conversation is judged as it stands


class EncodeAnswer(VectorAnswer):
    def __init__(self, body: EncodeBody, reply: Reply, pooling: Pooling) -> None:
        super().__init__(reply, pooling, body.dimensions)
        self._is_list = is_batch(body.text or body.input_ids or "")

    def whole(self) -> Any:
        vectors = self.vectors()
        entries = ({"embedding": row.tolist(), "meta_info": self.meta_info(i)} for i, row in enumerate(vectors))
        return self.lazy_list(entries, *vectors.shape) if self._is_list else next(entries)


async def encode(service: Service, body: EncodeBody) -> EncodeAnswer:
    """The model's vector for one prompt or for several: an embedding, or a classifier's scores."""
    pooling = pooling_for(service, "embed", "classify")
    check_dimensions(body.dimensions, pooling)
    fields = {"text": body.text, "input_ids": body.input_ids, "messages": body.messages or None}
    given: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    if len(given) != 1:
        raise RequestError("Send exactly one of `text`, `input_ids` and `messages`.", "text")
    [(param, source)] = given.items()
    if body.messages:
        service.need_tokenizer(param)
        await load_uploads(service, await service.lane.run_or_inline(body.files))
        source = await service.lane.run(lambda: service.chat_model.prepare(body.conversation()).text)
    special = body.add_special_tokens and not body.messages  # a template writes its own
    reply = await pool(service, body, list_prompts(source, param), param, add_special_tokens=special)
    return EncodeAnswer(body, reply, pooling)


async def classify(service: Service, body: EncodeBody) -> EncodeAnswer:
    """A classifier's or a reward model's raw scores, for one prompt, for several, or for a conversation."""
    pooling_for(service, "classify")
    return await encode(service, body)


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/encode",), EncodeBody, encode, ("POST", "PUT")),
    Endpoint(("/classify",), EncodeBody, classify, ("POST", "PUT")),
]
