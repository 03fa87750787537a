"""What chat and completions share: request fields, the envelope of a reply, and usage."""

import secrets
import time
from abc import abstractmethod
from typing import Any

from banyan.api.answer import Answer
from banyan.api.body import Json, Shape
from banyan.api.fields import FormatFields, RoutingFields, SamplingFields
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply
from banyan.frontend.job import Options


class StreamOptions(Shape):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(SamplingFields, FormatFields, RoutingFields):
    REFUSED = {
        **SamplingFields.REFUSED,
        "logits_processors": "Use `custom_logit_processor`.",
        "return_hidden_states": "Use /generate.",
        "truncate_prompt_tokens": "Shorten the prompt.",
        "prompt_logprobs": "Use `echo` with `logprobs` on /v1/completions.",
    }

    model: str | None = None
    lora_path: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    priority: int = 0
    cache_salt: str = ""
    custom_logit_processor: str | None = None
    rid: str | None = None
    request_id: str | None = None

    def options(self, service: Service, **others: Any) -> Options:
        own: Json = {"max_tokens": self.max_tokens, "min_tokens": self.min_tokens, "stream": self.stream}
        own |= {"priority": self.priority, "cache_salt": self.cache_salt} | self.routing()
        own["adapter"] = service.adapters.choose(self.model, self.lora_path)
        return self.build_options(self.seed, extras=self.extras(self.custom_logit_processor), **own | others)


class ChoicesAnswer(Answer):
    """A reply that is a list of choices with their usage."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, service: Service, body: GenerationBody, reply: Reply) -> None:
        super().__init__(reply, body.stream)
        self._returns_ids = body.return_token_ids
        options = body.stream_options or StreamOptions()
        self._usage_always = bool(options.continuous_usage_stats)
        self._usage_last = bool(options.include_usage)
        self._envelope: Json = {
            "id": body.rid or body.request_id or self.ID_PREFIX + secrets.token_hex(16),
            "object": self.CHUNK_OBJECT,
            "created": int(time.time()),
            "model": service.name_for(reply),
        }
        reply.labels = [self._envelope["id"]] * len(reply.labels)
        if self._usage_last:
            self._envelope["usage"] = None

    @abstractmethod
    def content(self, choice: Choice) -> Json:
        """The fields of a finished choice that hold what it said."""

    def whole(self) -> Json:
        choices = [{"index": choice.index, **self.content(choice), **ending(choice)} for choice in self.reply.choices]
        if self._returns_ids:
            for entry, choice in zip(choices, self.reply.choices):
                entry |= {"prompt_token_ids": choice.request.token_ids, "token_ids": choice.token_ids}
        return self._envelope | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def closing(self) -> list[Json]:
        return [self._envelope | {"choices": [], "usage": self._usage()}] if self._usage_last else []

    def _chunk(self, entry: Json) -> Json:
        chunk = self._envelope.copy()
        chunk["choices"] = [entry]
        if self._usage_always:
            chunk["usage"] = self._usage()
        return chunk

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "reasoning_tokens": usage.reasoning_tokens,
        }


def ending(choice: Choice) -> Json:
    """Why a choice ended. What stopped it goes under SGLang's name and vLLM's."""
    matched = choice.finish and choice.finish.matched
    return {"finish_reason": choice.finish_reason(), "matched_stop": matched, "stop_reason": matched}
