"""`image_data` and `video_data`."""

import base64
import io
from typing import Annotated, Any

from pydantic import Field

from banyan.api.body import Items, JsonObject
from banyan.frontend.media_prompts import MAX_MEDIA
from banyan.media.parts import Kind, Media
from banyan.protocol.messages import RequestError

FIELDS: dict[str, Kind] = {"image_data": "image", "video_data": "video"}
_MODES_THAT_PNG_LACKS = ("CMYK", "YCbCr", "HSV", "F")


class MediaUrl(JsonObject):
    url: str


OneSource = str | MediaUrl
MediaData = (
    OneSource | Annotated[Items[OneSource | Items[OneSource | Items[OneSource]] | None], Field(max_length=MAX_MEDIA)]
)


def read_media(name: str, given: Any, where: str) -> list[Media]:
    """OneSource prompt's images or videos. Within its list, a list is a video's frames, or more images."""
    if not isinstance(given, list):
        return [Media(FIELDS[name], (_source(given, where),), where)] if given else []
    found = []
    for index, entry in enumerate(given):
        path = f"{where}[{index}]"
        if FIELDS[name] == "video" and isinstance(entry, list):
            found.append(Media("video", tuple(_source(frame, path) for frame in entry), path))
        else:
            found += read_media(name, entry, path)
    return found


def as_base64(given: Any) -> Any:
    """For the Engine's callers, who may hold PIL images or the bytes of files. It blocks."""
    if isinstance(given, list | tuple):
        return [as_base64(entry) for entry in given]
    if hasattr(given, "getexif"):  # a PIL image
        image = given.convert("RGB") if given.mode in _MODES_THAT_PNG_LACKS else given
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=0, exif=given.getexif())
        given = file.getvalue()
    return base64.b64encode(given).decode() if isinstance(given, bytes) else given


def _source(given: Any, where: str) -> str:
    if isinstance(given, list):
        raise RequestError(f"`{where}` must hold frames, and holds a list.", where)
    return given.url if isinstance(given, MediaUrl) else given
