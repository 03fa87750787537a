"""`truncation: "auto"`: drops a conversation's oldest turns until it fits.

Dropping a turn changes the start of the prompt, and so loses the cached prefix. A cut is therefore made only at fixed
places, some way apart, and the same one serves until the conversation has grown to need the next.
"""

from dataclasses import replace

from banyan.api.service import Service
from banyan.chat.conversation import Block, Conversation, Message, ToolCall, ToolResult
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

_CHARACTERS_PER_TOKEN = 4  # roughly, which is enough to space the cuts
_CUTS_PER_CONTEXT = 8
_IMAGE_CHARACTERS = 2000


async def truncate(service: Service, conversation: Conversation, max_tokens: int | None, salt: str) -> Conversation:
    """If nothing fits, the shortest comes back, and is refused as any other prompt that is too long."""
    context = service.manager.capacity.max_request_tokens
    reply_room = min(max_tokens or context // 8, context // 4)

    async def fits(candidate: Conversation) -> bool:
        try:
            return len(await service.tokenize(candidate, salt=salt)) + reply_room <= context
        except RequestError as error:
            if error.code == "context_length_exceeded":
                return False
            raise

    if await fits(conversation):
        return conversation
    cuts = _cuts(conversation.messages, context * _CHARACTERS_PER_TOKEN // _CUTS_PER_CONTEXT)
    low = 0
    high = len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(_cut_at(conversation, cuts[middle])):
            high = middle
        else:
            low = middle + 1
    return _cut_at(conversation, cuts[low])


def _cuts(messages: list[Message], spacing: int) -> list[int]:
    """The indexes of messages with which a conversation may start. No cut parts a call from its result."""
    cuts = []
    latest = 0
    characters = 0
    for index, message in enumerate(messages):
        goes_on_from_result = message.role == "assistant" and index > 0 and messages[index - 1].role == "tool"
        has_calls = any(isinstance(block, ToolCall) for block in message.blocks)
        if message.role == "user" or (goes_on_from_result and has_calls):
            latest = index
            if characters >= spacing:
                cuts.append(index)
                characters = 0
        if not _is_instruction(message):
            characters += sum(map(_size, message.blocks))
    if latest not in cuts:  # the last resort keeps only the newest turn
        cuts.append(latest)
    return cuts


def _cut_at(conversation: Conversation, cut: int) -> Conversation:
    """Instructions always stay. So does the user's message that a loop of calls answers, if the cut is inside one."""
    messages = conversation.messages
    question = max((index for index in range(cut + 1) if messages[index].role == "user"), default=None)
    kept = [message for index, message in enumerate(messages[:cut]) if index == question or _is_instruction(message)]
    return replace(conversation, messages=[*kept, *messages[cut:]])


def _is_instruction(message: Message) -> bool:
    return message.role in ("system", "developer")


def _size(block: Block) -> int:
    if isinstance(block, Media):
        return _IMAGE_CHARACTERS
    if isinstance(block, ToolResult):
        return len(block.text) + _IMAGE_CHARACTERS * len(block.media)
    return len(block.arguments if isinstance(block, ToolCall) else block.text)
