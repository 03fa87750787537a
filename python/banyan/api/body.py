"""Request bodies: JSON to typed fields, with errors that name the field. Ranges are the validator's business."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from banyan.frontend.json_limits import excess
from banyan.frontend.lanes import Lane
from banyan.frontend.validator import check_size
from banyan.protocol.messages import RequestError
from banyan.text.surrogates import replace_lone_surrogates

MAX_FIELDS = 1024
MAX_LABEL_CHARACTERS = 1024

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # a million wrong items make one error
Label = Annotated[str, Field(max_length=MAX_LABEL_CHARACTERS)]  # a name that each chunk of a reply may repeat


class JsonObject(BaseModel):
    """An object within a body. Unknown fields are tolerated, since clients and routers add their own."""

    # A length limit makes pydantic read each string, and so refuse one that is not Unicode.
    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, str_min_length=0, protected_namespaces=(), defer_build=True
    )

    def model_post_init(self, context: Any, /) -> None:
        """Pydantic yields the GIL only when it calls Python. This call lets the event loop run beside a large body."""

    def require(self, name: str, where: str) -> Any:
        """A field that only some types of this object must have. `where` is the object's path in the body."""
        value = getattr(self, name)
        if value is None:
            raise missing_field(f"{where}.{name}")
        return value


class Body(JsonObject):
    # Fields that would change the answer if they were ignored, each with what to do instead. A body that
    # declares one of them supports it.
    REFUSED: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, data: Any, where: str = "") -> Self:
        """A null field is an absent one. `where` is this object's own path, if it lies within a body."""
        if not isinstance(data, dict):
            raise RequestError(f"{_subject(where)} must be a JSON object.", where or None)
        check_size(len(data), MAX_FIELDS, "fields", where or "body")
        for name, value in data.items():
            if value and name in cls.REFUSED and name not in cls.model_fields:
                param = _format_path([where, name])
                raise RequestError(f"`{param}` is not supported. {cls.REFUSED[name]}".strip(), param)
        try:
            return cls.model_validate({key: value for key, value in data.items() if value is not None})
        except ValidationError as error:
            raise _explain(error.errors(include_url=False, include_input=False), data, where) from None


def missing_field(param: str) -> RequestError:
    return RequestError(f"`{param}` is required.", param)


async def decode_body(content: bytes, lane: Lane) -> Any:
    """`decode_json` in two jobs, so that other clients are served between them."""
    screened = await lane.run_or_inline(_screen, content, None)
    return await lane.run_or_inline(_load, screened, None)


def decode_json(content: str, param: str) -> Any:
    return _load(_screen(content.encode(errors="replace"), param), param)


def _screen(content: bytes, param: str | None) -> bytes:
    """Refuses JSON that is past the limits, and repairs what orjson would refuse."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if too_much := excess(content):
        raise RequestError(f"{_subject(param)} has {too_much}.", param)
    return replace_lone_surrogates(content)


def _load(content: bytes, param: str | None) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 40) : error.pos + 12]
        raise RequestError(f"{_subject(param)} is not valid JSON: {error.msg}, near {near!r}.", param) from None


def _subject(param: str | None) -> str:
    return f"`{param}`" if param else "The body"


def _explain(errors: list[ErrorDetails], data: Json, where: str) -> RequestError:
    """A union fails once for each member. The member that got furthest is the one that the client meant."""
    paths = [_path(error, data) for error in errors]
    in_first_field = [path for path in paths if path[:1] == paths[0][:1]]
    path = max(in_first_field, key=len)
    faults = [error for error, other in zip(errors, paths) if other == path]
    param = _format_path([where, *path])
    if faults[0]["type"] == "missing":
        return missing_field(param)
    if faults[0]["type"] == "extra_forbidden":
        return RequestError(f"`{param}` is not a known field.", param)
    expected = dict.fromkeys(_expectation(fault) for fault in faults)
    return RequestError(f"`{param}` must be {' or '.join(expected)}.", param)


def _expectation(fault: ErrorDetails) -> str:
    if fault["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "an object"
    if fault["type"] == "too_long":
        return f"a list of at most {fault['ctx']['max_length']:,} items"
    if fault["type"] == "string_too_long":
        return f"a string of at most {fault['ctx']['max_length']:,} characters"
    message = fault["msg"]
    return message.removeprefix("Input should be ") if message.startswith("Input should be ") else f"valid ({message})"


def _path(error: ErrorDetails, data: Any) -> list[str | int]:
    """The error's location, without the names that pydantic gives to the members of unions."""
    path = []
    for part in error["loc"]:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            path.append(part)
            data = data[part]  # type: ignore[index]
    if error["type"] == "missing" and path[-1:] != [error["loc"][-1]]:  # an absent field is not found in the data
        path.append(error["loc"][-1])
    return path


def _format_path(path: list[str | int]) -> str:
    """Such as `messages[0].content`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in path).lstrip(".")
