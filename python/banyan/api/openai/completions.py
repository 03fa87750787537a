"""/v1/completions."""

from banyan.api.body import Json
from banyan.api.endpoint import Endpoint
from banyan.api.openai.common import ChoicesAnswer, ChoicesBody
from banyan.api.openai.logprobs import LogprobColumns
from banyan.api.prompts import Texts, TokenIds, list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply, Update
from banyan.frontend.job import Job
from banyan.protocol.messages import RequestError, TokenLogprob

DEFAULT_MAX_TOKENS = 16


class CompletionBody(ChoicesBody):
    REFUSED = {
        **ChoicesBody.REFUSED,
        "suffix": "Write the model's own infilling tokens in `prompt`.",
        "thinking_token_budget": "Use /v1/chat/completions.",
    }

    prompt: Texts | TokenIds
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool = True


class CompletionAnswer(ChoicesAnswer):
    ID_PREFIX = "cmpl-"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, service: Service, body: CompletionBody, reply: Reply, echoes: list[str] | None) -> None:
        super().__init__(service, body, reply, body.logprobs or 0)
        self._echoes = echoes
        self._logprob_columns: list[LogprobColumns] = []  # for each choice, if logprobs are asked for
        if body.logprobs is not None:
            self._logprob_columns = [LogprobColumns(self._logprob_formatter, choice) for choice in reply.choices]
        self._opened: set[int] = set()

    def content(self, choice: Choice) -> Json:
        content = self._content(choice, choice.text(), choice.logprobs, is_first=True)
        if self._prompt_top is not None:
            content["prompt_logprobs"] = self._logprob_formatter.prompt(self, choice, self._prompt_top)
        return content

    def encode(self, update: Update) -> list[Json]:
        choice = update.choice
        output = update.output
        is_first = choice.index not in self._opened
        self._opened.add(choice.index)
        entry = self._content(choice, output.text, output.logprobs or [], is_first)
        if self._returns_ids:
            entry["token_ids"] = output.token_ids
        if is_first and self._returns_prompt_ids:
            entry["prompt_token_ids"] = self._prompt_ids(choice)
        if output.finish is not None:
            entry |= self._ending(choice)
        elif not (entry["text"] or entry["logprobs"] or self._returns_prompt_ids):
            return []
        return [self._chunk(entry)]

    def _content(self, choice: Choice, text: str, records: list[TokenLogprob], is_first: bool) -> Json:
        echo = self._echoes[choice.prompt_index] if self._echoes and is_first else None
        logprobs = None
        if self._logprob_columns:
            logprobs = self._logprob_columns[choice.index].columns(self, records, echo)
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
    options = body.options(
        service,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        logprobs=body.wanted_logprobs(service, body.logprobs, scores_prompt=body.echo),
        truncation=body.truncation(),
        names=body.logprob_names("logprobs"),
    )
    prompts = list_prompts(body.prompt, "prompt")
    output_format = await service.lane.run_or_inline(body.output_format)
    constraint = await service.constrain(output_format)
    jobs = [Job(prompt, options, body.add_special_tokens, constraint) for prompt in prompts]
    reply = await service.complete(jobs)
    echoes = await _echoes(service, body, prompts, reply) if body.echo else None
    return CompletionAnswer(service, body, reply, echoes)


async def _echoes(service: Service, body: CompletionBody, prompts: list[str | list[int]], reply: Reply) -> list[str]:
    """The text of each prompt. Under `truncate_prompt_tokens`, it is the part that the model saw."""
    echoes = []
    for prompt, first_choice in zip(prompts, reply.choices[:: body.n]):
        source = prompt if body.truncate_prompt_tokens is None else first_choice.request.token_ids
        echoes.append(source if isinstance(source, str) else await service.detokenize(source, body.skip_special_tokens))
    return echoes


ENDPOINT = Endpoint(("/v1/completions",), CompletionBody, completions)
