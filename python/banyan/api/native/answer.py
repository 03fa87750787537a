"""The wording of /generate's replies."""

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
    """A list in `meta_info` with an entry for each record. A stream that repeats its entries words each once."""

    def __init__(self, word: Callable[[TokenLogprob], Any], width: int, unscored: list[Any]) -> None:
        self._word = word
        self._width = width
        self._earlier = unscored  # the entries that go before the new ones
        self._worded = 0  # records

    def entries(self, answer: Answer, records: list[TokenLogprob], repeats: bool) -> Any:
        earlier, new = self._earlier.copy(), records[self._worded :]
        self._worded = len(records)
        if not repeats:
            self._earlier = []
        worded = map(self._word_and_keep if repeats else self._word, new)
        return answer.listed(chain(earlier, worded), len(earlier) + len(new), self._width)

    def _word_and_keep(self, record: TokenLogprob) -> Any:
        self._earlier.append(self._word(record))
        return self._earlier[-1]


def _columns(side: str, asked: Logprobs, vocabulary: Vocabulary | None, first_id: int | None) -> dict[str, _Column]:
    """By their names in `meta_info`. `first_id` is a token that comes first, and that nothing predicts."""

    def triple(token_id: int, logprob: float | None) -> Triple:
        return logprob, token_id, None if vocabulary is None else vocabulary.text(token_id)

    unscored = [] if first_id is None else [triple(first_id, None)]
    columns = {f"{side}_token_logprobs": _Column(lambda record: triple(record.token_id, record.logprob), 1, unscored)}
    if asked.top:
        columns[f"{side}_top_logprobs"] = _Column(
            lambda record: list(starmap(triple, record.top)), asked.top, [None for _ in unscored]
        )
    if asked.token_ids:
        columns[f"{side}_token_ids_logprobs"] = _Column(
            lambda record: list(starmap(triple, record.chosen)), len(asked.token_ids), [None for _ in unscored]
        )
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
        self._sessions, self._branches, self._began = service.sessions, branches, began
        self._capacity = service.manager.capacity
        self._is_list = is_batch or len(reply.choices) > 1
        self._incremental = service.config.chat.incremental_streaming_output
        self._has_text = not service.config.model.skip_tokenizer_init
        self._vocabulary = service.vocabulary if logprob_texts else None
        self._returns_prompt_ids = prompt_ids
        self._columns: dict[int, tuple[dict[str, _Column], dict[str, _Column]]] = {}  # the input's and the output's

    def whole(self) -> Any:
        entries = (self._entry(choice, None) for choice in self.reply.choices)
        return self.listed(entries, len(self.reply.choices), CHOICE_WIDTH) if self._is_list else next(entries)

    def encode(self, update: Update) -> list[Json]:
        entry = self._entry(update.choice, update.output if self._incremental else None)
        return [entry | {"index": update.choice.index} if self._is_list else entry]

    @contextmanager
    def hold(self) -> Iterator[None]:
        with ExitStack() as held:
            for branch in filter(None, self._branches):
                held.enter_context(self._sessions.hold(branch))
            yield

    async def settle(self) -> None:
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
            entry["prompt_token_ids"] = self.listed(choice.request.token_ids, len(choice.request.token_ids))
        return entry

    def _logprobs(self, choice: Choice, asked: Logprobs) -> Json:
        if choice.index not in self._columns:
            first_id = None if asked.prompt_start is None else choice.request.token_ids[asked.prompt_start - 1]
            inputs = _columns("input", asked, self._vocabulary, first_id)
            self._columns[choice.index] = inputs, _columns("output", asked, self._vocabulary, None)
        repeats = self.stream and not self._incremental
        return {
            name: column.entries(self, records, repeats)
            for columns, records in zip(self._columns[choice.index], (choice.prompt_logprobs, choice.logprobs))
            for name, column in columns.items()
        }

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
            meta["hidden_states"] = self._states(choice)
        return meta

    def _states(self, choice: Choice) -> Any:
        """An entry for each output token: the prompt's matrix for the first, and a vector for each of the others."""
        length, states = len(choice.request.token_ids), np.frombuffer(choice.states, np.float32)
        rows = states.reshape(-1, self._capacity.hidden_size)[: length + max(0, len(choice.token_ids) - 1)]
        size = self._capacity.hidden_size
        prompt = self.listed((row.tolist() for row in rows[:length]), length, size)
        return self.listed(chain([prompt], (row.tolist() for row in rows[length:])), 1 + len(rows[length:]), size)
