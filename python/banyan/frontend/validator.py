"""The one validator. Every route's values pass it, and what it returns is safe to put on the device."""

import dataclasses
import hashlib
import random
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any

from msgspec.structs import replace

from banyan.frontend.job import BOUNDS, Job, Options
from banyan.frontend.sampling_defaults import sampling_defaults
from banyan.protocol.capacity import Capacity, Task
from banyan.protocol.messages import (
    GENERATION_PROMPT_TOKENS,
    DetokenizerSettings,
    GenerateRequest,
    Logprobs,
    RequestError,
    RequestExtras,
    Sampling,
    Span,
)
from banyan.settings.config import ChatConfig
from banyan.text.stop_regex import compile_stops

MAX_N = 128
MAX_CHOICES = 4096  # in one request: prompts times n
MAX_PROMPT_TOKENS = 1 << 23  # over all the choices of one request
MAX_COUNTED_TOKENS = 1 << 21  # in a text that is only tokenized, or that will be cut
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1024
MAX_STOP_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_LOGPROBS = 128  # alternatives at one position
MAX_SALT_CHARACTERS = 256
MAX_PARAMS_CHARACTERS = 1 << 16
GREEDY_BELOW = 1e-5  # a temperature or top_p
# Tokens in one output of the detokenizer. Both bound how much of a reply the event loop parses at a time.
UNSTREAMED_INTERVAL = 64
MAX_INTERVAL = 1024

_WRONG_ROUTE_ERRORS: dict[Task, str] = {
    "generate": "This model generates text, and gives no vectors. For embeddings, start it with --is-embedding.",
    "embed": "This model only gives embeddings. Use /v1/embeddings or /encode.",
    "classify": "This model only gives class scores. Use /classify or /v1/rerank.",
}


def check_range(value: float, lowest: float, highest: float, param: str) -> None:
    if not lowest <= value <= highest:  # NaN fails too
        raise RequestError(f"`{param}` must be from {lowest:,} to {highest:,}, and is {value:,}.", param)


def check_size(size: int, limit: int, unit: str, param: str) -> None:
    if size > limit:
        raise RequestError(f"`{param}` may have at most {limit:,} {unit}, and has {size:,}.", param)


