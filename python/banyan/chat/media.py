"""Takes a conversation's images through its template, and tells their placeholders from any that users typed."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from banyan.chat.conversation import Block, Message, Text, ToolResult
from banyan.chat.template import Json, TemplateTimeout
from banyan.media.parts import Media, Placeholders
from banyan.protocol.messages import RequestError

_ESCAPE = "\ue001"  # goes inside a typed placeholder while the template runs


def media_of(messages: list[Message]) -> list[Media]:
    found: list[Media] = []
    for message in messages:
        for block in message.blocks:
            if isinstance(block, Media):
                found.append(block)
            elif isinstance(block, ToolResult):
                found += block.media
    return found


class Attachments:
    """For one conversation. Its multimodal items are marks in the text while the messages are arranged."""

    def __init__(self, placeholders: Placeholders) -> None:
        self.media: list[Media | None] = []  # after `render`: for each placeholder in the text, what it stands for
        self._placeholders = placeholders
        self._marked: list[Media] = []
        self._mark = secrets.token_hex(16)
        self._escaped = {token: token[0] + _ESCAPE + token[1:] for token in (placeholders.image, placeholders.video)}

    def mark(self, messages: list[Message]) -> list[Message]:
        return [replace(message, blocks=[self._as_text(block) for block in message.blocks]) for message in messages]

    def render(self, render: Callable[[list[Json], Json], str], messages: list[Json], variables: Json) -> str:
        """A template gets typed parts. One that drops or refuses them gets the placeholders as text."""
        try:
            messages = self._escape_placeholders(messages)
            variables = self._escape_placeholders(variables)
        except RecursionError:
            raise RequestError("The tools or the template's arguments are nested too deeply.", "tools") from None
        try:
            return self._render(render, messages, variables, inline=False)
        except TemplateTimeout:
            raise
        except RequestError:
            return self._render(render, messages, variables, inline=True)

    def _as_text(self, block: Block) -> Block:
        if isinstance(block, ToolResult):
            return ToolResult(block.call_id, block.text + "".join(map(self._new_mark, block.media)))
        return Text(self._new_mark(block)) if isinstance(block, Media) else block

    def _new_mark(self, media: Media) -> str:
        self._marked.append(media)
        return f"{self._mark}{len(self._marked) - 1}{self._mark}"

    def _escape_placeholders(self, value: Any) -> Any:
        if isinstance(value, str):
            for token, escaped in self._escaped.items():
                value = value.replace(token, escaped)
            return value
        if isinstance(value, dict):
            return {self._escape_placeholders(key): self._escape_placeholders(inner) for key, inner in value.items()}
        return [self._escape_placeholders(inner) for inner in value] if isinstance(value, list) else value

    def _render(
        self, render: Callable[[list[Json], Json], str], messages: list[Json], variables: Json, inline: bool
    ) -> str:
        order: list[Media] = []
        text = render([self._unmark(message, order, inline) for message in messages], variables)
        found = re.findall("|".join(map(re.escape, [*self._escaped, *self._escaped.values()])), text)
        written = [token for token in found if token in self._escaped]
        if len(order) != len(self._marked) or written != [self._placeholders.of(media) for media in order]:
            raise RequestError("The model's chat template does not show all of this conversation's images.", "messages")
        remaining = iter(order)
        self.media = [next(remaining) if token in self._escaped else None for token in found]
        for token, escaped in self._escaped.items():
            text = text.replace(escaped, token)
        return text

    def _unmark(self, message: Json, order: list[Media], inline: bool) -> Json:
        content = message["content"]
        text = content[0]["text"] if isinstance(content, list) else (content or "")
        if self._mark not in text:
            return message
        parts: list[Json] = []
        for index, piece in enumerate(text.split(self._mark)):
            if index % 2:  # between two marks stands an item's number
                media = self._marked[int(piece)]
                order.append(media)
                token = self._placeholders.of(media)
                kind = "image" if token == self._placeholders.image else "video"
                parts.append({"text": self._placeholders.inline.format(token)} if inline else {"type": kind})
            elif piece:
                parts.append({"type": "text", "text": piece})
        if not inline:
            return message | {"content": parts}
        text = "".join(part["text"] for part in parts)
        return message | {"content": [{"type": "text", "text": text}] if isinstance(content, list) else text}
