"""The validators for models with cross attention, whose slots hold more than a prompt and its output."""

import dataclasses
from collections.abc import Sequence

from banyan.frontend.job import Job, Options
from banyan.frontend.validator import Validator
from banyan.protocol.capacity import ENCODER_KV_UNIT, Capacity, EncoderDecoder, encoder_kv_length, encoder_kv_starts
from banyan.protocol.messages import RequestError


def validator_for(capacity: Capacity) -> type[Validator]:
    if capacity.encoder_decoder:
        return Seq2SeqValidator
    return CrossImageValidator if capacity.crosses_to_images else Validator


class CrossImageValidator(Validator):
    """An image's vectors take room in the context, as tokens do."""

    def _max_tokens(self, options: Options, prompt_length: int) -> int:
        extras = options.extras
        if not (extras and extras.items):
            return super()._max_tokens(options, prompt_length)
        if extras.hidden_states:
            raise RequestError("This model gives no hidden states for a prompt with images.", "return_hidden_states")
        positions = encoder_kv_starts(extras.items)[-1]
        try:
            return super()._max_tokens(options, positions + prompt_length)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            raise RequestError(
                f"{error.message} Its images count as {positions:,}.", error.param, code=error.code
            ) from None


class Seq2SeqValidator(Validator):
    """An encoder-decoder's prompt and output each have a limit of their own."""

    def check_chat(self) -> None:
        message = "This model is an encoder-decoder, and has no conversations. Use /v1/completions or /generate."
        raise RequestError(message, code="unsupported_route")

    def check_jobs(self, jobs: Sequence[Job]) -> None:
        super().check_jobs(jobs)
        for job in jobs:
            extras, logprobs = job.options.extras, job.options.logprobs
            asked = {
                "session_params": job.history,
                "input_embeds": extras and extras.embeds,
                "return_hidden_states": extras and extras.hidden_states,
                job.options.name("logprob_start"): logprobs and logprobs.prompt_start is not None,
            }
            if param := next(filter(asked.get, asked), None):
                raise RequestError(f"`{param}` needs a causal model, and this one's prompt goes to an encoder.", param)

    def too_long(self, request_size: str, param: str, is_chat: bool = False) -> RequestError:
        model, pool = self._model, self._capacity.max_request_tokens
        if pool < self._capacity.context_length:
            advice = f" The KV pool holds {pool:,} in all, of which a prompt takes a multiple of {ENCODER_KV_UNIT}."
        else:
            advice = "" if self._config.allow_auto_truncate else " --allow-auto-truncate would cut it."
        limits = f"up to {model.max_tokens:,} of prompt and {model.max_tokens - len(model.start_ids):,} of output"
        message = f"{request_size}, and the model takes {limits}. Shorten it.{advice}"
        return RequestError(message, param, code="context_length_exceeded")

    @property
    def _model(self) -> EncoderDecoder:
        assert self._capacity.encoder_decoder is not None
        return self._capacity.encoder_decoder

    def _room(self, prompt_length: int) -> int:
        model, after = self._model, self._capacity.max_request_tokens - encoder_kv_length(prompt_length)
        return -1 if prompt_length > model.max_tokens else min(model.max_tokens, after) - len(model.start_ids)

    def _truncate(self, options: Options, token_ids: list[int]) -> tuple[Options, list[int]]:
        """Keeps the prompt's last token, with which the encoder expects it to close."""
        positions = self._capacity.max_request_tokens - len(self._model.start_ids) - 1
        if len(token_ids) > (limit := min(self._model.max_tokens, positions - positions % ENCODER_KV_UNIT)) > 0:
            token_ids = token_ids[: limit - 1] + token_ids[-1:]
        room = max(self._room(len(token_ids)), 0)
        max_tokens = None if options.max_tokens is None else min(options.max_tokens, room)
        return dataclasses.replace(options, max_tokens=max_tokens, min_tokens=min(options.min_tokens, room)), token_ids
