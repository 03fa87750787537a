"""Reads the user's JSONL of prompts or conversations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banyan.api.openai.conversation import ConversationFields
from banyan.batches.jsonl import LineError, read_lines
from banyan.protocol.messages import RequestError
from banyan.settings.config import StartupError

SHOWN_FAULTS = 10
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class FilePrompt:
    line: int
    fields: dict[str, Any]  # the body of a request to /tokenize


def read_prompts(path: Path, max_characters: int, chat: bool) -> list[FilePrompt]:
    """`chat` says whether the model has a chat template."""
    prompts = []
    faults = []
    try:
        for entry in read_lines(path, max_characters):
            if isinstance(entry, LineError):
                faults.append(str(entry))
                continue
            number, content = entry
            try:
                prompts.append(FilePrompt(number, _fields(content, chat)))
            except RequestError as error:
                faults.append(f"Line {number}: {error.message}")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if faults:
        lines = [f"{path} cannot be used.", *faults[:SHOWN_FAULTS]]
        if len(faults) > SHOWN_FAULTS:
            lines.append(f"There are {len(faults) - SHOWN_FAULTS:,} more faults.")
        raise StartupError("\n".join(lines))
    if len(prompts) < 2:
        raise StartupError(f"Training needs at least 2 prompts, and {path} has {len(prompts)}.")
    return prompts


def _fields(line: dict[str, Any], chat: bool) -> dict[str, Any]:
    body = line["body"] if isinstance(line.get("body"), dict) else line
    turns = body.get("messages") or body.get("conversations")
    if turns is None:
        text = body.get("prompt") or body.get("text")
        if not isinstance(text, str) or not text.strip():
            raise RequestError("It needs a string in `prompt` or `text`, or a list in `messages` or `conversations`.")
        if not (chat and body.get("prompt")):
            return {"prompt": text}
        turns = [{"role": "user", "content": text}]
    if not chat:
        raise RequestError("It is a conversation, and the model has no chat template. Pass --chat-template.")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RequestError("A conversation must be a list of objects.")
    messages = [_message(turn) for turn in turns]
    while messages and messages[-1].get("role") == "assistant":  # the head must learn this model's answer
        messages.pop()
    if not messages:
        raise RequestError("The conversation has nothing to answer.")
    fields = {"messages": messages} | {key: body[key] for key in ("tools", "chat_template_kwargs") if key in body}
    ConversationFields.parse(fields).conversation()  # raises RequestError now, before the model is loaded
    return fields


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "from" not in turn:
        return turn
    return {"role": SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
