"""Finds what a model itself writes of an assistant's message: all after the generation prompt, up to its turn's end.

From trial answers it learns the markup of reasoning, and any frame around the parts of a reply.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from banyan.chat.formats import Frame, ReasoningFormat
from banyan.chat.learning.differences import is_tag, segments, shared_end, shared_start, units
from banyan.chat.learning.support import TemplateSupport
from banyan.chat.learning.trials import ANSWER, ASSISTANT, QUESTION, THOUGHT, TOOL, USER, Trials
from banyan.chat.named_formats import REASONING_FORMATS, mentioned
from banyan.chat.template import Json

_WORDS_IN_MARKUP = 8  # more are a sentence


class Replies:
    """`thinking` holds the variables that turn thinking on. `eos_tokens` are the tokens that end a turn, as text."""

    def __init__(self, trials: Trials, support: TemplateSupport, thinking: Json, eos_tokens: Collection[str]) -> None:
        self._trials = trials
        self._support = support
        self._thinking = thinking
        self._eos_tokens = eos_tokens
        self._prompt = self._after_question(None)
        without_generation_prompt = trials.render([USER], add_generation_prompt=False).rpartition(QUESTION)[2]
        self._unasked = _unasked_ending(without_generation_prompt, self._prompt)
        self._has_generation_prompt = without_generation_prompt != self._prompt or bool(self._unasked)
        self._before_answer, _, after_answer = self._after_question(ASSISTANT).partition(ANSWER)
        answer_end, self._turn_end = self._split_off_turn_end(after_answer)
        self.frame = Frame(ends=(answer_end.strip(),) if answer_end.strip() else ())
        self.reasoning = self._shown_reasoning() or self._hinted_reasoning()
        if not self.frame.answer:
            self._learn_answer_without_reasoning()
        if self.reasoning and self.reasoning.frame.literals:
            self.frame = self.reasoning.frame

    def written(self, message: Json, **variables: Any) -> str:
        """What the model would write for an assistant's message that has no reasoning."""
        text = self._after_question(message, **variables)
        starts = [self._prompt] if self.frame.answer else [self._prompt, self._before_answer.rstrip()]
        text = text[max(len(shared_start(text, start)) for start in starts) :]
        if not self.frame.start:
            text = self._without_reasoning(text)
        before_eos = self._before_eos(text)
        if before_eos != text:
            return before_eos
        turn_end = self._turn_end.strip()
        if text.rstrip().endswith(turn_end):
            return text.rstrip().removesuffix(turn_end)
        *pieces, last = units(text.rstrip()) or [""]
        return "".join(pieces) if is_tag(last) else text  # a turn of calls may end with a tag of its own

    def _after_question(self, reply: Json | None, **variables: Any) -> str:
        messages = [USER, reply] if reply else [USER]
        text = self._trials.render(messages, add_generation_prompt=not reply, **variables).rpartition(QUESTION)[2]
        return text.removesuffix(self._unasked) if reply else text

    def _before_eos(self, text: str) -> str:
        for token in self._eos_tokens:
            text = text.partition(token)[0]
        return text

    def _without_reasoning(self, text: str) -> str:
        if self.reasoning is None:
            return text
        _, closer, rest = text.partition(self.reasoning.closer)
        return rest if closer else text

    def _split_off_turn_end(self, after_answer: str) -> tuple[str, str]:
        """The markup that the model writes after its answer, and the rest, from the token that stops it."""
        written = self._before_eos(after_answer)
        if written == after_answer:
            pieces = units(after_answer)
            last_tag = max((index for index, unit in enumerate(pieces) if is_tag(unit)), default=0)
            written = "".join(pieces[:last_tag])
        if not any(map(is_tag, units(written))):
            written = ""
        return written, after_answer[len(written) :]

    def _shown_reasoning(self) -> ReasoningFormat | None:
        """The markup that the template writes around reasoning, before an answer or else before a call."""
        key = self._support.reasoning_key
        if key is None:
            return None
        thinking = self._thinking
        prompt = self._after_question(None, **thinking)
        try:
            with_thought = self._after_question(ASSISTANT | {key: THOUGHT}, **thinking)
            before, between, _ = segments(with_thought, THOUGHT, ANSWER)
            plain = self._after_question(ASSISTANT, **thinking).partition(ANSWER)[0]
            prompt += self._learn_first_start(before, between, plain)
            closer = self._learn_frame(between, plain, prompt)
        except LookupError:
            if self._support.calls is None:
                return None
            calling = self._support.calls.style.exchange(1, **{key: THOUGHT})[0]
            before, found, after = self._after_question(calling, **thinking).partition(THOUGHT)
            closer = next(filter(is_tag, units(after)), "") if found else ""

        opener = before[len(shared_start(before, prompt)) :]
        if not opener.strip():  # the generation prompt holds it
            pieces = units(before if prompt.rstrip().endswith(closer.strip()) else prompt)
            tags = [index for index, unit in enumerate(pieces) if is_tag(unit)]
            count = max(1, sum(map(is_tag, units(closer))))
            if len(tags) < count:
                return None
            opener = "".join(pieces[tags[-count] :])
        if not closer.strip() or not any(map(is_tag, units(opener + closer))):
            return None
        return _with_known_quirks(
            ReasoningFormat(opener.rstrip() if self.frame.start else opener.strip(), closer.strip())
        )

    def _learn_first_start(self, before_reasoning: str, between: str, before_plain_answer: str) -> str:
        """The tag that starts every message, if the generation prompt leaves even the first one to the model."""
        start = shared_start(before_reasoning, before_plain_answer).removeprefix(self._prompt)
        if self._has_generation_prompt or not is_tag(start) or start not in between:
            return ""
        self._prompt += start
        self.frame = replace(self.frame, first_start=start)
        return start

    def _learn_frame(self, between: str, before_plain_answer: str, prompt: str) -> str:
        """Takes any frame out of the text between reasoning and an answer, and returns the closer that is left."""
        lead_in = before_plain_answer.removeprefix(shared_start(before_plain_answer, prompt))
        answer = shared_end(between, lead_in)
        closer = between.removesuffix(answer)
        if not closer.strip():  # an answer without reasoning has the closer too
            return between
        if answer.strip():
            end, start = _split_message_break(closer, prompt)
            ends = (*self.frame.ends, end) if start else self.frame.ends
            answer = answer if start else answer.lstrip()
            self.frame = replace(self.frame, start=start, answer=answer, ends=tuple(dict.fromkeys(filter(None, ends))))
            return end
        return closer

    def _hinted_reasoning(self) -> ReasoningFormat | None:
        """For a template that never shows reasoning: tags that it mentions, or one that ends its generation prompt."""
        if row := mentioned(REASONING_FORMATS, self._trials.template.source):
            return row.format
        prompt = self._after_question(None, **self._thinking)
        only_in_prompt = prompt.removeprefix(shared_start(prompt, self._before_answer)).strip()
        if not only_in_prompt or not self._before_answer:
            return None
        opener = units(only_in_prompt)[-1]
        if not (is_tag(opener) and opener[1].isalpha()):
            return None
        return ReasoningFormat(opener, f"{opener[0]}/{opener[1:]}")

    def _learn_answer_without_reasoning(self) -> None:
        shared = shared_start(self._before_answer, self._prompt)
        if not self._has_generation_prompt or self._without_reasoning(self._prompt.removeprefix(shared)).strip():
            return
        answer = self._without_reasoning(self._before_answer.removeprefix(shared))
        if not answer.strip():
            return
        if self._support.calls:
            with suppress(LookupError):
                spoken = self._support.calls.style.exchange(1, content=ANSWER)[0]
                _, between, _ = segments(self._after_question(spoken), ANSWER, TOOL)
                end, start = _split_message_break(between, self._prompt)
                if start:
                    self.frame = Frame(start, answer, tuple(filter(None, (*self.frame.ends, end))))
                    return
        if is_tag(units(answer.strip())[-1]):
            self.frame = replace(self.frame, answer=answer.lstrip())


