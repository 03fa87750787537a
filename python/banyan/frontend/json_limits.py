"""How much one JSON text may hold. Parsing holds the GIL, and its time goes with the values far more than the bytes."""

from banyan.text.surrogates import mask_escaped_backslashes

# Each mark begins a value. Those in strings count too, since telling them apart would take a parser.
MARKS = {"opening braces and brackets": (b"{[", 200_000), "colons": (b":", 400_000), "commas": (b",", 2_200_000)}
MAX_STRINGS = 800_000  # keys included. A string costs more to parse than a number.
USUAL_SIZE = 32 << 20  # the limits grow with a longer text, which only a raised --max-body-bytes lets in

_NOT_MARKS = bytes(byte for byte in range(256) if all(byte not in marks for marks, _ in MARKS.values()))


def excess(text: str | bytes) -> str | None:
    """What the text has too much of, as a phrase such as "more than 400,000 colons". None if it is within limits."""
    encoded = text.encode(errors="replace") if isinstance(text, str) else text
    found = encoded.translate(None, _NOT_MARKS)
    for name, (marks, usual) in MARKS.items():
        limit = _scaled(usual, len(text))
        if len(found) > limit and sum(map(found.count, marks)) > limit:
            return f"more than {limit:,} {name}"
    limit = _scaled(MAX_STRINGS, len(text))
    if encoded.count(b'"') > 2 * limit and _count_strings(encoded) > limit:
        return f"more than {limit:,} strings"
    return None


def _scaled(usual: int, size: int) -> int:
    return max(usual, usual * size // USUAL_SIZE)


def _count_strings(text: bytes) -> int:
    unambiguous = mask_escaped_backslashes(text)
    return (unambiguous.count(b'"') - unambiguous.count(rb"\"")) // 2
