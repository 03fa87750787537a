"""/generate."""

import asyncio
import secrets
import time
from functools import partial
from typing import Any

from pydantic import ConfigDict

from banyan.api import peer_fields
from banyan.api.body import Items, Json, Label
from banyan.api.endpoint import Endpoint
from banyan.api.fields import FormatFields, RoutingFields, SamplingFields, join_salts
from banyan.api.native.answer import GenerateAnswer
from banyan.api.native.embeds import Embeds, has_matrices, read_embeds
from banyan.api.native.media import FIELDS, MediaData, read_media
from banyan.api.native.sessions import SessionParams
from banyan.api.prompts import Texts, TokenIds, is_batch, list_prompts
from banyan.api.service import Service
from banyan.frontend.job import Job, Options
from banyan.frontend.sessions import Branch
from banyan.frontend.validator import MAX_LOGPROBS, check_size
from banyan.media.parts import Media
from banyan.protocol.messages import Logprobs, RequestError
from banyan.settings.config import LogprobsMode

DEFAULT_MAX_TOKENS = 128


class SamplingParams(SamplingFields, FormatFields):
    model_config = ConfigDict(extra="forbid")

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    sampling_seed: int | None = None  # SGLang's name for `seed`
    spaces_between_special_tokens: bool = True  # SGLang's clients send it; no spaces are ever added

    def model_post_init(self, context: Any, /) -> None:
        if self.sampling_seed is not None:
            self.seed = self.sampling_seed


_NAMES = {name: f"sampling_params.{name}" for name in SamplingFields.model_fields} | {
    "max_tokens": "sampling_params.max_new_tokens",
    "min_tokens": "sampling_params.min_new_tokens",
    "seed": "sampling_params.sampling_seed",
    "top_logprobs": "top_logprobs_num",
    "logprob_start": "logprob_start_len",
}


class GenerateBody(RoutingFields):
    """In a batch, a field that may be a list has a value for each prompt."""

    REFUSED = peer_fields.GENERATE

    text: Texts | None = None
    input_ids: TokenIds | None = None
    input_embeds: Embeds | None = None
    image_data: MediaData | None = None
    video_data: MediaData | None = None
    sampling_params: Json | Items[Json] = {}
    rid: Label | Items[Label] | None = None
    stream: bool = False
    return_logprob: bool | Items[bool] = False
    logprob_start_len: int | Items[int] = -1
    top_logprobs_num: int | Items[int] = 0
    token_ids_logprob: TokenIds = []
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_hidden_states: bool | Items[bool] = False
    custom_logit_processor: str | Items[str | None] | None = None
    lora_path: str | Items[str | None] | None = None
    priority: int | Items[int] = 0
    cache_salt: Texts = ""
    extra_key: Texts = ""  # SGLang's second salt
    session_params: Json | Items[Json | None] | None = None

    def prompts(self) -> tuple[str, str | list[Any]]:
        """The field that holds the prompts, and its value."""
        fields = {"text": self.text, "input_ids": self.input_ids, "input_embeds": self.input_embeds}
        sent = [(name, given) for name, given in fields.items() if given is not None]
        if len(sent) != 1:
            raise RequestError("Send either `text`, `input_ids` or `input_embeds`.", "text")
        return sent[0]

    def value(self, name: str, index: int, count: int) -> Any:
        """The field's value for one of `count` prompts."""
        given = getattr(self, name)
        return _pick(name, given, index, count) if _is_per_prompt(name, given) else given

    def salt(self, index: int, count: int) -> str:
        return join_salts(self.value("cache_salt", index, count), self.value("extra_key", index, count))

    def media(self, index: int, count: int, is_list: bool) -> list[Media]:
        """The images and videos of one of `count` prompts. Outside a batch, a list holds those of the one prompt."""
        found = []
        for name in FIELDS:
            given = getattr(self, name)
            if not given:
                continue
            if self.input_embeds is not None or self.session_params:
                raise RequestError(f"`{name}` cannot go with `input_embeds` or `session_params`.", name)
            if is_list and isinstance(given, list):
                found += read_media(name, _pick(name, given, index, count), f"{name}[{index}]")
            else:
                found += read_media(name, given, name)
        return found

    def logprobs(self, index: int, count: int, mode: LogprobsMode) -> Logprobs | None:
        if not self.value("return_logprob", index, count):
            return None
        start = self.value("logprob_start_len", index, count)
        top = self.value("top_logprobs_num", index, count)
        token_ids = self.value("token_ids_logprob", index, count)
        check_size(len(token_ids), MAX_LOGPROBS, "ids", "token_ids_logprob")  # before each prompt has a copy
        prompt_start = None if start == -1 else start + 1  # the token at `start` is listed, and has no logprob
        return Logprobs(top, token_ids=tuple(token_ids), prompt_start=prompt_start, mode=mode)


