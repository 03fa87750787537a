"""/v1/completions."""

from banyan.api.body import Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.common import ChoicesAnswer, GenerationBody, ending
from banyan.api.prompts import Texts, TokenIds, list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply, Update
from banyan.frontend.job import Job
from banyan.protocol.messages import Logprobs, RequestError, TokenLogprob
from banyan.text.vocabulary import Vocabulary

DEFAULT_MAX_TOKENS = 16
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionBody(GenerationBody):
    REFUSED = {**GenerationBody.REFUSED, "suffix": "Write the model's own infilling tokens in `prompt`."}

    prompt: Texts | TokenIds
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool = True


class _LogprobTable:
    """Words one choice's logprobs in columns, and keeps count of the characters before each token."""

    def __init__(self, vocabulary: Vocabulary, choice: Choice) -> None:
        self._vocabulary = vocabulary
        self._hidden = vocabulary.special_ids if choice.request.decoding.skip_special_tokens else frozenset()
        self._offset = 0

    def echo(self, choice: Choice, text: str) -> Json:
        """The columns for the prompt, whose first token nothing predicts."""
        columns = self.columns([TokenLogprob(choice.request.token_ids[0], 0.0, [], []), *choice.prompt_logprobs])
        columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        if dropped := self._dropped_space(choice.request.token_ids):
            columns["text_offset"] = [max(0, offset - dropped) for offset in columns["text_offset"]]
        self._offset = len(text)
        return columns

    def columns(self, records: list[TokenLogprob]) -> Json:
        offsets = []
        for record in records:
            offsets.append(self._offset)
            if record.token_id not in self._hidden:
                self._offset += len(self._vocabulary[record.token_id].translate(None, _CONTINUATION_BYTES))
        return {
            "tokens": [self._name(record.token_id) for record in records],
            "token_logprobs": [record.logprob for record in records],
            "top_logprobs": [self._alternatives(record) for record in records],
            "text_offset": offsets,
        }

    def _dropped_space(self, token_ids: list[int]) -> int:
        """1 if the tokenizer gave the prompt's first token a space that the text lacks."""
        first = next((token_id for token_id in token_ids if token_id not in self._hidden), token_ids[0])
        return len(self._vocabulary[first]) - len(self._vocabulary.opening(first))

    def _alternatives(self, record: TokenLogprob) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, logprob in [*record.top, (record.token_id, record.logprob)]:
            alternatives.setdefault(self._name(token_id), logprob)
        return alternatives

    def _name(self, token_id: int) -> str:
        """Parts of characters are spelled as OpenAI spells them, which keeps their names distinct."""
        spelling = self._vocabulary[token_id]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class CompletionAnswer(ChoicesAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody, reply: Reply, echoes: list[str] | None) -> None:
        super().__init__(service, body, reply)
        self._echoes = echoes
        self._tables = None if body.logprobs is None else [_LogprobTable(service.vocabulary, c) for c in reply.choices]
        self._opened: set[int] = set()

    def content(self, choice: Choice) -> Json:
        return self._content(choice, choice.text(), choice.logprobs, is_first=True)

    def encode(self, update: Update) -> list[Json]:
        choice, output = update.choice, update.output
        if is_first := choice.index not in self._opened:
            self._opened.add(choice.index)
        entry = self._content(choice, output.text, output.logprobs or [], is_first)
        if self._returns_ids:
            entry["token_ids"] = output.token_ids
            if is_first:
                entry["prompt_token_ids"] = choice.request.token_ids
        if output.finish is not None:
            entry |= ending(choice)
        elif not (entry["text"] or entry["logprobs"] or self._returns_ids):
            return []
        return [self._chunk(entry)]

    def _content(self, choice: Choice, text: str, records: list[TokenLogprob], is_first: bool) -> Json:
        echo = self._echoes[choice.prompt_index] if self._echoes and is_first else None
        logprobs = None
        if self._tables:
            table = self._tables[choice.index]
            before = {} if echo is None else table.echo(choice, echo)
            logprobs = {name: before.get(name, []) + column for name, column in table.columns(records).items()}
        return {
            "index": choice.index,
            "text": echo + text if echo else text,
            "logprobs": logprobs,
            "finish_reason": None,
        }


async def completions(service: Service, body: CompletionBody) -> CompletionAnswer:
    """Continues one raw prompt or several."""
    if body.best_of not in (None, body.n):
        raise RequestError("`best_of` must equal `n`. Ask for `n` choices with `logprobs`, and pick one.", "best_of")
    logprobs = None if body.logprobs is None else Logprobs(body.logprobs, prompt_start=1 if body.echo else None)
    options = body.options(
        service, default_max_tokens=DEFAULT_MAX_TOKENS, logprobs=logprobs, names={"top_logprobs": "logprobs"}
    )
    prompts = list_prompts(body.prompt, "prompt")
    constraint = await service.constrain(body.output_format())
    reply = await service.complete([Job(prompt, options, body.add_special_tokens, constraint) for prompt in prompts])
    echoes = None
    if body.echo:
        echoes = [p if isinstance(p, str) else await service.detokenize(p, body.skip_special_tokens) for p in prompts]
    return CompletionAnswer(service, body, reply, echoes)


ENDPOINT = Endpoint(("/v1/completions",), CompletionBody, completions)
