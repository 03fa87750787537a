"""Calls routes by their paths, without HTTP: one body, or any number with a progress bar."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tqdm import tqdm

from banyan.api.answer import Answer
from banyan.api.app import ENDPOINTS
from banyan.api.body import Json
from banyan.api.endpoint import Endpoint
from banyan.api.service import Service
from banyan.protocol.messages import RequestError

_BY_PATH = {path: endpoint for endpoint in ENDPOINTS for path in endpoint.paths}


def _endpoint(path: str) -> Endpoint[Any]:
    if path not in _BY_PATH:
        raise RequestError(f"There is no route {path}. The routes are {', '.join(_BY_PATH)}.", status=404)
    return _BY_PATH[path]


async def call(service: Service, path: str, body: Json) -> Any:
    return await _endpoint(path).call(service, body)


async def stream(service: Service, path: str, body: Json) -> AsyncGenerator[list[Json], None]:
    """Validates the body now. The request starts with the first read."""
    answer = await _endpoint(path).open(service, body | {"stream": True})
    if not (isinstance(answer, Answer) and answer.stream):
        raise RequestError(f"{path} does not stream.", "stream")
    return answer.chunks()


async def call_each(
    service: Service, path: str, bodies: Sequence[Json], progress: bool | None, prompts: int = 1
) -> list[Any]:
    """The replies, in order. All bodies are validated before any runs.

    `prompts` is how many each body holds, for errors. With `progress` None, a terminal or a notebook shows a bar.
    """
    endpoint = _endpoint(path)
    answers = []
    for index, body in enumerate(bodies):
        try:
            answer = await endpoint.open(service, body)
        except RequestError as error:
            subject = f"Prompt {index}" if prompts == 1 else f"Counting from prompt {index * prompts}"
            raise RequestError(f"{subject}: {error.message}", error.param, error.status, error.code) from None
        assert isinstance(answer, Answer)
        answers.append(answer)
    tokens = 0

    async def finish(answer: Answer) -> Any:
        nonlocal tokens
        result = await answer.result()
        if not bar.disable:
            tokens += answer.reply.usage().completion_tokens
            bar.set_postfix_str(f"{tokens / bar.format_dict['elapsed']:,.0f} output tokens/s", refresh=False)
            bar.update()
        return result

    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(total=len(answers), unit="prompt", disable=not progress) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(finish(answer)) for answer in answers]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
