"""What the parser makes of a model's output: ordered blocks, each a Start, its Deltas and an End.

Blocks never overlap, and `index` counts them from 0. Every block has at least one Delta, except a
call that is cut off before its arguments. No Delta is empty.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from banyan.chat.conversation import Reasoning, Text, ToolCall

Kind = Literal["text", "reasoning", "tool_call"]


class Start(Struct, gc=False):
    index: int
    kind: Kind
    id: str = ""  # of a call
    name: str = ""  # of a call's tool, in full


class Delta(Struct, gc=False):
    index: int
    kind: Kind
    text: str  # for a call, the next piece of its JSON arguments


class End(Struct, gc=False):
    index: int
    kind: Kind
    complete: bool = True  # false for a call that is malformed or cut off; otherwise its Deltas are a JSON object


Event = Start | Delta | End


def collect(events: Iterable[Event]) -> list[Text | Reasoning | ToolCall]:
    """The blocks that a client rebuilds from the events, incomplete calls included."""
    blocks: list[tuple[Start, list[str]]] = []
    for event in events:
        if isinstance(event, Start):
            blocks.append((event, []))
        elif isinstance(event, Delta):
            blocks[-1][1].append(event.text)
    return [_block(start, "".join(pieces)) for start, pieces in blocks]


def _block(start: Start, text: str) -> Text | Reasoning | ToolCall:
    if start.kind == "tool_call":
        return ToolCall(start.id, start.name, text)
    return Text(text) if start.kind == "text" else Reasoning(text)