class Validator:
    def __init__(
        self, config: ChatConfig, capacity: Capacity, eos_ids: Sequence[int], generation_config: Mapping[str, Any]
    ) -> None:
        self._config = config
        self._capacity = capacity
        self._eos_ids = tuple(token_id for token_id in eos_ids if token_id < capacity.vocab_size)
        self._defaults, self._default_max_tokens = sampling_defaults(config, generation_config)
        self._seeds = random.Random(config.random_seed)
        self._ids = count(1)

    def check_task(self, *tasks: Task) -> None:
        """Refuses the request unless the model does one of `tasks`."""
        own = self._capacity.pooling.task if self._capacity.pooling else "generate"
        if own not in tasks:
            raise RequestError(_WRONG_ROUTE_ERRORS[own], code="unsupported_route")

    def check_chat(self) -> None:
        self.check_task("generate")

    def check_jobs(self, jobs: Sequence[Job]) -> None:
        """Makes the checks that need no tokenizing."""
        if not jobs:
            raise RequestError("There is no prompt.", "prompt")
        for job in jobs:
            if not (job.options.extras and job.options.extras.pooled):
                self.check_task("generate")
            check_range(job.options.n, 1, MAX_N, job.options.name("n"))
            check_size(len(job.options.cache_salt), MAX_SALT_CHARACTERS, "characters", job.options.name("cache_salt"))
        check_size(sum(job.options.n for job in jobs), MAX_CHOICES, "choices", jobs[0].options.name("prompt"))

    def check_token_ids(self, token_ids: Collection[int], param: str) -> None:
        if not token_ids:
            return
        size = self._capacity.vocab_size
        for token_id in min(token_ids), max(token_ids):
            if not 0 <= token_id < size:
                raise RequestError(f"`{param}` holds the token id {token_id}. Ids run from 0 to {size - 1:,}.", param)

    def requests(self, job: Job, token_ids: list[int]) -> list[GenerateRequest]:
        """A request for each choice."""
        options = job.options
        if self.truncates(options):
            token_ids = self._truncate_prompt(options, token_ids)
            options = self._fit_output(options, len(token_ids))
        max_tokens = self._max_tokens(options, len(token_ids))
        if not isinstance(job.prompt, str) or max(token_ids) >= self._capacity.vocab_size:
            self.check_token_ids(token_ids, options.name("prompt"))
        check_range(options.priority, -(2**63), 2**63 - 1, options.name("priority"))
        sampling = self._sampling(options, max_tokens)
        decoding = self._detokenizer_settings(job)
        logprobs = self._logprobs(options, len(token_ids))
        seed = self._seeds.getrandbits(63) if options.sampling.seed is None else options.sampling.seed
        check_range(seed, -(2**63), 2**64 - 1, options.name("seed"))
        extras = None
        salt = options.cache_salt
        if options.extras is not None:
            extras, salt = self._extras(options.extras, len(token_ids), salt)
        is_whole = self._capacity.whole_image_tokens > 0
        spans = tuple(Span(item.start, item.stop, item.digest, is_whole) for item in extras.items) if extras else ()
        branch_points = self._branch_points(job, len(token_ids))
        return [
            GenerateRequest(
                id=next(self._ids),
                token_ids=token_ids,
                sampling=replace(sampling, seed=_choice_seed(seed, choice)),
                decoding=decoding,
                logprobs=logprobs,
                constraint=job.constraint,
                priority=options.priority,
                cache_salt=salt,
                extras=extras,
                spans=spans,
                adapter=options.adapter,
                branch_points=branch_points,
                call_token_ids=job.call_token_ids,
            )
            for choice in range(options.n)
        ]

    def _branch_points(self, job: Job, prompt_len: int) -> tuple[int, ...]:
        """Where later chats part from this one. Only windows and recurrent states need to be told.

        Other conversations share the tools and the system prompt. The next turn may write the generation prompt anew.
        """
        if not (job.options.is_chat and self._capacity.groups):
            return ()
        before_generation = max(0, prompt_len - GENERATION_PROMPT_TOKENS)
        return min(job.preamble_tokens, before_generation), before_generation

    def kept_tokens(self, options: Options) -> int:
        """How long `options.truncation` lets a prompt be."""
        assert options.truncation is not None
        tokens = options.truncation.tokens
        param = "truncate_prompt_tokens"
        if tokens == -1:
            output = (options.default_max_tokens or 1) if options.max_tokens is None else options.max_tokens
            check_range(output, 0, self._capacity.max_request_tokens - 1, options.name("max_tokens"))
            return self._capacity.max_request_tokens - output
        if tokens < 1:
            raise RequestError(f"`{param}` must be at least 1, or -1 for all that fit, and is {tokens:,}.", param)
        return tokens

    def truncates(self, options: Options) -> bool:
        return self._config.allow_auto_truncate and options.truncates

    def too_long(self, request_size: str, param: str, is_chat: bool = False) -> RequestError:
        """The error for a request that can never fit. `request_size` is the start of its sentence.

        Clients compact a conversation when they find OpenAI's words for the limit, with the number in plain digits.
        """
        limit = self._capacity.max_request_tokens
        if limit < self._capacity.context_length:
            advice = "That is all that the KV pool holds. Shorten it, or raise the server's --max-total-tokens."
        elif is_chat or self._config.allow_auto_truncate:  # to cut a chat's end would cut off its question
            advice = "Shorten it."
        else:
            advice = "Shorten it, or start the server with --allow-auto-truncate."
        message = f"{request_size}, and this model's maximum context length is {limit} tokens. {advice}"
        return RequestError(message, param, code="context_length_exceeded")

    def _truncate_prompt(self, options: Options, token_ids: list[int]) -> list[int]:
        """Under --allow-auto-truncate, the prompt's end is cut until at least one token of output fits."""
        reserved = 0 if options.max_tokens == 0 else 1
        return token_ids[: self._capacity.max_request_tokens - reserved]

    def _fit_output(self, options: Options, prompt_length: int) -> Options:
        """Under --allow-auto-truncate, the output's limits are lowered to what fits."""
        room = max(self._max_output(prompt_length), 0)
        max_tokens = None if options.max_tokens is None else min(options.max_tokens, room)
        return dataclasses.replace(options, max_tokens=max_tokens, min_tokens=min(options.min_tokens, room))

    def _max_output(self, prompt_length: int) -> int:
        """How many tokens fit after the prompt. It is negative if the prompt itself does not fit."""
        return self._capacity.max_request_tokens - prompt_length

    def _max_tokens(self, options: Options, prompt_length: int) -> int:
        param = options.name("max_tokens")
        asked = options.max_tokens
        room = self._max_output(prompt_length)
        if prompt_length == 0:
            raise RequestError("The prompt is empty. It needs at least one token.", options.name("prompt"))
        if room < (0 if asked == 0 else 1):
            size = f"The prompt has {prompt_length:,} tokens"
            if room == 0:
                size += " and needs room for output"
            raise self.too_long(size, options.name("prompt"), options.is_chat)
        if asked is None:
            default = self._default_max_tokens or options.default_max_tokens or room
            return min(room, max(default, options.min_tokens))
        if options.is_chat:
            asked = min(asked, room)
        if asked > room:
            needed = prompt_length + asked
            size = f"The request needs {needed:,} tokens ({prompt_length:,} of prompt, {asked:,} of output)"
            raise self.too_long(size, param)
        check_range(asked, 0, room, param)
        return asked

    def _sampling(self, options: Options, max_tokens: int) -> Sampling:
        values: dict[str, Any] = dict(self._defaults)
        for name, bounds in BOUNDS.items():
            value = getattr(options.sampling, name)
            if value is not None:
                check_range(value, bounds.lowest, bounds.highest, options.name(name))
                values[name] = value
        if not 0 < values["top_k"] < self._capacity.vocab_size:
            values["top_k"] = 0
        if min(values["temperature"], values["top_p"]) < GREEDY_BELOW:
            values |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        check_range(options.min_tokens, 0, max_tokens, options.name("min_tokens"))
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            stop_token_ids=self._stop_token_ids(options),
            logit_bias=self._logit_bias(options.sampling.logit_bias, options.name("logit_bias")),
            **values,
        )

    def _stop_token_ids(self, options: Options) -> tuple[int, ...]:
        param = options.name("stop_token_ids")
        check_size(len(options.stop_token_ids), MAX_STOP_IDS, "ids", param)
        self.check_token_ids(options.stop_token_ids, param)
        stop_ids = set(options.stop_token_ids)
        if not options.ignore_eos:
            stop_ids.update(self._eos_ids)
        return tuple(sorted(stop_ids))

    def _logit_bias(self, biases: Mapping[str, float], param: str) -> dict[int, float]:
        check_size(len(biases), MAX_LOGIT_BIASES, "entries", param)
        for key, bias in biases.items():
            if not (key.isdecimal() and len(key) < 19):
                raise RequestError(f"The keys of `{param}` must be token ids, and one is {key[:40]!r}.", param)
            check_range(bias, -100, 100, param)
        by_id = {int(key): float(bias) for key, bias in biases.items()}
        self.check_token_ids(by_id, param)
        return by_id

    def _detokenizer_settings(self, job: Job) -> DetokenizerSettings:
        options = job.options
        check_size(len(options.stop), MAX_STOPS, "strings", options.name("stop"))
        for stop in options.stop:
            check_size(len(stop), MAX_STOP_CHARACTERS, "characters in a string", options.name("stop"))
        interval = self._config.stream_interval if options.stream_interval is None else options.stream_interval
        check_range(interval, 1, 2**31, options.name("stream_interval"))
        return DetokenizerSettings(
            stop=tuple(filter(None, options.stop)),
            keep_stop=options.keep_stop,
            skip_special_tokens=options.skip_special_tokens,
            marker_ids=job.marker_ids,
            interval=min(interval, MAX_INTERVAL) if options.stream else UNSTREAMED_INTERVAL,
            stop_after=options.min_tokens,
            streamed=options.stream,
            stop_regex=self._stop_regex(options),
        )

    def _stop_regex(self, options: Options) -> tuple[str, ...]:
        param = options.name("stop_regex")
        check_size(len(options.stop_regex), MAX_STOPS, "patterns", param)
        patterns = tuple(filter(None, options.stop_regex))
        if not patterns:
            return ()
        check_size(max(map(len, patterns)), MAX_STOP_CHARACTERS, "characters in a pattern", param)
        try:
            compile_stops(patterns)
        except ValueError as error:
            raise RequestError(f"`{param}` {error}", param) from None
        return patterns

    def _extras(self, extras: RequestExtras, prompt_length: int, salt: str) -> tuple[RequestExtras, str]:
        """The extras, and the salt under which their request's KV is cached."""
        installed = self._capacity.processors
        if extras.processor and extras.processor not in installed:
            offer = f"It has {', '.join(installed)}." if installed else "Install one with --custom-logit-processors."
            message = f"This server has no logit processor named {extras.processor[:80]!r}. {offer}"
            raise RequestError(message, "custom_logit_processor")
        if not extras.embeds:
            return extras, salt
        # The token ids are placeholders, so the embeddings' digest goes into the salt. Padding makes that salt longer
        # than any that a client may send, so the two cannot collide.
        embeds = extras.embeds[: 4 * self._capacity.hidden_size * prompt_length]
        digest = hashlib.sha256(embeds).hexdigest()
        return replace(extras, embeds=embeds), digest.rjust(MAX_SALT_CHARACTERS + 1) + salt

    def _logprobs(self, options: Options, prompt_length: int) -> Logprobs | None:
        asked = options.logprobs
        if asked is None:
            return None
        check_range(asked.top, 0, min(MAX_LOGPROBS, self._capacity.vocab_size), options.name("top_logprobs"))
        check_size(len(asked.token_ids), MAX_LOGPROBS, "ids", options.name("token_ids_logprob"))
        self.check_token_ids(asked.token_ids, options.name("token_ids_logprob"))
        if asked.prompt_start is None:
            return asked
        check_range(asked.prompt_start - 1, 0, prompt_length, options.name("logprob_start"))
        return replace(asked, prompt_start=min(asked.prompt_start, prompt_length))


def _choice_seed(seed: int, choice: int) -> int:
    """Hashed, so that the second choice of one seed is not the first choice of the next."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, choice), digest_size=8).digest()) >> 1
