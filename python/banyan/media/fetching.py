"""Fetches http(s) URLs, from the hosts that the operator allows."""

import asyncio

import aiohttp
from yarl import URL

from banyan.media.decoding import BadMedia
from banyan.settings.config import MediaConfig

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


class Fetcher:
    """Fetches the links of one request, which share its limits on bytes and time."""

    def __init__(self, config: MediaConfig) -> None:
        self._config = config
        self._bytes = config.max_fetched_bytes
        self._seconds = config.media_fetch_timeout

    async def fetch(self, link: str) -> bytes:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._seconds
        try:
            # No proxy, cookie or .netrc of the server's is used, and nothing is inflated.
            options = {"Accept-Encoding": "identity"}
            session = aiohttp.ClientSession(headers=options, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False)
            async with asyncio.timeout_at(deadline), session:
                return await self._follow(session, URL(link.strip()))
        except TimeoutError:
            limit = f"--media-fetch-timeout is {self._config.media_fetch_timeout:g} s"
            raise BadMedia(f"was not fetched in time: {limit}, for all of a request's URLs.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise BadMedia(f"could not be fetched: {type(error).__name__}.") from None
        finally:
            self._seconds = deadline - clock()

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for hop in range(MAX_REDIRECTS + 1):
            self._check_host(url, "redirects to" if hop else "is at")
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._read(response)
                url = url.join(URL(response.headers["Location"]))
        raise BadMedia(f"redirects more than {MAX_REDIRECTS} times.")

    def _check_host(self, url: URL, verb: str) -> None:
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise BadMedia(f"{verb} something other than an http(s) URL.")
        host = (f"[{url.raw_host}]" if ":" in url.raw_host else url.raw_host).lower()
        allowed = {name.lower() for name in self._config.allowed_media_domains or ()}
        if not allowed & {host, f"{host}:{url.port}"}:
            address = f"{host[:256]}:{url.port}"
            raise BadMedia(f"{verb} {address}, which --allowed-media-domains does not list. Send a data URL.")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise BadMedia(f"could not be fetched: its server answered {response.status}.")
        limit = f"--max-fetched-bytes is {self._config.max_fetched_bytes:,}"
        too_large = BadMedia(f"is too large: {limit}, for all of a request's URLs.")
        chunks = []
        if (response.content_length or 0) > self._bytes:
            raise too_large
        async for chunk in response.content.iter_any():
            self._bytes -= len(chunk)
            if self._bytes < 0:
                raise too_large
            chunks.append(chunk)
        return b"".join(chunks)
