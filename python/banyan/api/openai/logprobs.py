"""How chat and completions format logprobs."""

from collections.abc import Iterator
from itertools import chain

from banyan.api.answer import Answer
from banyan.api.body import Json
from banyan.chat.reply import Choice
from banyan.protocol.messages import TokenLogprob
from banyan.text.vocabulary import Vocabulary

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobFormatter:
    """For one reply. Each position has `top` alternatives, or else the `named` tokens that the request lists."""

    def __init__(self, vocabulary: Vocabulary, top: int, named: int, by_id: bool) -> None:
        self.vocabulary = vocabulary
        self.width = 1 + (named or top)
        self._top = top
        self._by_id = by_id

    def chat(self, answer: Answer, records: list[TokenLogprob]) -> Json:
        return {"content": answer.lazy_list(map(self._chat_entry, records), len(records), self.width), "refusal": None}

    def prompt(self, answer: Answer, choice: Choice, top: int) -> object:
        """vLLM's `prompt_logprobs`. Nothing predicts the first token."""
        entries = (self._prompt_entry(record, top) for record in choice.prompt_logprobs)
        return answer.lazy_list(chain([None], entries), 1 + len(choice.prompt_logprobs), 1 + top)

    def name(self, token_id: int) -> str:
        """For completions. Parts of characters are spelled as OpenAI spells them, which keeps their names distinct."""
        if self._by_id:
            return f"token_id:{token_id}"
        spelling = self.vocabulary[token_id]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def by_name(self, record: TokenLogprob) -> dict[str, float]:
        """For completions, which always list the token itself."""
        alternatives: dict[str, float] = {}
        for token_id, logprob in [*self._alternatives(record), (record.token_id, record.logprob)]:
            alternatives.setdefault(self.name(token_id), logprob)
        return alternatives

    def _alternatives(self, record: TokenLogprob) -> list[tuple[int, float]]:
        if named := record.chosen:
            return list(dict([(record.token_id, record.logprob), *named]).items())
        return record.top[: self._top]  # `prompt_logprobs` may have asked for more

    def _chat_entry(self, record: TokenLogprob) -> Json:
        entry = self._chat_token(record.token_id, record.logprob)
        entry["top_logprobs"] = [self._chat_token(*other) for other in self._alternatives(record)]
        return entry

    def _chat_token(self, token_id: int, logprob: float) -> Json:
        token = f"token_id:{token_id}" if self._by_id else self.vocabulary.text(token_id)
        return {"token": token, "logprob": logprob, "bytes": list(self.vocabulary[token_id])}

    def _prompt_entry(self, record: TokenLogprob, top: int) -> Json:
        ranked = {record.token_id: (record.logprob, record.rank)}
        for rank, (token_id, logprob) in enumerate(record.top[:top], 1):
            ranked[token_id] = logprob, rank
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self.vocabulary.text(token_id)}
            for token_id, (logprob, rank) in ranked.items()
        }


class LogprobColumns:
    """Formats the logprobs of one choice of a completion, and counts the characters before each token."""

    def __init__(self, formatter: LogprobFormatter, choice: Choice) -> None:
        self._formatter = formatter
        self._vocabulary = formatter.vocabulary
        self._choice = choice
        self._hidden = self._vocabulary.special_ids if choice.request.decoding.skip_special_tokens else frozenset()
        self._offset = 0

    def columns(self, answer: Answer, records: list[TokenLogprob], echo: str | None) -> Json:
        """With `echo`, the prompt's tokens come first. Nothing predicts the first of them."""
        formatter = self._formatter
        output_ids = [record.token_id for record in records]
        if echo is None:
            unscored = []
            token_ids = output_ids
            offsets = self._offsets(output_ids)
        else:
            prompt_ids = self._choice.request.token_ids[: 1 + len(self._choice.prompt_logprobs)]
            unscored = [None]
            token_ids = prompt_ids + output_ids
            offsets = chain(self._prompt_offsets(prompt_ids, echo), self._offsets(output_ids))
            records = self._choice.prompt_logprobs + records
        length = len(token_ids)
        return {
            "tokens": answer.lazy_list(map(formatter.name, token_ids), length),
            "token_logprobs": answer.lazy_list(chain(unscored, (record.logprob for record in records)), length),
            "top_logprobs": answer.lazy_list(chain(unscored, map(formatter.by_name, records)), length, formatter.width),
            "text_offset": answer.lazy_list(offsets, length),
        }

    def _offsets(self, token_ids: list[int]) -> Iterator[int]:
        for token_id in token_ids:
            yield self._offset
            if token_id not in self._hidden:  # in UTF-8, each character has one byte that is not a continuation
                self._offset += len(self._vocabulary[token_id].translate(None, _CONTINUATION_BYTES))

    def _prompt_offsets(self, token_ids: list[int], text: str) -> Iterator[int]:
        first = next((token_id for token_id in token_ids if token_id not in self._hidden), token_ids[0])
        added_space = len(self._vocabulary[first]) - len(self._vocabulary.opening(first))  # which the text lacks
        for offset in self._offsets(token_ids):
            yield max(0, offset - added_space)
        self._offset = len(text)
