"""Where prompts come from. A source gives the token ids of the next one, or None when it has no more."""

import random
from collections.abc import Awaitable, Callable

from banyan.engine import Engine
from banyan.protocol.messages import RequestError
from banyan.settings.config import StartupError
from banyan.text.tokenizer import Tokenizer
from banyan.training.prompt_file import FilePrompt
from banyan.training.seeds import opener

Source = Callable[[], Awaitable[list[int] | None]]

ANSWERS_PER_PROMPT = 4
TURN_TOKENS = 96
MARK = "XYZZY"  # stands for the user's words, to find what a template puts around them


def from_file(engine: Engine, prompts: list[FilePrompt], done: int) -> Source:
    """Goes through the prompts a few times, in a fixed random order, of which `done` are left out."""
    shuffled = random.Random(0).sample(prompts, len(prompts))
    left = iter((shuffled * ANSWERS_PER_PROMPT)[done:])

    async def take() -> list[int] | None:
        prompt = next(left, None)
        if prompt is None:
            return None
        try:
            return (await engine.async_request("/tokenize", **prompt.fields))["tokens"]
        except RequestError as error:
            raise StartupError(f"Line {prompt.line}: {error.message}") from None

    return take


def documents(tokenizer: Tokenizer, rng: random.Random) -> Source:
    async def take() -> list[int]:
        return tokenizer.encode(opener(rng, chat=False))

    return take


def user_turns(engine: Engine, tokenizer: Tokenizer, rng: random.Random, limit: int) -> Source:
    """The model writes the user's turn too. `limit` is the most tokens in a sample."""
    framed = engine.request("/tokenize", messages=[{"role": "user", "content": MARK}])["tokens"]
    before, _, after = tokenizer.backend.decode(framed, skip_special_tokens=False).partition(MARK)
    params = {"temperature": 1.0, "top_p": 0.95, "stop": after.split()[:1], "skip_special_tokens": False}

    async def take() -> list[int]:
        turn = opener(rng, chat=True)
        begun = tokenizer.encode(before + turn, add_special_tokens=False)
        max_tokens = min(TURN_TOKENS, (limit - len(begun)) // 2)
        if max_tokens > 0:
            reply = await engine.async_generate(begun, params | {"max_new_tokens": max_tokens})
            turn += reply["text"]
        return tokenizer.encode(before + turn.rstrip() + after, add_special_tokens=False)

    return take
