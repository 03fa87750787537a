"""Sends a file's requests to their endpoints, many at a time, and formats the answers as OpenAI's batch output."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import orjson

from banyan.batches.input_file import Line
from banyan.storage.batch_record import LineResult
from banyan.storage.database import new_id

Json = dict[str, Any]
LineEndpoint = Callable[
    [Json], Awaitable[tuple[int, Json]]
]  # a request's body in; the status and body of its reply out

UNAVAILABLE = 503  # says nothing about the line, so it is never the line's answer
RETRY_SECONDS = 1.0


class LineRunner:
    """Runs that overlap share `concurrency` evenly."""

    def __init__(self, endpoints: Mapping[str, LineEndpoint], concurrency: int) -> None:
        self.endpoints = endpoints
        self._concurrency = asyncio.Semaphore(concurrency)

    async def run(
        self,
        lines: Iterator[Line],
        record: Callable[[LineResult], Awaitable[None]],
        report: Callable[[str], Awaitable[None]],
    ) -> None:
        """Records one answer for each line, in the order that they finish. A failure or cancellation stops them all.

        `report` is told why a line has to wait.
        """

        async def answer(line: Line) -> None:
            endpoint = self.endpoints[line.url]
            status, body = await endpoint(line.body)
            while status == UNAVAILABLE:
                await report(body.get("message", "The server is unavailable."))
                await asyncio.sleep(RETRY_SECONDS)
                status, body = await endpoint(line.body)
            await record(_answered(line, status, body))

        try:
            async with asyncio.TaskGroup() as tasks:
                while line := await asyncio.to_thread(next, lines, None):
                    await self._concurrency.acquire()
                    tasks.create_task(answer(line)).add_done_callback(lambda _: self._concurrency.release())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def unanswered(line: Line, code: str, message: str) -> LineResult:
    return LineResult(line.number, succeeded=False, text=_output_line(line, None, {"code": code, "message": message}))


def _answered(line: Line, status: int, body: Json) -> LineResult:
    text = _output_line(line, {"status_code": status, "request_id": new_id("req_"), "body": body}, None)
    usage = body.get("usage") or {}
    is_responses_api = "input_tokens" in usage
    inputs = "input" if is_responses_api else "prompt"
    outputs = "output" if is_responses_api else "completion"
    return LineResult(
        line=line.number,
        succeeded=status == 200,
        text=text,
        input_tokens=usage.get(f"{inputs}_tokens", 0),
        cached_tokens=(usage.get(f"{inputs}_tokens_details") or {}).get("cached_tokens", 0),
        output_tokens=usage.get(f"{outputs}_tokens", 0),
        reasoning_tokens=(usage.get(f"{outputs}_tokens_details") or {}).get("reasoning_tokens", 0),
    )


def _output_line(line: Line, response: Json | None, error: Json | None) -> bytes:
    fields = {"id": new_id("batch_req_"), "custom_id": line.custom_id, "response": response, "error": error}
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)
