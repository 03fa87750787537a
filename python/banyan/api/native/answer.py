"""Formats /generate's replies."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, starmap
from typing import Any

import msgspec
import numpy as np

from banyan.api.answer import CHOICE_WIDTH, Answer
from banyan.api.body import Json
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply, Update
from banyan.frontend.sessions import Branch
from banyan.protocol.messages import Logprobs, Output, TokenLogprob
from banyan.text.vocabulary import Vocabulary

Triple = tuple[float | None, int, str | None]


class _Column:
    """A list in `meta_info` with an entry for each logprob record.

    A cumulative stream repeats all entries in every chunk, so it keeps them, and formats each only once.
    """

    def __init__(self, format_entry: Callable[[TokenLogprob], Any], width: int, unscored: list[Any]) -> None:
        self._format = format_entry
        self._width = width
        self._earlier = unscored  # the entries that go before the new ones
        self._records_read = 0

    def entries(self, answer: Answer, records: list[TokenLogprob], cumulative: bool) -> Any:
        earlier = self._earlier.copy()
        new = records[self._records_read :]
        self._records_read = len(records)
        if cumulative:
            formatted = map(self._format_and_keep, new)
        else:
            formatted = map(self._format, new)
            self._earlier = []
        return answer.lazy_list(chain(earlier, formatted), len(earlier) + len(new), self._width)

    def _format_and_keep(self, record: TokenLogprob) -> Any:
        self._earlier.append(self._format(record))
        return self._earlier[-1]


def _columns(side: str, asked: Logprobs, vocabulary: Vocabulary | None, first_id: int | None) -> dict[str, _Column]:
    """By their names in `meta_info`. `first_id` is a token that comes first, and that nothing predicts."""

    def triple(token_id: int, logprob: float | None) -> Triple:
        return logprob, token_id, None if vocabulary is None else vocabulary.text(token_id)

    def token(record: TokenLogprob) -> Triple:
        return triple(record.token_id, record.logprob)

    def top_tokens(record: TokenLogprob) -> list[Triple]:
        return list(starmap(triple, record.top))

    def named_tokens(record: TokenLogprob) -> list[Triple]:
        return list(starmap(triple, record.chosen))

    unscored = [] if first_id is None else [triple(first_id, None)]
    columns = {f"{side}_token_logprobs": _Column(token, 1, unscored)}
    if asked.top:
        columns[f"{side}_top_logprobs"] = _Column(top_tokens, asked.top, [None] * len(unscored))
    if asked.token_ids:
        columns[f"{side}_token_ids_logprobs"] = _Column(named_tokens, len(asked.token_ids), [None] * len(unscored))
    return columns


class GenerateAnswer(Answer):
    """Each chunk of a stream repeats all that its choice has produced, unless the server streams increments."""

    def __init__(
        self,
        service: Service,
        reply: Reply,
        branches: Sequence[Branch | None],
        *,
        stream: bool,
        is_batch: bool,
        logprob_texts: bool,
        prompt_ids: bool,
        began: float,
    ) -> None:
        super().__init__(reply, stream)
        self._sessions = service.sessions
        self._branches = branches
        self._began = began
        self._capacity = service.manager.capacity
        self._is_list = is_batch or len(reply.choices) > 1
        self._incremental = service.config.chat.incremental_streaming_output
        self._has_text = not service.config.model.skip_tokenizer_init
        self._vocabulary = service.vocabulary if logprob_texts else None
        self._returns_prompt_ids = prompt_ids
        self._columns: dict[int, tuple[dict[str, _Column], dict[str, _Column]]] = {}  # the input's and the output's

    def whole(self) -> Any:
        entries = (self._entry(choice, None) for choice in self.reply.choices)
        return self.lazy_list(entries, len(self.reply.choices), CHOICE_WIDTH) if self._is_list else next(entries)

    def encode(self, update: Update) -> list[Json]:
        entry = self._entry(update.choice, update.output if self._incremental else None)
        return [entry | {"index": update.choice.index} if self._is_list else entry]

    @contextmanager
    def reserve(self) -> Iterator[None]:
        with ExitStack() as held:
            for branch in filter(None, self._branches):
                held.enter_context(self._sessions.hold(branch))
            yield

    async def on_finish(self) -> None:
        for choice in self.reply.choices:
            if branch := self._branches[choice.prompt_index]:
                self._sessions.record(branch, choice.request.token_ids, choice.token_ids)
                await asyncio.sleep(0)  # a turn that replaces others goes through its whole session

    def _entry(self, choice: Choice, increment: Output | None) -> Json:
        meta: Json = {
            "id": self.reply.labels[choice.prompt_index],
            "finish_reason": None,
            "prompt_tokens": len(choice.request.token_ids),
            "completion_tokens": len(choice.token_ids),
            "cached_tokens": choice.cached_tokens,
        }
        if choice.finish is not None:
            meta |= self._ending(choice)
        if asked := choice.request.logprobs:
            meta |= self._logprobs(choice, asked)
        if increment is None:
            entry = {"text": choice.text(), "output_ids": choice.token_ids.copy(), "meta_info": meta}
        else:
            entry = {"text": increment.text, "output_ids": increment.token_ids, "meta_info": meta}
        if not self._has_text:
            del entry["text"]
        if self._returns_prompt_ids and choice.finish is not None:
            entry["prompt_token_ids"] = self.lazy_list(choice.request.token_ids, len(choice.request.token_ids))
        return entry

    def _logprobs(self, choice: Choice, asked: Logprobs) -> Json:
        if choice.index not in self._columns:
            first_id = None if asked.prompt_start is None else choice.request.token_ids[asked.prompt_start - 1]
            inputs = _columns("input", asked, self._vocabulary, first_id)
            self._columns[choice.index] = inputs, _columns("output", asked, self._vocabulary, None)
        cumulative = self.stream and not self._incremental
        inputs, outputs = self._columns[choice.index]
        fields = {name: column.entries(self, choice.prompt_logprobs, cumulative) for name, column in inputs.items()}
        fields |= {name: column.entries(self, choice.logprobs, cumulative) for name, column in outputs.items()}
        return fields

    def _ending(self, choice: Choice) -> Json:
        assert choice.finish is not None
        details: Json = {
            "stop": {"matched": choice.finish.matched},
            "length": {"length": len(choice.token_ids)},
            "abort": {"message": "The request was aborted."},
        }
        reason = {"type": choice.finish.reason, **details[choice.finish.reason]}
        meta = {"finish_reason": reason, "e2e_latency": time.monotonic() - self._began}
        meta["weight_version"] = choice.versions[-1].version
        meta["weight_versions"] = msgspec.to_builtins(choice.versions)
        if self._capacity.drafts:
            meta["spec_verify_ct"] = choice.verifications
        if choice.verifications:
            meta["spec_accept_length"] = choice.verified_tokens / choice.verifications
        if choice.request.extras and choice.request.extras.hidden_states:
            meta["hidden_states"] = self._hidden_states(choice)
        return meta

    def _hidden_states(self, choice: Choice) -> Any:
        """An entry for each output token: the prompt's matrix for the first, and a vector for each of the others."""
        hidden_size = self._capacity.hidden_size
        prompt_length = len(choice.request.token_ids)
        rows = np.frombuffer(choice.states, np.float32).reshape(-1, hidden_size)
        prompt_rows = rows[:prompt_length]
        output_rows = rows[prompt_length:][: max(0, len(choice.token_ids) - 1)]
        prompt = self.lazy_list((row.tolist() for row in prompt_rows), prompt_length, hidden_size)
        entries = chain([prompt], (row.tolist() for row in output_rows))
        return self.lazy_list(entries, 1 + len(output_rows), hidden_size)
