"""Limits on the products of a request's fields. Each field has a limit too, but their costs multiply."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from banyan.frontend.job import Job, Options
from banyan.frontend.validator import MAX_PROMPT_TOKENS
from banyan.protocol.messages import GenerateRequest, Logprobs, RequestError
from banyan.text.stop_regex import compile_stops


class TotalLimit(NamedTuple):
    """A limit on a sum over all the choices of all the prompts of one request."""

    limit: int
    unit: str
    advice: str = "Send fewer prompts or choices at a time."


PROMPT_TOKENS = TotalLimit(MAX_PROMPT_TOKENS, "tokens")
LOGPROB_VALUES = TotalLimit(1 << 24, "logprobs", "Ask for fewer choices, tokens or alternatives at a time.")
VECTOR_VALUES = TotalLimit(1 << 24, "values of embeddings and hidden states")
GRAMMAR_BYTES = TotalLimit(1 << 27, "bytes of grammars and token masks")
PARAMS_CHARACTERS = TotalLimit(1 << 25, "characters")
STOP_CHARACTERS = TotalLimit(1 << 23, "characters")
STOP_REGEX_SIZE = TotalLimit(1 << 18, "compiled instructions")
LOGIT_BIASES = TotalLimit(1 << 20, "entries")
BAD_WORDS = TotalLimit(1 << 18, "words")
BAD_WORD_TOKENS = TotalLimit(1 << 22, "tokens")

FEWEST_FITTED_TOKENS = 4096  # an output that has no limit of its own is never cut shorter than this for its logprobs


class RequestTotals:
    """Adds up one request's prompts as they are validated, so that it is refused before the rest cost anything."""

    def __init__(self, jobs: Sequence[Job], hidden_size: int) -> None:
        # Prompts usually share one SamplingOptions. Its cost is measured once, with the first of them, and multiplied
        # by the choices that share it. The key is the object's identity.
        self._uncounted: Counter[int] = Counter()
        for job in jobs:
            self._uncounted[id(job.options.sampling)] += job.options.n
        self._choices = self._uncounted.total()
        self._hidden_size = hidden_size
        self._sums: Counter[TotalLimit] = Counter()

    def fit(self, job: Job, prompt_length: int) -> Job:
        """Gives a job that sets no limit on its output the longest that the limit on logprobs allows."""
        options = job.options
        if options.logprobs is None or options.max_tokens is not None or options.default_max_tokens is not None:
            return job
        positions = LOGPROB_VALUES.limit // (self._choices * options.logprobs.width)
        max_tokens = positions - _scored_prompt_tokens(options.logprobs, prompt_length)
        if max_tokens < FEWEST_FITTED_TOKENS:
            return job
        return replace(job, options=replace(options, default_max_tokens=max_tokens))

    def add(self, options: Options, request: GenerateRequest) -> None:
        """Counts the choices of one prompt, of which `request` is one."""
        for total, field, amount in self._prompt_costs(request):
            self.count(total, options.name(field), amount * options.n)
        sharing_choices = self._uncounted.pop(id(options.sampling), 0)
        if sharing_choices:
            for total, field, amount in _sampling_costs(options, request):
                self.count(total, options.name(field), amount * sharing_choices)

    def count(self, total: TotalLimit, param: str, amount: int) -> None:
        self._sums[total] += amount
        reached = self._sums[total]
        if reached > total.limit:
            message = f"`{param}` may have at most {total.limit:,} {total.unit} over all its choices"
            raise RequestError(f"{message}, and has {reached:,} or more. {total.advice}", param)

    def _prompt_costs(self, request: GenerateRequest) -> Iterator[tuple[TotalLimit, str, int]]:
        """What one choice adds to each total if it runs to its end, and the field that asks for it."""
        prompt_length = len(request.token_ids)
        max_tokens = request.sampling.max_tokens
        if logprobs := request.logprobs:
            yield (
                LOGPROB_VALUES,
                "top_logprobs",
                (_scored_prompt_tokens(logprobs, prompt_length) + max_tokens) * logprobs.width,
            )
        if extras := request.extras:
            vectors = prompt_length if extras.embeds else 0
            if extras.hidden_states:
                vectors += prompt_length + max_tokens
            field = "return_hidden_states" if extras.hidden_states else "input_embeds"
            yield VECTOR_VALUES, field, vectors * self._hidden_size
            yield PARAMS_CHARACTERS, "custom_params", len(extras.params)


def _sampling_costs(options: Options, request: GenerateRequest) -> Iterator[tuple[TotalLimit, str, int]]:
    """What one choice adds to each total through its sampling options, and the field that asks for it."""
    if constraint := request.constraint:
        size = len(constraint.grammar or "") + len(constraint.allowed_tokens)
        yield GRAMMAR_BYTES, "response_format" if constraint.grammar else "allowed_token_ids", size
        yield BAD_WORDS, "bad_words", len(options.sampling.bad_words)
        yield BAD_WORD_TOKENS, "bad_words", constraint.bad_word_tokens
    yield STOP_CHARACTERS, "stop", sum(map(len, request.decoding.stop))
    yield LOGIT_BIASES, "logit_bias", len(request.sampling.logit_bias)
    if patterns := request.decoding.stop_regex:
        yield STOP_REGEX_SIZE, "stop_regex", compile_stops(patterns).size


def _scored_prompt_tokens(logprobs: Logprobs, prompt_length: int) -> int:
    """How many of the prompt's tokens have logprobs."""
    return 0 if logprobs.prompt_start is None else max(0, prompt_length - logprobs.prompt_start)
