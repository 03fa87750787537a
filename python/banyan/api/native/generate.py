"""/generate."""

import secrets
import time
from typing import Any

from pydantic import ConfigDict

from banyan.api.answer import Answer
from banyan.api.body import Body, Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.fields import FormatFields, SamplingFields
from banyan.api.prompts import Texts, TokenIds, is_batch, list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply, Update
from banyan.managers.job import Job
from banyan.messages import Logprobs, RequestError, TokenLogprob

DEFAULT_MAX_TOKENS = 128
Triple = tuple[float | None, int, str | None]


class SamplingParams(SamplingFields, FormatFields):
    model_config = ConfigDict(extra="forbid")

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    sampling_seed: int | None = None
    spaces_between_special_tokens: bool = True  # SGLang's clients send it; no spaces are ever added


_NAMES = {name: f"sampling_params.{name}" for name in SamplingFields.model_fields} | {
    "max_tokens": "sampling_params.max_new_tokens",
    "min_tokens": "sampling_params.min_new_tokens",
    "seed": "sampling_params.sampling_seed",
    "top_logprobs": "top_logprobs_num",
    "logprob_start": "logprob_start_len",
}


class GenerateBody(Body):
    """In a batch, a field that may be a list has a value for each prompt."""

    REFUSED = dict.fromkeys(
        ("input_embeds", "image_data", "lora_path", "session_params", "custom_logit_processor", "return_hidden_states"),
        "",
    )

    text: Texts | None = None
    input_ids: TokenIds | None = None
    sampling_params: Json | Items[Json] = {}
    rid: Texts | None = None
    stream: bool = False
    return_logprob: bool | Items[bool] = False
    logprob_start_len: int | Items[int] = -1
    top_logprobs_num: int | Items[int] = 0
    token_ids_logprob: TokenIds = []
    return_text_in_logprobs: bool = False
    priority: int | Items[int] = 0
    cache_salt: Texts = ""

    def prompts(self) -> tuple[str, str | list[Any]]:
        """The field that holds the prompts, and its value."""
        if self.text is not None and self.input_ids is None:
            return "text", self.text
        if self.input_ids is not None and self.text is None:
            return "input_ids", self.input_ids
        raise RequestError("Send either `text` or `input_ids`.", "text")

    def value(self, name: str, index: int, count: int) -> Any:
        """The field's value for one of `count` prompts."""
        given = getattr(self, name)
        return _pick(name, given, index, count) if _is_per_prompt(name, given) else given

    def logprobs(self, index: int, count: int) -> Logprobs | None:
        if not self.value("return_logprob", index, count):
            return None
        start = self.value("logprob_start_len", index, count)
        top, token_ids = self.value("top_logprobs_num", index, count), self.value("token_ids_logprob", index, count)
        return Logprobs(top, tuple(token_ids), None if start == -1 else start + 1)


def split_batch(data: Json) -> list[Json] | None:
    """A body for each prompt of a batch, however long it is. None if there is a single prompt."""
    param = "text" if data.get("text") is not None else "input_ids"
    prompts = data.get(param)
    if not isinstance(prompts, list) or (prompts and not is_batch(prompts)):
        return None
    listed = [name for name, given in data.items() if _is_per_prompt(name, given)]
    return [data | {name: _pick(name, data[name], i, len(prompts)) for name in listed} for i in range(len(prompts))]


def _is_per_prompt(name: str, given: Any) -> bool:
    return is_batch(given) if name == "token_ids_logprob" else isinstance(given, list)


def _pick(name: str, given: list[Any], index: int, count: int) -> Any:
    if len(given) != count:
        raise RequestError(f"`{name}` has {len(given):,} values for {count:,} prompts.", name)
    return given[index]