def split_batch(data: Json) -> list[Json] | None:
    """A body for each prompt of a batch, however long it is. None if there is a single prompt."""
    param = "text" if data.get("text") is not None else "input_ids"
    prompts = data.get(param)
    if not isinstance(prompts, list) or (prompts and not is_batch(prompts)):
        return None
    per_prompt = [name for name, given in data.items() if _is_per_prompt(name, given)]
    bodies = []
    for index in range(len(prompts)):
        own_values = {name: _pick(name, data[name], index, len(prompts)) for name in per_prompt}
        bodies.append(data | own_values)
    return bodies


def _is_per_prompt(name: str, given: Any) -> bool:
    return is_batch(given) if name == "token_ids_logprob" else isinstance(given, list)


def _pick(name: str, given: list[Any], index: int, count: int) -> Any:
    if len(given) != count:
        raise RequestError(f"`{name}` has {len(given):,} values for {count:,} prompts.", name)
    return given[index]


async def generate(service: Service, body: GenerateBody) -> GenerateAnswer:
    """Continues one raw prompt or several, each with its own settings."""
    began = time.monotonic()
    prompts, is_list = await _read_prompts(service, body)
    count = len(prompts)
    jobs = []
    rids = []
    branches = []
    last_raw_params = None
    for index, (prompt, embeds) in enumerate(prompts):
        raw_params = body.value("sampling_params", index, count)
        if raw_params is not last_raw_params:  # prompts usually share one object, which is parsed once
            last_raw_params = raw_params
            params = await service.lane.run_or_inline(SamplingParams.parse, raw_params, "sampling_params")
            output_format = await service.lane.run_or_inline(params.output_format, "sampling_params.")
            constraint = await service.constrain(output_format)
        rid = body.value("rid", index, count) or secrets.token_hex(16)
        branch = _branch(service, body.value("session_params", index, count), rid, params.n)
        options = _options(service, body, params, embeds, index=index, count=count)
        if embeds:
            _check_embeds(options, branch)
        history = branch.history if branch and branch.start else None
        jobs.append(Job(prompt, options, add_special_tokens=not history, constraint=constraint, history=history))
        rids.append(rid)
        branches.append(branch)
        if count > 1:
            await asyncio.sleep(0)
    if body.image_data or body.video_data:
        media = await service.lane.run(lambda: [body.media(index, count, is_list) for index in range(count)])
        jobs = await service.attach_media(jobs, media)
    reply = await service.complete(jobs)
    reply.labels = rids
    return GenerateAnswer(
        service,
        reply,
        branches,
        stream=body.stream,
        is_batch=is_list,
        logprob_texts=body.return_text_in_logprobs,
        prompt_ids=body.return_prompt_token_ids,
        began=began,
    )


async def _read_prompts(service: Service, body: GenerateBody) -> tuple[list[tuple[str | list[int], bytes]], bool]:
    """Each prompt with its vectors, if it has any, and whether they came as a list."""
    param, given = body.prompts()
    vectors = body.input_embeds
    if vectors is not None:
        hidden_size = service.manager.capacity.hidden_size
        packed = await service.lane.run(read_embeds, vectors, hidden_size)
        vector_bytes = 4 * hidden_size  # float32
        # Each vector stands in the prompt as the token 0.
        return [([0] * (len(embeds) // vector_bytes), embeds) for embeds in packed], has_matrices(vectors)
    prompts = [given] if body.session_params and given == [] else list_prompts(given, param)
    return [(prompt, b"") for prompt in prompts], is_batch(given)


def _options(
    service: Service, body: GenerateBody, params: SamplingParams, embeds: bytes, index: int, count: int
) -> Options:
    value = partial(body.value, index=index, count=count)
    sends_limit = "max_new_tokens" in value("sampling_params")  # a null one asks for all that fits
    return params.build_options(
        max_tokens=params.max_new_tokens,
        default_max_tokens=None if sends_limit else DEFAULT_MAX_TOKENS,
        min_tokens=params.min_new_tokens,
        stream=body.stream,
        logprobs=body.logprobs(index, count, service.config.chat.logprobs_mode),
        priority=value("priority"),
        cache_salt=body.salt(index, count),
        adapter=service.adapters.choose(None, value("lora_path")),
        extras=params.extras(value("custom_logit_processor"), embeds, value("return_hidden_states")),
        truncates=not value("session_params"),
        names=_NAMES | {"prompt": body.prompts()[0]},
        **body.routing(),
    )


def _check_embeds(options: Options, branch: Branch | None) -> None:
    scores_prompt = options.logprobs is not None and options.logprobs.prompt_start is not None
    if branch or scores_prompt:
        param = "session_params" if branch else "logprob_start_len"
        raise RequestError(f"`{param}` needs a prompt of tokens, and `input_embeds` has none.", param)


def _branch(service: Service, given: Json | None, rid: str, n: int) -> Branch | None:
    if not given:
        return None
    if n != 1:
        raise RequestError("A turn of a session has one choice. Branch with several requests.", "sampling_params.n")
    return SessionParams.parse(given, "session_params").branch(service, rid)


ENDPOINT = Endpoint(("/generate",), GenerateBody, generate, ("POST", "PUT"))
