"""Call ids, in the shape that each format's models and templates need."""

import hashlib
import re
import secrets

from banyan.chat.formats import CallFormat


def new_id(calls: CallFormat, name: str, number: int) -> str:
    """`number` counts the conversation's calls from 0."""
    if calls.ids == "numbered":
        return f"functions.{name}:{number}"
    if calls.ids == "mistral":  # its templates refuse any id but nine letters or digits
        return secrets.token_hex(5)[:9]
    return f"call_{secrets.token_hex(12)}"


def id_in_prompt(calls: CallFormat, call_id: str, name: str, number: int) -> str:
    """A past call's id, which may come from another server. It is the same on every turn, for the prefix cache."""
    if calls.ids == "numbered":
        return new_id(calls, name, number)
    if calls.ids == "mistral" and not re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
    return call_id
