"""/v1/score."""

import math

from banyan.api import peer_fields
from banyan.api.answer import Answer
from banyan.api.body import Body, Items, Json
from banyan.api.endpoint import Endpoint
from banyan.api.prompts import Texts, TokenIds, list_prompts
from banyan.api.service import Service
from banyan.chat.reply import Choice, Reply, Update
from banyan.frontend.job import Job, Options, SamplingOptions
from banyan.frontend.validator import MAX_PROMPT_TOKENS, check_size
from banyan.protocol.messages import Logprobs, RequestError

MAX_CHARACTERS = 8 * MAX_PROMPT_TOKENS  # of all the prompts, each of which repeats the query


class ScoreBody(Body):
    REFUSED = peer_fields.SCORE

    query: str | Items[int]
    items: Texts | TokenIds
    label_token_ids: Items[int]
    apply_softmax: bool = False
    temperature: float = 1
    item_first: bool = False
    cache_salt: str = ""
    model: str | None = None
    lora_path: str | None = None


class ScoreAnswer(Answer):
    def __init__(self, service: Service, body: ScoreBody, reply: Reply) -> None:
        super().__init__(reply, stream=False)
        self._model = service.name_for(reply)
        self._applies_softmax = body.apply_softmax
        self._temperature = body.temperature
        self._label_count = len(body.label_token_ids)

    def whole(self) -> Json:
        choices = self.reply.choices
        if not all(choice.logprobs for choice in choices):
            raise RequestError("The request was aborted.", status=503)
        scores = self.lazy_list(map(self._scores, choices), len(choices), self._label_count)
        tokens = self.reply.usage().prompt_tokens
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return {"object": "scoring", "model": self._model, "scores": scores, "usage": usage}

    def encode(self, update: Update) -> list[Json]:
        raise AssertionError("Scores are never streamed.")

    def _scores(self, choice: Choice) -> list[float]:
        logprobs = [logprob for _, logprob in choice.logprobs[0].chosen]
        if not self._applies_softmax:
            return [math.exp(logprob) for logprob in logprobs]
        best = max(logprobs)
        weights = [math.exp((logprob - best) / self._temperature) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]


async def score(service: Service, body: ScoreBody) -> ScoreAnswer:
    """For the query joined to each item, the probability that each label is the next token."""
    items = list_prompts(body.items, "items")
    query = body.query
    if type(items[0]) is not type(query):
        raise RequestError("`query` and `items` must both be text, or both be token ids.", "items")
    if not body.label_token_ids:
        raise RequestError("`label_token_ids` is empty.", "label_token_ids")
    if body.temperature <= 0 or (body.temperature != 1 and not body.apply_softmax):
        raise RequestError("`temperature` must be above 0, and needs `apply_softmax`.", "temperature")
    limit, unit = (MAX_CHARACTERS, "characters") if isinstance(query, str) else (MAX_PROMPT_TOKENS, "tokens")
    check_size(len(query) * len(items), limit, f"{unit} over all the items", "query")
    options = Options(
        SamplingOptions(temperature=0, repetition_penalty=1),
        max_tokens=1,
        logprobs=Logprobs(token_ids=tuple(body.label_token_ids)),
        cache_salt=body.cache_salt,
        adapter=service.adapters.choose(body.model, body.lora_path),
        truncates=False,  # the label follows the prompt's end
        names={"prompt": "items", "token_ids_logprob": "label_token_ids"},
    )
    jobs = [Job(item + query if body.item_first else query + item, options) for item in items]
    return ScoreAnswer(service, body, await service.complete(jobs))


ENDPOINT = Endpoint(("/v1/score",), ScoreBody, score)
