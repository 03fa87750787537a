"""The wording of /generate's replies."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from banyan.api.answer import Answer
from banyan.api.body import Json
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply, Update
from banyan.frontend.sessions import Branch
from banyan.protocol.messages import Logprobs, Output, TokenLogprob

Triple = tuple[float | None, int, str | None]


class _Columns:
    """One side's logprobs as `meta_info` holds them. Each record is worded once, however often it is sent."""

    def __init__(self, side: str, asked: Logprobs, service: Service, with_text: bool) -> None:
        self._side, self._asked = side, asked
        self._vocabulary = service.vocabulary if with_text else None
        self._tokens: list[Triple] = []
        self._top: list[list[Triple] | None] = []
        self._chosen: list[list[Triple] | None] = []
        self._worded = self._sent = 0

    def add_unscored(self, token_id: int) -> None:
        self._tokens.append(self._triple(token_id, None))
        self._top.append(None)
        self._chosen.append(None)

    def fields(self, records: list[TokenLogprob], only_new: bool) -> Json:
        for record in records[self._worded :]:
            self._tokens.append(self._triple(record.token_id, record.logprob))
            self._top.append([self._triple(*pair) for pair in record.top])
            self._chosen.append([self._triple(*pair) for pair in record.chosen])
        self._worded = len(records)
        start, self._sent = self._sent if only_new else 0, len(self._tokens)
        fields: Json = {f"{self._side}_token_logprobs": self._tokens[start:]}
        if self._asked.top:
            fields[f"{self._side}_top_logprobs"] = self._top[start:]
        if self._asked.token_ids:
            fields[f"{self._side}_token_ids_logprobs"] = self._chosen[start:]
        return fields

    def _triple(self, token_id: int, logprob: float | None) -> Triple:
        return logprob, token_id, None if self._vocabulary is None else self._vocabulary.text(token_id)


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
        began: float,
    ) -> None:
        super().__init__(reply, stream)
        self._sessions, self._branches, self._began = service.sessions, branches, began
        self._capacity, self._weights = service.manager.capacity, service.weights
        self._is_list = is_batch or len(reply.choices) > 1
        self._incremental = service.config.chat.incremental_streaming_output
        self._has_text = not service.config.model.skip_tokenizer_init
        self._columns: dict[int, tuple[_Columns, _Columns]] = {}
        for choice in reply.choices:
            if (asked := choice.request.logprobs) is not None:
                inputs = _Columns("input", asked, service, logprob_texts)
                if asked.prompt_start is not None:
                    inputs.add_unscored(choice.request.token_ids[asked.prompt_start - 1])
                self._columns[choice.index] = inputs, _Columns("output", asked, service, logprob_texts)

    def whole(self) -> Json | list[Json]:
        entries = [self._entry(choice, None) for choice in self.reply.choices]
        return entries if self._is_list else entries[0]

    def encode(self, update: Update) -> list[Json]:
        entry = self._entry(update.choice, update.output if self._incremental else None)
        return [entry | {"index": update.choice.index} if self._is_list else entry]

    async def settle(self) -> None:
        for choice in self.reply.choices:
            if branch := self._branches[choice.prompt_index]:
                self._sessions.record(branch, choice.request.token_ids, choice.token_ids)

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
        if columns := self._columns.get(choice.index):
            meta |= columns[0].fields(choice.prompt_logprobs, increment is not None)
            meta |= columns[1].fields(choice.logprobs, increment is not None)
        if increment is None:
            entry = {"text": choice.text(), "output_ids": choice.token_ids.copy(), "meta_info": meta}
        else:
            entry = {"text": increment.text, "output_ids": increment.token_ids, "meta_info": meta}
        if not self._has_text:
            del entry["text"]
        return entry

    def _ending(self, choice: Choice) -> Json:
        assert choice.finish is not None
        details: Json = {
            "stop": {"matched": choice.finish.matched},
            "length": {"length": len(choice.token_ids)},
            "abort": {"message": "The request was aborted."},
        }
        reason = {"type": choice.finish.reason, **details[choice.finish.reason]}
        meta = {"finish_reason": reason, "e2e_latency": time.monotonic() - self._began}
        meta["weight_version"] = self._weights.version
        if self._capacity.drafts:
            meta["spec_verify_ct"] = choice.verifications
        if choice.verifications:
            meta["spec_accept_length"] = choice.verified_tokens / choice.verifications
        if choice.request.extras and choice.request.extras.hidden_states:
            meta["hidden_states"] = self._states(choice)
        return meta

    def _states(self, choice: Choice) -> list[Any]:
        """An entry for each output token: the prompt's matrix for the first, and a vector for each of the others."""
        length, states = len(choice.request.token_ids), np.frombuffer(choice.states, np.float32)
        rows = states.reshape(-1, self._capacity.hidden_size)[: length + max(0, len(choice.token_ids) - 1)]
        vectors = [row.tolist() for row in rows]  # one at a time, so that the event loop gets its turns
        return [vectors[:length], *vectors[length:]]
