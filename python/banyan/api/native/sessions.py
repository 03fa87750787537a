"""Opening and closing sessions. /generate adds their turns."""

import secrets
from typing import Any

from pydantic import Field

from banyan.api.body import Body
from banyan.api.endpoint import Endpoint
from banyan.api.service import Service
from banyan.frontend.sessions import MAX_ID_CHARACTERS, Branch


class SessionParams(Body):
    id: str
    rid: str | None = None
    offset: int = 0
    replace: bool = False
    drop_previous_output: bool = False

    def branch(self, service: Service, rid: str) -> Branch:
        return service.sessions.branch(
            self.id,
            rid,
            parent_rid=self.rid,
            offset=self.offset,
            drops_output=self.drop_previous_output,
            replaces=self.replace,
        )


class OpenBody(Body):
    session_id: str = Field("", max_length=MAX_ID_CHARACTERS)


class CloseBody(Body):
    session_id: str


async def open_session(service: Service, body: OpenBody) -> str:
    """Opens a session, and returns its id."""
    session_id = body.session_id or secrets.token_hex(16)
    service.sessions.open(session_id)
    return session_id


async def close_session(service: Service, body: CloseBody) -> None:
    """Forgets a session's turns."""
    service.sessions.close(body.session_id)


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint(("/open_session",), OpenBody, open_session, ("GET", "POST"), needs_body=False),
    Endpoint(("/close_session",), CloseBody, close_session, ("GET", "POST"), needs_body=False),
]
