"""What chat and completions share: request fields, the envelope of a reply, and usage."""

import secrets
import time
from abc import abstractmethod
from typing import Any, Literal

import msgspec

from banyan.api import peer_fields
from banyan.api.answer import CHOICE_WIDTH, Answer
from banyan.api.body import Items, Json, JsonObject, Label
from banyan.api.fields import FormatFields, RoutingFields, SamplingFields, join_salts
from banyan.api.openai.logprobs import LogprobFormatter
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply
from banyan.frontend.job import Options, Truncation
from banyan.frontend.validator import MAX_LOGPROBS, check_range
from banyan.protocol.messages import Logprobs, RequestError


class StreamOptions(JsonObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(SamplingFields, FormatFields, RoutingFields):
    REFUSED = peer_fields.OPENAI_GENERATION

    model: Label | None = None
    lora_path: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    priority: int = 0
    cache_salt: str = ""
    extra_key: str = ""
    custom_logit_processor: str | None = None
    rid: Label | None = None
    request_id: Label | None = None

    def options(self, service: Service, **others: Any) -> Options:
        own: Json = {
            "max_tokens": self.max_tokens,
            "min_tokens": self.min_tokens,
            "stream": self.stream,
            "priority": self.priority,
            "cache_salt": join_salts(self.cache_salt, self.extra_key),
            "adapter": service.adapters.choose(self.model, self.lora_path),
            "extras": self.extras(self.custom_logit_processor),
        }
        return self.build_options(**own | self.routing() | others)


class ChoicesBody(GenerationBody):
    """What chat and completions have for trainers and evaluators."""

    prompt_logprobs: int | None = None
    logprob_token_ids: Items[int] = []
    return_tokens_as_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_weight_versions: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    def wanted_logprobs(self, service: Service, top: int | None, scores_prompt: bool = False) -> Logprobs | None:
        """`top` is the number of alternatives to each output token, or None if their logprobs are not asked for."""
        if self.logprob_token_ids and top is None:
            raise RequestError("`logprob_token_ids` needs `logprobs`.", "logprob_token_ids")
        if self.prompt_logprobs is not None:
            if self.stream:
                raise RequestError("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
            most = min(MAX_LOGPROBS, service.manager.capacity.vocab_size)
            check_range(self.prompt_logprobs, 0, most, "prompt_logprobs")
            scores_prompt = True
            if top is None or 0 <= top < self.prompt_logprobs:
                top = self.prompt_logprobs
        if top is None:
            return None
        return Logprobs(
            top,
            token_ids=tuple(self.logprob_token_ids),
            prompt_start=1 if scores_prompt else None,
            mode=service.config.chat.logprobs_mode,
            ranked=self.prompt_logprobs is not None,
        )

    def logprob_names(self, top_field: str) -> dict[str, str]:
        """For Options.names. `top_field` is the one that asks for the output's alternatives."""
        names = {"top_logprobs": top_field, "token_ids_logprob": "logprob_token_ids"}
        if self.prompt_logprobs is None:
            return names
        names["logprob_start"] = "prompt_logprobs"
        if not getattr(self, top_field):
            names["top_logprobs"] = "prompt_logprobs"
        return names

    def truncation(self) -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        return Truncation(self.truncate_prompt_tokens, self.truncation_side)


class ChoicesAnswer(Answer):
    """A reply that is a list of choices with their usage."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, service: Service, body: ChoicesBody, reply: Reply, top: int) -> None:
        """`top` is the number of alternatives to each output token."""
        super().__init__(reply, body.stream)
        self._returns_ids = body.return_token_ids
        self._returns_prompt_ids = body.return_token_ids or body.return_prompt_token_ids
        self._returns_versions = body.return_weight_versions
        self._prompt_top = body.prompt_logprobs
        self._logprob_formatter = LogprobFormatter(
            service.vocabulary,
            top=top,
            named=len(body.logprob_token_ids),
            by_id=body.return_tokens_as_token_ids,
        )
        options = body.stream_options or StreamOptions()
        self._usage_in_every_chunk = bool(options.continuous_usage_stats)
        self._usage_in_last_chunk = bool(options.include_usage)
        self._envelope: Json = {
            "id": body.rid or body.request_id or self.ID_PREFIX + secrets.token_hex(16),
            "object": self.CHUNK_OBJECT,
            "created": int(time.time()),
            "model": service.name_for(reply),
        }
        reply.labels = [self._envelope["id"]] * len(reply.labels)
        if self._usage_in_last_chunk:
            self._envelope["usage"] = None

    @abstractmethod
    def content(self, choice: Choice) -> Json:
        """The fields of a finished choice that hold what it said."""

    def whole(self) -> Json:
        choices = self.lazy_list(map(self._entry, self.reply.choices), len(self.reply.choices), CHOICE_WIDTH)
        return self._envelope | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def closing(self) -> list[Json]:
        return [self._envelope | {"choices": [], "usage": self._usage()}] if self._usage_in_last_chunk else []

    def _entry(self, choice: Choice) -> Json:
        entry = {"index": choice.index, **self.content(choice), **self._ending(choice)}
        if self._returns_prompt_ids:
            entry["prompt_token_ids"] = self._prompt_ids(choice)
        if self._returns_ids:
            entry["token_ids"] = choice.token_ids
        return entry

    def _ending(self, choice: Choice) -> Json:
        """Why a choice ended. What stopped it goes under SGLang's name and vLLM's."""
        matched = choice.finish and choice.finish.matched
        ending: Json = {"finish_reason": choice.finish_reason(), "matched_stop": matched, "stop_reason": matched}
        if self._returns_versions:
            ending["weight_versions"] = msgspec.to_builtins(choice.versions)
        return ending

    def _prompt_ids(self, choice: Choice) -> Any:
        return self.lazy_list(choice.request.token_ids, len(choice.request.token_ids))

    def _chunk(self, entry: Json) -> Json:
        chunk = self._envelope.copy()
        chunk["choices"] = [entry]
        if self._usage_in_every_chunk:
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
