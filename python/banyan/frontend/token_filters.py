"""`allowed_token_ids` and `bad_words`, in the form that the scheduler makes its masks from."""

import numpy as np
from msgspec.structs import replace

from banyan.frontend.job import Job, Options
from banyan.frontend.lanes import lane_for
from banyan.frontend.validator import Validator, check_size
from banyan.protocol.messages import Constraint, RequestError
from banyan.text.tokenizer import Tokenizer

MAX_BAD_WORDS = 1024
MAX_WORD_CHARACTERS = 128


class TokenFilters:
    """Builds the filters of one API call. Its prompts usually share their sampling options, and so one filter."""

    def __init__(self, validator: Validator, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._validator = validator
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._built: dict[int, Constraint] = {}  # by the identity of the sampling options

    async def constraint(self, job: Job) -> Constraint | None:
        """The job's constraint, with its filter if it has one."""
        sampling = job.options.sampling
        if not sampling.allowed_token_ids and not sampling.bad_words:
            return job.constraint
        if id(sampling) not in self._built:
            weight = len(sampling.allowed_token_ids or ()) + len(sampling.bad_words)
            self._built[id(sampling)] = await lane_for(weight).run(self._build, job.options)
        built = self._built[id(sampling)]
        return replace(job.constraint or built, allowed_tokens=built.allowed_tokens, bad_words=built.bad_words)

    def _build(self, options: Options) -> Constraint:
        allowed = np.ones(self._vocab_size, bool)
        token_ids = options.sampling.allowed_token_ids
        if token_ids:
            param = options.name("allowed_token_ids")
            self._validator.check_token_ids(token_ids, param)
            allowed[:] = False
            allowed[token_ids] = True
        param = options.name("bad_words")
        words = self._tokenize_words(options.sampling.bad_words, param)
        allowed[[word[0] for word in words if len(word) == 1]] = False
        if not allowed.any():
            raise RequestError(f"`{param}` bars every token that is allowed.", param)
        mask = np.packbits(allowed, bitorder="little").tobytes()
        return Constraint(allowed_tokens=mask, bad_words=tuple(word for word in words if len(word) > 1))

    def _tokenize_words(self, words: list[str], param: str) -> list[tuple[int, ...]]:
        """The tokens of each word: as it is at the start of a text, and after a space."""
        check_size(len(words), MAX_BAD_WORDS, "words", param)
        texts = []
        for word in words:
            check_size(len(word), MAX_WORD_CHARACTERS, "characters in a word", param)
            if not word.strip():
                raise RequestError(f"`{param}` has a word that is empty or blank.", param)
            texts += [word.lstrip(), " " + word.lstrip()]
        encodings = self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        spellings = {tuple(encoding.ids) for encoding in encodings}
        return sorted(ids for ids in spellings if ids and max(ids) < self._vocab_size)
