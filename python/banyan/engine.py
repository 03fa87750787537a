"""The engine without HTTP. Its methods take the fields of the routes that they stand for, and return their JSON."""

import asyncio
import json
import weakref
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, Self

from banyan.api import offline
from banyan.api.native import weights
from banyan.api.native.generate import split_batch
from banyan.api.native.info import server_info
from banyan.api.native.media import FIELDS, as_base64
from banyan.api.prompts import is_batch
from banyan.offline.embedded import EmbeddedService
from banyan.protocol.control import FromTensors
from banyan.protocol.messages import RequestError
from banyan.settings.command_line import config_from_settings

Json = dict[str, Any]
CHAT = "/v1/chat/completions"
ENCODE = "/encode"
GENERATE = "/generate"
SCORE = "/v1/score"
PROMPTS_PER_ENCODE = 256  # a longer list is split into bodies of this many


class Engine:
    """Loads a model into child processes, which end with `shutdown()`, a `with` block or the program.

    Settings are the server's flags, such as `context_length=4096`. Any thread or event loop may call the methods.
    Bad settings raise StartupError, and bad requests RequestError.
    """

    def __init__(self, model_path: Any = None, **settings: Any) -> None:
        config = config_from_settings({"model_path": model_path} | settings, log_level="warning")
        self._embedded = EmbeddedService(config)
        self._service = self._embedded.service
        weakref.finalize(self, self._embedded.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Fails open calls and frees the device. It may be called again."""
        self._embedded.close()

    def generate(self, prompt: Any = None, sampling_params: Any = None, **fields: Any) -> Any:
        """/generate, for a text, a list of token ids, or a list of either of any length.

        `stream=True` gives an iterator of chunks. `progress` turns a list's progress bar on or off.
        """
        return self._wait(self._generate(prompt, sampling_params, **fields))

    async def async_generate(self, prompt: Any = None, sampling_params: Any = None, **fields: Any) -> Any:
        return await self._await(self._generate(prompt, sampling_params, **fields))

    def chat(self, messages: Any, **fields: Any) -> Any:
        """/v1/chat/completions, for a conversation or a list of them. `stream` and `progress` are as in `generate`."""
        return self._wait(self._chat(messages, **fields))

    async def async_chat(self, messages: Any, **fields: Any) -> Any:
        return await self._await(self._chat(messages, **fields))

    def score(self, query: Any, items: Any, label_token_ids: Any, **fields: Any) -> list[list[float]]:
        """/v1/score: for each item, the probability that each label is the next token."""
        return self.request(SCORE, query=query, items=items, label_token_ids=label_token_ids, **fields)["scores"]

    async def async_score(self, query: Any, items: Any, label_token_ids: Any, **fields: Any) -> list[list[float]]:
        reply = await self.async_request(SCORE, query=query, items=items, label_token_ids=label_token_ids, **fields)
        return reply["scores"]

    def encode(self, prompt: Any = None, **fields: Any) -> Any:
        """/encode, for a text, a list of token ids, or a list of either of any length."""
        return self._wait(self._encode(prompt, **fields))

    async def async_encode(self, prompt: Any = None, **fields: Any) -> Any:
        return await self._await(self._encode(prompt, **fields))

    def request(self, path: str, /, **fields: Any) -> Any:
        """Any route that takes a JSON body, such as /tokenize or /v1/responses."""
        return self._wait(self._request(path, _as_json(fields)))

    async def async_request(self, path: str, /, **fields: Any) -> Any:
        return await self._await(self._request(path, _as_json(fields)))

    def load_lora_adapter(self, lora_name: str, lora_path: Any, **fields: Any) -> Json:
        """/load_lora_adapter. A request then picks the adapter with `lora_path=lora_name`."""
        return self.request("/load_lora_adapter", lora_name=lora_name, lora_path=str(lora_path), **fields)

    def unload_lora_adapter(self, lora_name: str) -> Json:
        return self.request("/unload_lora_adapter", lora_name=lora_name)

    def update_weights_from_disk(self, model_path: Any, **fields: Any) -> Json:
        return self.request("/update_weights_from_disk", model_path=str(model_path), **fields)

    def update_weights_from_tensor(self, named_tensors: Any, **fields: Any) -> Json:
        """For a dict of torch tensors, pairs of a name and a tensor, or the bytes of a safetensors file."""
        files = [named_tensors] if isinstance(named_tensors, bytes) else _as_safetensors(dict(named_tensors))
        return self._wait(weights.update(self._service, FromTensors(files), weights.UpdateBody.parse(fields)))

    def init_weights_update_group(
        self, master_address: str, master_port: int, rank_offset: int, world_size: int, **fields: Any
    ) -> Json:
        fields |= {"master_address": master_address, "master_port": master_port}
        return self.request("/init_weights_update_group", rank_offset=rank_offset, world_size=world_size, **fields)

    def destroy_weights_update_group(self, group_name: str | None = None) -> Json:
        return self.request("/destroy_weights_update_group", group_name=group_name)

    def update_weights_from_distributed(self, names: Any, dtypes: Any, shapes: Any, **fields: Any) -> Json:
        fields |= {"names": list(names), "dtypes": list(map(str, dtypes)), "shapes": list(shapes)}
        return self.request("/update_weights_from_distributed", **fields)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        return self.request("/get_weights_by_name", name=name, truncate_size=truncate_size)

    def release_memory_occupation(self, tags: Any = None) -> None:
        self.request("/release_memory_occupation", tags=tags)

    def resume_memory_occupation(self, tags: Any = None) -> None:
        self.request("/resume_memory_occupation", tags=tags)

    def server_info(self) -> Json:
        """/server_info: the settings, the capacity and the load."""

        async def read() -> Json:
            return server_info(self._service)

        return self._embedded.call(read())

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        result = self._embedded.call(work)
        if isinstance(result, AsyncGenerator):
            return self._keep_alive_for(self._embedded.iterate(result))
        return result

    async def _await(self, work: Coroutine[Any, Any, Any]) -> Any:
        result = await self._embedded.async_call(work)
        if isinstance(result, AsyncGenerator):
            return self._keep_alive_for(self._embedded.async_iterate(result))
        return result

    def _keep_alive_for(self, stream: object) -> Any:
        """An Engine is not collected while one of its streams lives."""
        weakref.finalize(stream, lambda engine: None, self)
        return stream

    async def _request(self, path: str, body: Json) -> Any:
        route = offline.stream if body.get("stream") else offline.call
        return await route(self._service, path, body)

    async def _generate(self, prompt: Any, sampling_params: Any, progress: bool | None = None, **fields: Any) -> Any:
        for name in FIELDS.keys() & fields.keys():
            fields[name] = await asyncio.to_thread(as_base64, fields[name])
        body = _with_prompt(prompt, {"sampling_params": sampling_params} | fields)
        bodies = None if body.get("stream") else split_batch(body)
        if bodies is None:
            return await self._request(GENERATE, body)
        replies = await offline.call_each(self._service, GENERATE, bodies, progress)
        entries = []
        for reply in replies:
            entries += reply if isinstance(reply, list) else [reply]  # a prompt with several choices gives a list
        return entries

    async def _encode(self, prompt: Any, **fields: Any) -> Any:
        body = _with_prompt(prompt, fields)
        name = "input_ids" if "input_ids" in body else "text"
        prompts = body.get(name)
        size = PROMPTS_PER_ENCODE
        if not (isinstance(prompts, list) and is_batch(prompts) and len(prompts) > size):
            return await self._request(ENCODE, body)
        bodies = [body | {name: prompts[first : first + size]} for first in range(0, len(prompts), size)]
        replies = await offline.call_each(self._service, ENCODE, bodies, progress=False, prompts=size)
        return [entry for reply in replies for entry in reply]

    async def _chat(self, messages: Any, progress: bool | None = None, **fields: Any) -> Any:
        body = _as_json({"messages": messages} | fields)
        messages = body["messages"]
        if not (isinstance(messages, list) and all(isinstance(conversation, list) for conversation in messages)):
            return await self._request(CHAT, body)
        if body.get("stream"):
            raise RequestError("A stream takes one conversation.", "stream")
        bodies = [body | {"messages": conversation} for conversation in messages]
        return await offline.call_each(self._service, CHAT, bodies, progress)


def _with_prompt(prompt: Any, fields: Json) -> Json:
    """A native body, with the prompt in the field for its type."""
    body = _as_json({"prompt": prompt} | fields)
    prompt = body.pop("prompt")
    if prompt is not None:
        first = prompt[0] if isinstance(prompt, list) and prompt else prompt
        body["input_ids" if isinstance(first, int | list) else "text"] = prompt
    return body


def _as_safetensors(tensors: Json) -> list[bytes]:
    """A safetensors file for each tensor, since tied tensors cannot share a file."""
    from safetensors.torch import save  # whoever has tensors has imported torch

    return [save({name: tensor.detach().cpu().contiguous()}) for name, tensor in tensors.items()]


def _as_json(fields: Json) -> Json:
    """The fields as a server would receive them, so that tuples, arrays, tensors and integer keys are all welcome."""

    def convert(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise RequestError(f"A request holds JSON values, and {type(value).__name__} is not one.")

    return json.loads(json.dumps(fields, default=convert))
