"""Images and videos as a request names them, before anything is fetched or decoded."""

from dataclasses import dataclass
from typing import Literal

from banyan.protocol.messages import RequestError

Kind = Literal["image", "video"]
MAX_FRAMES = 10_000  # in one video, before any are picked


class TooManyPixels(Exception):
    """A request's images are too much together. Its message is a whole sentence."""


@dataclass(frozen=True)
class Media:
    kind: Kind
    sources: tuple[str, ...]  # URLs or base64: one file, or a video's frames
    where: str  # its path in the request's body
    fps: float | None = None  # of frames that come one by one

    def __post_init__(self) -> None:
        if not 0 < len(self.sources) <= MAX_FRAMES:
            raise RequestError(f"`{self.where}` must have from 1 to {MAX_FRAMES:,} frames.", self.where)

    def refusal(self) -> RequestError:
        """The error for a model that reads only text."""
        param = self.where if self.where.startswith(("image_data", "video_data")) else f"{self.where}.type"
        noun = "an image" if self.kind == "image" else "a video"
        return RequestError(f"`{self.where}` is {noun}, and this model reads only text.", param)


@dataclass(frozen=True)
class Placeholders:
    """The tokens that stand for an image and for a video in a prompt. They may be the same."""

    image: str
    video: str
    inline: str  # a format for one, where the chat template does not write it

    def of(self, media: Media) -> str:
        return self.image if media.kind == "image" else self.video