class _Columns:
    """One side's logprobs as `meta_info` holds them. Each record is worded once, however often it is sent."""

    def __init__(self, side: str, asked: Logprobs, service: Service, with_text: bool) -> None:
        self._side, self._asked = side, asked
        self._vocabulary = service.vocabulary if with_text else None
        self._tokens: list[Triple] = []
        self._top: list[list[Triple] | None] = []
        self._chosen: list[list[Triple] | None] = []
        self._worded = 0

    def add_unscored(self, token_id: int) -> None:
        self._tokens.append(self._triple(token_id, None))
        self._top.append(None)
        self._chosen.append(None)

    def fields(self, records: list[TokenLogprob]) -> Json:
        for record in records[self._worded :]:
            self._tokens.append(self._triple(record.token_id, record.logprob))
            self._top.append([self._triple(*pair) for pair in record.top])
            self._chosen.append([self._triple(*pair) for pair in record.chosen])
        self._worded = len(records)
        fields: Json = {f"{self._side}_token_logprobs": self._tokens.copy()}
        if self._asked.top:
            fields[f"{self._side}_top_logprobs"] = self._top.copy()
        if self._asked.token_ids:
            fields[f"{self._side}_token_ids_logprobs"] = self._chosen.copy()
        return fields

    def _triple(self, token_id: int, logprob: float | None) -> Triple:
        return logprob, token_id, None if self._vocabulary is None else self._vocabulary.text(token_id)


class GenerateAnswer(Answer):
    """Each chunk of a stream repeats all that its choice has produced."""

    def __init__(self, service: Service, body: GenerateBody, reply: Reply, ids: list[str], began: float) -> None:
        super().__init__(reply, body.stream)
        self._ids, self._began = ids, began
        self._is_list = len(reply.choices) > 1 or is_batch(body.prompts()[1])
        self._columns: dict[int, tuple[_Columns, _Columns]] = {}
        for choice in reply.choices:
            if (asked := choice.request.logprobs) is not None:
                inputs = _Columns("input", asked, service, body.return_text_in_logprobs)
                if asked.prompt_start is not None:
                    inputs.add_unscored(choice.request.token_ids[asked.prompt_start - 1])
                self._columns[choice.index] = inputs, _Columns("output", asked, service, body.return_text_in_logprobs)

    def whole(self) -> Json | list[Json]:
        entries = [self._entry(choice) for choice in self.reply.choices]
        return entries if self._is_list else entries[0]

    def encode(self, update: Update) -> list[Json]:
        entry = self._entry(update.choice)
        return [entry | {"index": update.choice.index} if self._is_list else entry]

    def _entry(self, choice: Choice) -> Json:
        meta: Json = {
            "id": self._ids[choice.prompt_index],
            "finish_reason": None,
            "prompt_tokens": len(choice.request.token_ids),
            "completion_tokens": len(choice.token_ids),
            "cached_tokens": choice.cached_tokens,
        }
        if (finish := choice.finish) is not None:
            details: Json = {"stop": {"matched": finish.matched}, "length": {"length": len(choice.token_ids)}}
            meta["finish_reason"] = {"type": finish.reason, **details.get(finish.reason, {})}
            meta["e2e_latency"] = time.monotonic() - self._began
        if columns := self._columns.get(choice.index):
            meta |= columns[0].fields(choice.prompt_logprobs) | columns[1].fields(choice.logprobs)
        return {"text": choice.text(), "output_ids": choice.token_ids.copy(), "meta_info": meta}


async def generate(service: Service, body: GenerateBody) -> GenerateAnswer:
    """Continues one raw prompt or several, each with its own settings."""
    began = time.monotonic()
    param, given = body.prompts()
    prompts = list_prompts(given, param)
    count, names = len(prompts), _NAMES | {"prompt": param}
    jobs, ids, parsed = [], [], None
    for index, prompt in enumerate(prompts):
        if (raw := body.value("sampling_params", index, count)) is not parsed:
            parsed, params = raw, SamplingParams.parse(raw, "sampling_params")
            constraint = await service.constrain(params.output_format("sampling_params."))
        options = params.build_options(
            params.sampling_seed,
            max_tokens=params.max_new_tokens,
            default_max_tokens=None if "max_new_tokens" in raw else DEFAULT_MAX_TOKENS,  # null is no limit
            min_tokens=params.min_new_tokens,
            stream=body.stream,
            logprobs=body.logprobs(index, count),
            priority=body.value("priority", index, count),
            cache_salt=body.value("cache_salt", index, count),
            names=names,
        )
        jobs.append(Job(prompt, options, constraint=constraint))
        ids.append(body.value("rid", index, count) or secrets.token_hex(16))
    return GenerateAnswer(service, body, await service.complete(jobs), ids, began)


ENDPOINT = Endpoint(("/generate",), GenerateBody, generate, ("POST", "PUT"))
