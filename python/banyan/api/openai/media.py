"""Content parts that hold an image or a video, as OpenAI's two APIs, vLLM and Qwen's clients spell them."""

from pydantic import Field

from banyan.api.body import Items, JsonObject
from banyan.api.native.media import MediaUrl
from banyan.media.parts import Kind, Media

# A part's type -> what it is, and the field that holds it.
_PARTS: dict[str, tuple[Kind, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image": ("image", "image"),
    "video_url": ("video", "video_url"),
    "input_video": ("video", "video_url"),
    "video": ("video", "video"),
}


class MediaPart(JsonObject):
    type: str = "text"
    image_url: str | MediaUrl | None = None
    image: str | None = None
    video_url: str | MediaUrl | None = None
    video: str | Items[str] | None = None  # a file, or its frames
    fps: float | None = Field(default=None, ge=0.001, le=1000)

    def is_media(self) -> bool:
        return self.type in _PARTS

    def media(self, where: str) -> Media | None:
        """None for a part of another type."""
        if not self.is_media():
            return None
        kind, name = _PARTS[self.type]
        given = self.require(name, where)
        if isinstance(given, MediaUrl):
            given = given.url
        sources = given if isinstance(given, list) else [given]
        return Media(kind, tuple(sources), where, self.fps)
