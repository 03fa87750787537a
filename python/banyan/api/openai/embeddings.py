"""/v1/embeddings."""

import base64
from typing import Literal

from banyan.api.body import Json
from banyan.api.endpoint import Endpoint
from banyan.api.pooling import PoolingBody, VectorAnswer, check_dimensions, pool, pooling_for
from banyan.api.prompts import Texts, TokenIds, list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Reply
from banyan.protocol.capacity import Pooling
from banyan.protocol.messages import RequestError


class EmbeddingBody(PoolingBody):
    input: Texts | TokenIds
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    use_activation: bool | None = None
    normalize: bool | None = None  # its older name


class EmbeddingAnswer(VectorAnswer):
    def __init__(self, service: Service, body: EmbeddingBody, reply: Reply, pooling: Pooling) -> None:
        super().__init__(reply, pooling, body.dimensions)
        self._model = service.model_name
        self._as_base64 = body.encoding_format == "base64"

    def whole(self) -> Json:
        vectors = self.vectors().astype("<f4", copy=False)
        tokens = self.reply.usage().prompt_tokens
        embeddings = (base64.b64encode(row.tobytes()).decode() if self._as_base64 else row.tolist() for row in vectors)
        entries = ({"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(embeddings))
        data = self.lazy_list(entries, *vectors.shape)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self._model, "usage": usage}


async def embeddings(service: Service, body: EmbeddingBody) -> EmbeddingAnswer:
    """The embedding of one text or of several."""
    pooling = pooling_for(service, "embed")
    check_dimensions(body.dimensions, pooling)
    for param, asked in ("use_activation", body.use_activation), ("normalize", body.normalize):
        if asked not in (None, pooling.normalized):
            raise RequestError(f"`{param}` cannot change whether this checkpoint's vectors are normalized.", param)
    prompts = list_prompts(body.input, "input")
    reply = await pool(service, body, prompts, "input", add_special_tokens=body.add_special_tokens)
    return EmbeddingAnswer(service, body, reply, pooling)


ENDPOINT = Endpoint(("/v1/embeddings",), EmbeddingBody, embeddings)