def _unasked_ending(without_generation_prompt: str, prompt: str) -> str:
    """What a template writes after any last message: a generation prompt that nobody asked for, or instructions.

    Both arguments are what follows a user's text: without a generation prompt, and with one.
    """
    pieces = units(without_generation_prompt)
    tags = [index for index, unit in enumerate(pieces) if is_tag(unit)]
    if len(tags) > 1 and (
        without_generation_prompt == prompt or len(without_generation_prompt.split()) > _WORDS_IN_MARKUP
    ):
        return "".join(pieces[tags[0] + 1 :])
    return ""


def _split_message_break(between: str, prompt: str) -> tuple[str, str]:
    """What ends one message, and what starts the next as it ends the generation prompt. That may be ""."""
    start = shared_end(between, prompt)
    first, *others = units(start) or [""]
    if start == between and is_tag(first) and others:  # the user's message ends as the model's does
        start = "".join(others)
    return (between.removesuffix(start), start) if start.strip() else (between, "")


def _with_known_quirks(learned: ReasoningFormat) -> ReasoningFormat:
    """A named format with the same tags may know more than the template shows."""
    for row in REASONING_FORMATS:
        has_same_tags = row.format.opener.strip() == learned.opener.strip() and row.format.closer == learned.closer
        if row.overrides_template and has_same_tags:
            return row.format
    return learned
