"""Half of a surrogate pair, which a JavaScript client writes when it cuts a string in the middle of an emoji."""

import re

_ANY_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"""\\u[dD](?:
        [89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])                # a first half with no second
        |(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2}     # a second half with no first
    )""",
    re.VERBOSE,
)


def replace_lone_surrogates(json_text: bytes) -> bytes:
    """The JSON with U+FFFD for each escape of a lone surrogate."""
    if not _ANY_SURROGATE.search(json_text):
        return json_text
    unambiguous = json_text.replace(rb"\\", rb"\u005c")  # now every backslash starts an escape
    return _LONE_SURROGATE.sub(rb"\\ufffd", unambiguous)
