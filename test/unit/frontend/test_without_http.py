"""Endpoints called directly, as batches and the offline engine call them."""

import asyncio

import pytest

from banyan.api.openai import completions
from banyan.api.service import Service
from banyan.process.launch import CHILDREN, Processes
from banyan.protocol.messages import RequestError
from banyan.settings.config import Config, ModelConfig
from scripted import WAIT
from tokenizer_kinds import train, write_model


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def exercise(service):
    endpoint, manager = completions.ENDPOINT, service.manager
    reply = await endpoint.call(service, {"prompt": "«the tide»", "stream": True}, background=True)
    assert reply["choices"][0]["text"] == "the tide"

    answer = await endpoint.open(service, {"prompt": "«the port»", "stream": True})
    assert "".join([c["choices"][0]["text"] async for chunks in answer.chunks() for c in chunks]) == "the port"

    for body in {"prompt": "a", "temperature": float("nan")}, {"prompt": "\ud800"}:
        with pytest.raises(RequestError, match=list(body)[-1]):
            await endpoint.call(service, body)

    call = asyncio.create_task(endpoint.call(service, {"prompt": f"«{WAIT}»", "n": 3}))
    await until(lambda: manager.load.running == 3)
    call.cancel()
    await until(lambda: manager.load.running == 0)

    call = asyncio.create_task(endpoint.call(service, {"prompt": f"«{WAIT}»"}))
    await until(lambda: manager.load.running == 1)
    manager.close("Closed.")
    with pytest.raises(RequestError, match="Closed"):
        await call


def test_body_in_and_reply_out(tmp_path, capfd):
    config = Config(ModelConfig(str(write_model(tmp_path, train("gpt2")))))
    processes = Processes(config, CHILDREN | {"scheduler": "scripted"})

    async def run():
        await exercise(await Service.start(config, processes))

    try:
        asyncio.run(run())
    finally:
        processes.stop()
    log = capfd.readouterr().err
    assert log.count("Took ['background']") == 1 and log.count("Took ['live']") == 2
