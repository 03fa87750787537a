"""A stage of Ray Data that answers each row of a dataset, with one Engine in each actor. It needs the extra `ray`."""

import asyncio
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow
import ray
from ray.data import ActorPoolStrategy, Dataset

from banyan.engine import CHAT, Engine, Json
from banyan.protocol.messages import RequestError
from banyan.settings.command_line import config_from_settings

Fields = Mapping[str, Any] | Callable[[Json], Mapping[str, Any]]

COMPLETIONS = "/v1/completions"
BATCHES_AT_ONCE = 4  # in an actor, so that one batch's longest reply does not leave the device idle
COLUMNS = {
    "generated_text": pyarrow.string(),
    "finish_reason": pyarrow.string(),
    "response": pyarrow.string(),
    "error": pyarrow.string(),
}


def generate(
    dataset: Dataset,
    model_path: Any,
    fields: Fields | None = None,
    *,
    actors: int = 1,
    batch_size: int = 256,
    gpus_per_actor: float | None = None,
    **settings: Any,
) -> Dataset:
    """The dataset with COLUMNS added. `settings` are the Engine's, and bad ones are refused here and now.

    A row's request is its column `messages` or `prompt` with `fields`, or else whatever `fields(row)` returns.
    """
    config = config_from_settings({"model_path": model_path} | settings)
    if gpus_per_actor is None:
        if not ray.is_initialized():
            ray.init()
        on_gpus = config.runner.device != "cpu" and "GPU" in ray.cluster_resources()
        gpus_per_actor = config.parallel.ranks * config.parallel.dp_size if on_gpus else 0
    pool = ActorPoolStrategy(
        size=actors,
        max_tasks_in_flight_per_actor=BATCHES_AT_ONCE,
        max_concurrent_calls_per_actor=BATCHES_AT_ONCE,
        enable_true_multi_threading=True,
    )
    # A block is what an actor is given, and what is done again if the actor dies.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        Generate,
        fn_constructor_args=(model_path, fields or {}, settings),
        compute=pool,
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=0,  # actors that held every CPU would wait for ever on the tasks that feed them
        num_gpus=gpus_per_actor,
    )


class Generate:
    """One actor. Its Engine's processes end when it does, however that happens."""

    def __init__(self, model_path: Any, fields: Fields, settings: Json) -> None:
        self._start = lambda: Engine(model_path, **settings)
        self._fields = fields
        self._engine = self._start()
        self._restarting = threading.Lock()

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        bodies = [self._body(row) for row in batch.to_pylist()]
        engine = self._engine
        try:
            answers = asyncio.run(_answer_all(engine, bodies))
        except RequestError:  # Ray restarts an actor that dies, and knows nothing of an Engine that does
            with self._restarting:  # several batches run at once, and only the first to fail restarts it
                if self._engine is engine:
                    engine.shutdown()
                    self._engine = self._start()
            answers = asyncio.run(_answer_all(self._engine, bodies))
        batch = batch.drop_columns([name for name in COLUMNS if name in batch.column_names])
        for name, kind in COLUMNS.items():
            batch = batch.append_column(name, pyarrow.array([answer.get(name) for answer in answers], kind))
        return batch

    def _body(self, row: Json) -> Json:
        if callable(self._fields):
            return dict(self._fields(row))
        given: Json = {name: row[name] for name in ("messages", "prompt") if name in row}
        if not given:
            raise ValueError(f"The rows need a column `messages` or `prompt`, and have {', '.join(row)}.")
        return dict(self._fields) | given


async def _answer_all(engine: Engine, bodies: list[Json]) -> list[Json]:
    return await asyncio.gather(*(_answer(engine, body) for body in bodies))


async def _answer(engine: Engine, body: Json) -> Json:
    """A row's new columns. A bad row gets an error, and only an Engine that has ended raises one."""
    is_chat = body.get("messages") is not None
    try:
        response = await engine.async_request(CHAT if is_chat else COMPLETIONS, **body | {"stream": False})
    except RequestError as error:
        if error.status == 503 and error.code is None:
            raise
        return {"error": error.message}
    choice = response["choices"][0]
    text = choice["message"]["content"] if is_chat else choice["text"]
    return {"generated_text": text, "finish_reason": choice["finish_reason"], "response": json.dumps(response)}
