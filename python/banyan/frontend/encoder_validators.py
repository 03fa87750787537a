"""The validators for models with cross attention, whose slots hold more than a prompt and its output."""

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
            extras = job.options.extras
            logprobs = job.options.logprobs
            asked = {
                "session_params": job.history,
                "input_embeds": extras and extras.embeds,
                "return_hidden_states": extras and extras.hidden_states,
                job.options.name("logprob_start"): logprobs and logprobs.prompt_start is not None,
            }
            for param, is_asked in asked.items():
                if is_asked:
                    message = f"`{param}` needs a causal model, and this one's prompt goes to an encoder."
                    raise RequestError(message, param)

    def too_long(self, request_size: str, param: str, is_chat: bool = False) -> RequestError:
        model = self._model
        pool = self._capacity.max_request_tokens
        advice = ""
        if pool < self._capacity.context_length:
            advice = f" The KV pool holds {pool:,} in all, of which a prompt takes a multiple of {ENCODER_KV_UNIT}."
        elif not self._config.allow_auto_truncate:
            advice = " --allow-auto-truncate would cut it."
        limits = f"up to {model.max_tokens:,} of prompt and {model.max_tokens - len(model.start_ids):,} of output"
        message = f"{request_size}, and the model takes {limits}. Shorten it.{advice}"
        return RequestError(message, param, code="context_length_exceeded")

    @property
    def _model(self) -> EncoderDecoder:
        assert self._capacity.encoder_decoder is not None
        return self._capacity.encoder_decoder

    def _max_output(self, prompt_length: int) -> int:
        model = self._model
        if prompt_length > model.max_tokens:
            return -1
        decoder_positions = self._capacity.max_request_tokens - encoder_kv_length(prompt_length)
        return min(model.max_tokens, decoder_positions) - len(model.start_ids)

    def _truncate_prompt(self, options: Options, token_ids: list[int]) -> list[int]:
        """Keeps the prompt's last token, with which the encoder expects it to close."""
        encoder_positions = self._capacity.max_request_tokens - len(self._model.start_ids) - 1
        encoder_positions -= encoder_positions % ENCODER_KV_UNIT
        limit = min(self._model.max_tokens, encoder_positions)
        if 0 < limit < len(token_ids):
            return token_ids[: limit - 1] + token_ids[-1:]
        return token_ids
