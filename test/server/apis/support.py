"""What the tests of /v1/responses share."""

import pydantic
from openai.types.responses import ResponseItem, ResponseStreamEvent

EVENT, ITEM = pydantic.TypeAdapter(ResponseStreamEvent), pydantic.TypeAdapter(ResponseItem)
MIRROR = {"chat_template_kwargs": {"mirror": True}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def events_of(server, **body):
    """A stream's events, once their framing, order and types have been checked."""
    with server.open("/v1/responses", body | {"stream": True}) as response:
        frames = [frame.split("\n") for frame in response.read().decode().removesuffix("\n\n").split("\n\n")]
    frames = [frame for frame in frames if not frame[0].startswith(":")]
    events = [EVENT.validate_json(data.removeprefix("data: "), strict=True) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def prompt_of(client, **body):
    return client.responses.create(**body, extra_body=MIRROR).output_text
