"""Who may call what. With --api-key every path needs a key, unless it is public.

A route that changes the server asks for more: `Endpoint(..., access="admin")`, or on a router
`@router.post(path, dependencies=needs("admin"))`.
"""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Literal

from fastapi import Depends, Request, params
from starlette.datastructures import Headers

from banyan.protocol.messages import RequestError
from banyan.settings.config import AccessConfig

# An "admin" route is closed until there is an admin key, or --open-admin-routes.
# An "operator" route needs the admin key only if there is one.
Access = Literal["user", "operator", "admin"]

PUBLIC_PATHS = frozenset({"/", "/health", "/health_generate", "/ready", "/metrics"})
PAGE_FILES = "/page/"


def is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or path.startswith(PAGE_FILES)


def needs(access: Access) -> Sequence[params.Depends]:
    async def check(request: Request) -> None:
        request.app.state.keys.check(request.headers, access)

    return () if access == "user" else (Depends(check),)


class Keys:
    """Holds digests alone, so there is no key here to print. The admin key opens whatever the API key does."""

    def __init__(self, config: AccessConfig) -> None:
        self._api = _digest(config.api_key) if config.api_key else None
        self._admin = _digest(config.admin_api_key) if config.admin_api_key else None
        self._admin_is_open = config.open_admin_routes

    def check(self, headers: Headers, access: Access) -> None:
        if access == "admin" and not (self._admin or self._admin_is_open):
            advice = "Start the server with --admin-api-key, or on a private network with --open-admin-routes."
            raise RequestError(f"This route is closed. {advice}", status=403)
        if access != "user" and self._admin:
            if not _has_key(headers, self._admin):
                status = 403 if _has_key(headers, self._api) else 401
                raise RequestError("This route needs the admin key.", status=status, code="invalid_api_key")
        elif self._api and not (_has_key(headers, self._api) or _has_key(headers, self._admin)):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key`."
            raise RequestError(message, status=401, code="invalid_api_key")


def _has_key(headers: Headers, digest: bytes | None) -> bool:
    if digest is None:
        return False
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    offered = bearer, headers.get("x-api-key", "")
    return any(hmac.compare_digest(_digest(key), digest) for key in offered)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
