"""`banyan run-batch`: answers a JSONL file of requests, without HTTP."""

import asyncio
import contextlib
import sys
from pathlib import Path

from tqdm import tqdm

from banyan.api.openai.batches import LINE_ENDPOINTS, line_runner
from banyan.api.service import Service
from banyan.batches.input_file import InputFile
from banyan.batches.jsonl import LineError
from banyan.batches.output_file import OutputFile
from banyan.offline.embedded import EmbeddedService
from banyan.settings.config import Config, StartupError
from banyan.storage.batch_record import LineResult

SHOWN_FAULTS = 10


def run_batch(config: Config, input_path: Path, output_path: Path) -> None:
    """Both files are checked before the model is loaded, and it is not loaded if nothing is left to answer."""
    source = InputFile(input_path, LINE_ENDPOINTS, config.http.max_body_bytes)
    ids = _check(source)
    with contextlib.closing(OutputFile(output_path, ids)) as output:
        if output.answered:
            print(f"Resuming: {len(output.answered):,} of {len(ids):,} requests have their answers.", file=sys.stderr)
        if len(output.answered) < len(ids):
            with contextlib.closing(EmbeddedService(config)) as embedded:
                embedded.call(_answer(embedded.service, source, output, len(ids)))
    print(f"{output.succeeded:,} succeeded and {output.failed:,} failed. See {output_path}.", file=sys.stderr)


def _check(source: InputFile) -> set[str | int]:
    """The custom ids of a file that has no faults."""
    if not source.path.is_file():
        problem = "is not a regular file, and it must be read twice" if source.path.exists() else "does not exist"
        raise StartupError(f"{source.path} {problem}.")
    try:
        _, faults = source.check()
    except OSError as error:
        raise StartupError(f"Cannot read {source.path}: {error.strerror}.") from None
    if faults:
        more = ["There are more faults after these."] if len(faults) > SHOWN_FAULTS else []
        raise StartupError("\n".join([f"{source.path} cannot be run.", *map(str, faults[:SHOWN_FAULTS]), *more]))
    return {line.custom_id for line in source.lines()}


async def _answer(service: Service, source: InputFile, output: OutputFile, total: int) -> None:
    async def record(answer: LineResult) -> None:
        await output.record(answer)
        bar.set_postfix_str("", refresh=False)
        bar.update()

    async def report(obstacle: str) -> None:
        bar.set_postfix_str(obstacle)

    left = (line for line in source.lines() if line.custom_id not in output.answered)
    with tqdm(total=total, initial=len(output.answered), unit="request", disable=None) as bar:
        answering = asyncio.create_task(line_runner(service).run(left, record, report))
        fault = asyncio.create_task(service.manager.watch())  # lines would wait for ever for a dead engine
        try:
            await asyncio.wait([answering, fault], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise StartupError(f"{fault.result()} Run again to resume.")
            answering.result()
        except LineError as error:
            raise StartupError(f"{source.path} changed during the run. {error}") from None
        finally:
            answering.cancel()
            fault.cancel()
