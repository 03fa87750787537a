"""--log-requests: one line of JSON for each request, written when it ends. Headers and queries are never in it."""

import json
import logging
import time

import msgspec

from banyan.api.access import is_public
from banyan.api.body import Json
from banyan.api.exchange import Exchange
from banyan.api.service import Service
from banyan.chat.reply import Choice

logger = logging.getLogger(__name__)

# What each --log-requests-level adds.
SAMPLING = 1  # the sampling settings
ENDS = 2  # the start and the end of each text
WHOLE = 3  # the whole texts
END_CHARACTERS = 1024
MAX_PATH_CHARACTERS = 256
MAX_CHOICES = 16  # that are described


async def log_request(exchange: Exchange, service: Service | None) -> None:
    if is_public(exchange.path):  # probes and scrapes would drown the rest
        return
    line: Json = {
        "id": exchange.id,
        "method": exchange.method,
        "path": exchange.path[:MAX_PATH_CHARACTERS],
        "status": exchange.status,
        "seconds": round(time.monotonic() - exchange.began, 4),
    }
    if service and (reply := exchange.reply):
        line |= vars(reply.usage())
        line["choices"] = [await _describe(choice, service) for choice in reply.choices[:MAX_CHOICES]]
    logger.info("%s", json.dumps(line))  # in ASCII, so that no text can end the line or steer a terminal


async def _describe(choice: Choice, service: Service) -> Json:
    level = service.config.http.log_requests_level
    entry: Json = {"finish": choice.finish.reason if choice.finish else "abort"}
    if level >= SAMPLING:
        entry["sampling"] = msgspec.structs.asdict(choice.request.sampling)
    if level >= ENDS:
        texts = {"prompt": await service.detokenize(choice.request.token_ids, False), "output": choice.text()}
        entry |= {name: text if level >= WHOLE else _ends(text) for name, text in texts.items()}
    return entry


def _ends(text: str) -> str:
    return text if len(text) <= 2 * END_CHARACTERS else f"{text[:END_CHARACTERS]} ... {text[-END_CHARACTERS:]}"
