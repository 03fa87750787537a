"""From what a client sends for an image to the bytes of its files. No path on this machine is ever opened."""

import binascii
import re

from banyan.media.decoding import BadMedia
from banyan.media.parts import MAX_FRAMES

_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_LINK = re.compile(r"\s*https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)


def is_link(source: str) -> bool:
    return _LINK.match(source) is not None


def unpack(source: str) -> list[bytes]:
    """The files in a data URL or in bare base64. Commas part a video's frames."""
    opening = _DATA_URL.match(source)
    if source.count(",") > MAX_FRAMES:
        raise BadMedia(f"has more than {MAX_FRAMES:,} frames.")
    try:
        encoded = source[opening.end() :] if opening else source
        unpadded = encoded.encode("ascii").translate(_TO_STANDARD, delete=b" \t\r\n=")
        return [binascii.a2b_base64(file + b"=" * (-len(file) % 4), strict_mode=True) for file in unpadded.split(b",")]
    except ValueError:
        if opening:
            raise BadMedia("is a data URL whose base64 is damaged.") from None
        raise BadMedia("must be a base64 data URL, base64 or an http(s) URL. Local files are never read.") from None
