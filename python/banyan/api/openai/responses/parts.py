"""The content parts of items: the one form that is stored, and the blocks that it stands for."""

import base64
from contextlib import suppress

from banyan.api.body import Json
from banyan.api.openai.media import MediaPart
from banyan.api.text_files import AttachedFile
from banyan.chat.conversation import Block, Text
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

# A part's type -> the field that holds its text.
_TEXT_FIELDS = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
    "encrypted_content": "encrypted_content",  # one agent's message to another, which this server never encrypted
}
_REASONING_PREFIX = "banyan1:"


class Part(MediaPart, AttachedFile):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None

    def is_known(self) -> bool:
        return self.type in _TEXT_FIELDS or self.type == "input_file" or self.is_media()

    def stored(self, text_type: str, where: str) -> Json:
        if text_type == "input_text" and self.type == "input_file":
            return self.model_dump(include={"type", *AttachedFile.model_fields}, exclude_none=True)
        if text_type == "input_text" and (media := self.media(where)):
            return _media_part(media)
        if self.type not in _TEXT_FIELDS:
            raise RequestError(f"`{where}.type` is {self.type[:40]!r}, which is not supported here.", f"{where}.type")
        return text_part(text_type, self.require(_TEXT_FIELDS[self.type], where))


def text_part(text_type: str, text: str) -> Json:
    part: Json = {"type": text_type, "text": text}
    return part | {"annotations": [], "logprobs": []} if text_type == "output_text" else part


def stored_parts(content: str | list[Part], text_type: str, where: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(text_type, content)]
    return [part.stored(text_type, f"{where}[{index}]") for index, part in enumerate(content)]


def stored_output(output: str | list[Part], where: str) -> str | list[Json]:
    """A tool's result. What the model cannot take is named in its place, since a refusal would end the conversation."""
    if isinstance(output, str):
        return output
    known = [part if part.is_known() else Part(text=f"[{part.type[:40]} cannot be shown]") for part in output]
    parts = stored_parts(known, "input_text", where)
    if all("text" in part for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _media_part(media: Media) -> Json:
    if media.kind == "image":
        return {"type": "input_image", "image_url": media.sources[0], "detail": "auto"}
    return {"type": "video", "video": list(media.sources), "fps": media.fps}


def blocks_of(parts: list[Json], where: str, is_new: bool = False) -> list[Block]:
    return [_block(part, f"{where}[{index}]", is_new) for index, part in enumerate(parts)]


def _block(stored: Json, where: str, is_new: bool) -> Block:
    if "text" in stored:
        return Text(stored["text"])
    part = Part.model_validate(stored)
    return part.media(where) or Text(part.show(where, is_new))


def pack_reasoning(text: str) -> str:
    """An item's `encrypted_content`. It is only encoded, since the item has the same text in the clear."""
    return _REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another provider wrote, which only that one can read."""
    if packed.startswith(_REASONING_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_REASONING_PREFIX), validate=True).decode()
    return ""
