"""A text file that is attached to a message, as the model sees it."""

import asyncio
import base64
import codecs
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from banyan.api.body import JsonObject
from banyan.api.service import Service
from banyan.protocol.messages import RequestError
from banyan.storage.database import storage_errors

_CHARSET = re.compile(r";\s*charset=\"?([\w-]{1,40})", re.IGNORECASE)
# Python knows these codecs, but no file is saved in one, and the first two take time with the square of the text.
_NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class AttachedFile(JsonObject):
    filename: str | None = None
    file_data: str | None = None  # base64, or a data URL
    file_id: str | None = None
    file_url: str | None = None

    def show(self, where: str, is_new: bool) -> str:
        """The file as the prompt shows it. `is_new` says that the user has just sent it.

        An unreadable file is refused only while it is new. Refusing one in the history would end the conversation.
        """
        name = f" name={json.dumps(self.filename, ensure_ascii=False)}" if self.filename else ""
        try:
            text = self.read(where)
        except RequestError:
            if is_new:
                raise
            text = "[This file cannot be shown. Only text files can.]"
        text = text.removesuffix("\n")
        return f"<file{name}>\n{text}\n</file>\n"

    def read(self, where: str) -> str:
        content, charset = self._content(where)
        if content.startswith(b"%PDF-"):
            raise RequestError(f"`{where}` is a PDF, and only text files are supported. Send its text.", where)
        # A byte-order mark, or the zero bytes of UTF-16, outrank a declared charset.
        encoding: str = json.detect_encoding(content)
        if encoding == "utf-8" and charset:
            encoding = charset
        with suppress(UnicodeError, LookupError):
            if codecs.lookup(encoding).name in _NOT_CHARSETS:
                raise LookupError
            text = content.decode(encoding)
            text.encode()  # some codecs give lone surrogates
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n")
        message = f"`{where}` is not text in {encoding}, and only text files are supported. Save it as UTF-8."
        raise RequestError(message, where)

    def _content(self, where: str) -> tuple[bytes, str | None]:
        """The file's bytes, and the charset that its data URL declares."""
        data = self.file_data
        if data is None and self.file_url and self.file_url.startswith("data:"):
            data = self.file_url
        if data is None and self.file_id:
            message = f"There is no file {self.file_id[:80]!r}. It may have expired or been deleted."
            raise RequestError(message, f"{where}.file_id", 404)
        if data is None:
            raise RequestError(f"`{where}` needs `file_data` or `file_id`. No file is fetched from a URL.", where)
        header = ";base64"
        if data.startswith("data:"):
            header, _, data = data.partition(",")
        declared = _CHARSET.search(header)
        content = unquote_to_bytes(data)
        if header.lower().endswith(";base64"):
            content = _from_base64(content, where)
        return content, declared[1] if declared else None


def _from_base64(encoded: bytes, where: str) -> bytes:
    digits = encoded.translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError(f"The data of `{where}` must be base64, or a data URL.", where) from None


async def load_uploads(service: Service, files: Iterable[AttachedFile]) -> None:
    """Fills in the data and the name of each file that is given by its id. One that is gone is left as it is."""
    store = service.data.files
    bytes_left = limit = service.config.http.max_body_bytes
    for file in files:
        if file.file_id is None or file.file_data is not None:
            continue
        try:
            upload = await store.get(file.file_id)
        except RequestError as error:
            if error.status == 404:
                continue
            raise
        bytes_left -= upload.bytes
        if bytes_left < 0:
            message = f"The attached files have over {limit:,} bytes. Attach fewer, or raise --max-body-bytes."
            raise RequestError(message, status=413)
        with storage_errors():
            content = await asyncio.to_thread(store.path(upload.id).read_bytes)
        file.file_data = base64.b64encode(content).decode()
        file.filename = file.filename or upload.filename
