"""The fields that SGLang's and vLLM's generating routes share, and what they mean."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from pydantic import ConfigDict, Field

from banyan.api import peer_fields
from banyan.api.body import Body, Items, Json, JsonObject, decode_json, missing_field
from banyan.chat.conversation import OutputFormat
from banyan.frontend.job import Bootstrap, Options, SamplingOptions
from banyan.frontend.validator import MAX_PARAMS_CHARACTERS, MAX_SALT_CHARACTERS, check_size
from banyan.protocol.messages import RequestError, RequestExtras


class SamplingFields(Body, SamplingOptions):
    REFUSED = peer_fields.SAMPLING

    n: int = 1
    stop: str | Items[str] = []
    stop_regex: str | Items[str] = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream_interval: int | None = None
    custom_params: Json = {}

    def extras(self, processor: str | None, embeds: bytes = b"", hidden_states: bool = False) -> RequestExtras | None:
        if self.custom_params.get("return_top_p_token_ids") and not processor:  # slime's, for its own build of SGLang
            raise RequestError("`custom_params.return_top_p_token_ids` is not supported.", "custom_params")
        if not (processor or embeds or hidden_states):
            return None
        return RequestExtras(embeds, hidden_states, processor or "", self._params_text)

    @cached_property
    def _params_text(self) -> str:
        """Writing stops at the limit, so parameters of any size are refused quickly."""
        text = ""
        for piece in json.JSONEncoder().iterencode(self.custom_params):
            text += piece
            check_size(len(text), MAX_PARAMS_CHARACTERS, "characters", "custom_params")
        return text

    def build_options(self, **others: Any) -> Options:
        """`others` are the fields of Options that each route spells in its own way."""
        return Options(
            sampling=self,
            n=self.n,
            stop=_as_list(self.stop),
            stop_regex=_as_list(self.stop_regex),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            keep_stop=self.no_stop_trim or self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            stream_interval=self.stream_interval,
            **others,
        )


def join_salts(salt: str, extra_key: str) -> str:
    """`extra_key` is SGLang's second salt."""
    check_size(len(salt), MAX_SALT_CHARACTERS, "characters", "cache_salt")
    check_size(len(extra_key), MAX_SALT_CHARACTERS, "characters", "extra_key")
    return f"{salt}\0{extra_key}" if extra_key else salt


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


class RoutingFields(Body):
    """What a router adds."""

    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # its older name
    bootstrap_room: int | Items[int] | None = None
    bootstrap_host: str | Items[str | None] | None = None
    bootstrap_port: int | Items[int | None] | None = None

    def routing(self) -> Json:
        """The fields of Options that these give."""
        replica = self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank
        if self.bootstrap_room is None:
            return {"replica": replica}
        bootstrap = Bootstrap(
            rooms=_as_list(self.bootstrap_room),
            hosts=_as_list(self.bootstrap_host),
            ports=_as_list(self.bootstrap_port),
        )
        return {"replica": replica, "bootstrap": bootstrap}


class NamedSchema(JsonObject):
    strict: bool | None = None
    spec: Json | bool | None = Field(None, alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    spec: Json | None = Field(None, alias="schema")  # where llama.cpp's clients put it


class StructuredOutputs(JsonObject):
    model_config = ConfigDict(extra="allow")  # so that an unknown constraint can be refused

    spec: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None


class FormatFields(Body):
    """Structured output, as OpenAI, SGLang, vLLM and older vLLM spell it."""

    response_format: ResponseFormat | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def output_format(self, prefix: str = "") -> OutputFormat | None:
        """`prefix` is where these fields lie in the body."""
        fields = self._constraint_fields()
        sent = [name for name, (_, spec) in fields.items() if spec is not None]
        if not sent:
            return None
        param = prefix + sent[0]
        if len(sent) > 1:
            other = prefix + sent[1]
            raise RequestError(f"`{param}` and `{other}` both constrain the output. Send one.", other)
        kind, spec = fields[sent[0]]
        if kind == "json_schema" and isinstance(spec, str):
            spec = decode_json(spec, param)
        whitespace = self.guided_whitespace_pattern
        if outputs := self.structured_outputs:
            whitespace = "" if outputs.disable_any_whitespace else outputs.whitespace_pattern
        if kind == "json_object":
            spec = None
        return OutputFormat(kind, spec, whitespace, param, strict=self._is_strict())

    def _is_strict(self) -> bool:
        named = self.response_format and self.response_format.json_schema
        return not named or named.strict is not False

    def _constraint_fields(self) -> Mapping[str, tuple[Any, Any]]:
        """Each field's kind of constraint, and its value."""
        fields = {
            "response_format": _read_response_format(self.response_format),
            "json_schema": ("json_schema", self.json_schema),
            "regex": ("regex", self.regex),
            "ebnf": ("ebnf", self.ebnf),
            "guided_json": ("json_schema", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
            "guided_grammar": ("ebnf", self.guided_grammar),
        }
        outputs = self.structured_outputs
        if outputs is None:
            return fields
        for name, value in (outputs.model_extra or {}).items():
            if value:
                param = f"structured_outputs.{name[:80]}"
                raise RequestError(f"`{param}` is not supported.", param)
        return fields | {
            "structured_outputs.json": ("json_schema", outputs.spec),
            "structured_outputs.json_object": ("json_object", outputs.json_object or None),
            "structured_outputs.regex": ("regex", outputs.regex),
            "structured_outputs.choice": ("choice", outputs.choice),
            "structured_outputs.grammar": ("ebnf", outputs.grammar),
        }


def _read_response_format(given: ResponseFormat | None) -> tuple[str, Any]:
    if given is None or given.type == "text":
        return "text", None
    spec = given.json_schema.spec if given.json_schema else given.spec
    if spec is not None:
        return "json_schema", spec
    if given.type == "json_schema":
        param = "response_format.json_schema.schema"
        raise missing_field(param)
    return "json_object", True
