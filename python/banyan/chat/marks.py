"""Marks that go through a template with the text, and are resolved in the prompt that comes out."""

import re
import secrets

from banyan.chat.template import Json

# Within a word, it keeps the template from recognizing that word. Unicode reserves it for a program's own use.
DISGUISE = "\ufdd0"
_TAG_START = re.compile(r"[<\[](?=[^\s<>\[\]]+[>\]])")
_DELIMITER = secrets.token_hex(16)
_INSERTION_MARK = re.compile(rf"{_DELIMITER}(\d+){_DELIMITER}")


def disguise_tags(message: Json) -> Json:
    """Some templates refuse a message that spells their own markup, as a reply with its reasoning in it does."""

    def disguised(value: object) -> object:
        if isinstance(value, list):
            return [part | {"text": disguised(part["text"])} if "text" in part else part for part in value]
        return _TAG_START.sub(rf"\g<0>{DISGUISE}", value) if isinstance(value, str) else value

    return {key: disguised(value) for key, value in message.items()}


class PromptMarks:
    """The marks of one rendering."""

    def __init__(self) -> None:
        self._insertions: list[tuple[str, str]] = []

    def text_before(self, anchor: str, text: str) -> str:
        """A mark that puts `text` into the prompt, before the last `anchor` that precedes the mark."""
        self._insertions.append((anchor, text))
        return f"{_DELIMITER}{len(self._insertions) - 1}{_DELIMITER}"

    def resolve(self, prompt: str) -> str:
        """The rendered prompt with the insertions made, and without any mark."""
        if self._insertions:
            prompt = self._insert(prompt)
        return prompt.replace(DISGUISE, "")

    def _insert(self, prompt: str) -> str:
        pending = dict(enumerate(self._insertions))
        pieces = []
        done = 0
        for mark in _INSERTION_MARK.finditer(prompt):
            anchor, text = pending.pop(int(mark[1]), ("", ""))  # a template may write a marked name twice
            start = prompt.rfind(anchor, done, mark.start())
            if start < 0:
                start = mark.start()
            pieces += [prompt[done:start], text, prompt[start : mark.start()]]
            done = mark.end()
        return "".join(pieces) + prompt[done:]
