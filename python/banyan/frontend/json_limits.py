"""How much one JSON text may hold. Parsing holds the GIL, and its time goes with the values far more than the bytes."""

# Each mark begins a value. Those in strings count too, since telling them apart would take a parser.
MARKS = {"opening braces and brackets": (b"{[", 200_000), "colons": (b":", 400_000), "commas": (b",", 2_200_000)}
USUAL_SIZE = 32 << 20  # the limits grow with a longer text, which only a raised --max-body-bytes lets in

_OTHERS = bytes(byte for byte in range(256) if all(byte not in marks for marks, _ in MARKS.values()))


def excess(text: str | bytes) -> str | None:
    """What the text has too much of, to follow "It has"."""
    found = (text.encode(errors="replace") if isinstance(text, str) else text).translate(None, _OTHERS)
    for name, (marks, usual) in MARKS.items():
        limit = max(usual, usual * len(text) // USUAL_SIZE)
        if len(found) > limit and sum(map(found.count, marks)) > limit:
            return f"more than {limit:,} {name}"
    return None
