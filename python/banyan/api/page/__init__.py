"""The web page at /. Its files lie beside this one, and are served as they are."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from banyan.api.access import PAGE_FILES
from banyan.protocol.messages import RequestError

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in files(__name__).iterdir() if PurePath(file.name).suffix in _TYPES}
_HEADERS = {
    # The browser itself then refuses outside assets, inline scripts, and any string given to innerHTML.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def index() -> Response:
    return await page_file("index.html")


@router.get(PAGE_FILES + "{name}")
async def page_file(name: str) -> Response:
    if name not in _FILES:
        raise RequestError("The page has no such file.", status=404)
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])
