"""Reads the header of a message in the harmony format. Models write its parts in any order and case, or twice."""

import re
from dataclasses import dataclass

from banyan.chat.formats import Frame
from banyan.chat.scanner import NAME, Reading, Scanner

_MAX_HEADER = 320
_RECIPIENT = re.compile(r"\bto\s*=\s*(?P<namespace>functions\.)?(?P<name>[\w.:/-]+)", re.IGNORECASE)
_CHANNEL = re.compile("analysis|commentary|final", re.IGNORECASE)


@dataclass(frozen=True)
class HarmonyHeader:
    text: str
    is_reasoning: bool
    recipient: str  # without its namespace
    is_function: bool  # whether the recipient is in the namespace of the request's tools


def read_header(scanner: Scanner, frame: Frame) -> Reading[HarmonyHeader | None]:
    """Consumes the header, if one comes next."""
    for start in (*frame.header_tags, "to="):
        after_start = yield from scanner.is_next(start)
        if after_start:
            break
    else:
        return None
    header_end = frame.header_tags[-1]
    at, found = yield from scanner.find((header_end, *frame.ends, "{"), _MAX_HEADER)
    recipient = _RECIPIENT.search(scanner.peek(0, at if found else _MAX_HEADER))
    if found == header_end:
        text = scanner.take(at) + scanner.drop(found)
    elif recipient and recipient["namespace"]:  # a call that goes straight on to its arguments
        yield from scanner.next_character(recipient.end())  # a name at the very end may be cut off
        text = scanner.take(at if found else recipient.end())
    elif start == "to=":
        return None
    else:  # the body follows the channel's name
        name_end = yield from scanner.span(NAME, after_start)
        text = scanner.take(name_end)
        recipient = None
        yield from scanner.skip_space()
    channels = _CHANNEL.findall(_RECIPIENT.sub(" ", text))
    return HarmonyHeader(
        text,
        is_reasoning=bool(channels) and channels[-1].lower() == "analysis",
        recipient=recipient["name"] if recipient else "",
        is_function=bool(recipient and recipient["namespace"]),
    )
