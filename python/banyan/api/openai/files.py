"""/v1/files."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from banyan.api.body import Body
from banyan.api.openai.objects import MONTH_SECONDS, Expiry, page
from banyan.api.transport import json_response, read_pieces, service_of
from banyan.frontend.validator import check_size
from banyan.protocol.messages import RequestError
from banyan.storage.database import storage_errors

FORM_BYTES = 1 << 16  # room for the rest of the form, beside the file
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"type": "string"}},
}

router = APIRouter()


class UploadFields(Body):
    purpose: Literal["batch", "user_data", "assistants", "fine-tune", "vision"]
    expires_after: Expiry | None = None


@router.post("/v1/files", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}})
async def upload_file(request: Request) -> Response:
    """Stores a file, byte for byte."""
    service = service_of(request)
    limit = service.config.storage.max_file_bytes
    refusal = RequestError(
        f"The file is larger than {limit:,} bytes. Split it, or raise --max-file-bytes.", "file", 413
    )
    form = await _read_form(request, limit + FORM_BYTES, refusal)
    try:
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            raise RequestError("`file` is required, as a complete part of the form with a filename.", "file")
        if (upload.size or 0) > limit:
            raise refusal
        check_size(len(upload.filename or ""), 1024, "characters in its name", "file")
        purpose, seconds = _read_fields(form)
        file = await service.data.files.add(upload.file, upload.filename or "", purpose, seconds)
    finally:
        await form.close()
    return json_response(msgspec.to_builtins(file))


async def _read_form(request: Request, limit: int, refusal: RequestError) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("Send the file as multipart/form-data, with the fields `file` and `purpose`.", "file")
    parser = MultiPartParser(request.headers, read_pieces(request, limit, refusal), max_files=1, max_fields=16)
    try:
        return await parser.parse()
    except MultiPartException as error:
        raise RequestError(f"The form cannot be read. {error.message}") from None
    except OSError as error:
        raise RequestError(
            f"The server's temporary folder cannot hold the file: {error.strerror}.", status=503
        ) from error


def _read_fields(form: FormData) -> tuple[str, int | None]:
    """The file's purpose, and how long it is kept."""
    expiry: dict[str, object] = {}
    for key in "anchor", "seconds":
        if f"expires_after[{key}]" in form:
            expiry[key] = form[f"expires_after[{key}]"]
    seconds = expiry.get("seconds")
    if isinstance(seconds, str) and seconds.isdecimal() and len(seconds) < 19:
        expiry["seconds"] = int(seconds)
    fields = UploadFields.parse({"purpose": form.get("purpose"), "expires_after": expiry or None})
    if fields.expires_after:
        return fields.purpose, fields.expires_after.checked("expires_after")
    return fields.purpose, MONTH_SECONDS if fields.purpose == "batch" else None


@router.get("/v1/files")
async def list_files(
    request: Request,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Lists files by age."""
    files = await service_of(request).data.files.page(purpose, after, limit + 1, order == "asc")
    return json_response(page(msgspec.to_builtins(files), limit))


@router.get("/v1/files/{file_id}")
async def retrieve_file(request: Request, file_id: str) -> Response:
    """Describes a file."""
    return json_response(msgspec.to_builtins(await service_of(request).data.files.get(file_id)))


@router.get("/v1/files/{file_id}/content")
async def download_file(request: Request, file_id: str) -> Response:
    """Sends a file's bytes."""
    files = service_of(request).data.files
    file = await files.get(file_id)
    with storage_errors():
        content = files.path(file.id).open("rb")  # now, so that deleting the file cannot cut the download short
    headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    return StreamingResponse(_pieces(content), headers=headers, media_type="application/octet-stream")


def _pieces(content: BinaryIO) -> Iterator[bytes]:
    with content:
        while piece := content.read(1 << 20):
            yield piece


@router.delete("/v1/files/{file_id}")
async def delete_file(request: Request, file_id: str) -> Response:
    """Deletes a file. A batch that is reading it goes on."""
    await service_of(request).data.files.delete(file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})
