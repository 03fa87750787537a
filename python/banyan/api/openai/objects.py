"""What OpenAI's stored objects share: lists in pages, metadata and expiry."""

from typing import Literal

from banyan.api.body import Json, JsonObject
from banyan.frontend.validator import check_range, check_size

MONTH_SECONDS = 30 * 24 * 3600  # the longest expiry that may be asked for, and the default of a batch's files


class Expiry(JsonObject):
    anchor: Literal["created_at"] = "created_at"
    seconds: int

    def checked(self, param: str) -> int:
        check_range(self.seconds, 3600, MONTH_SECONDS, f"{param}.seconds")
        return self.seconds


def check_metadata(metadata: dict[str, str] | None) -> None:
    check_size(len(metadata or {}), 16, "keys", "metadata")
    for key, value in (metadata or {}).items():
        check_size(len(key), 64, "characters in a key", "metadata")
        check_size(len(value), 512, "characters in a value", "metadata")


def page(objects: list[Json], limit: int) -> Json:
    """`objects` runs past `limit` if there are more."""
    data = objects[:limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(objects) > limit,
    }
