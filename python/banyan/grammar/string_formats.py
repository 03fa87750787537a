"""Regexes for JSON schema's string formats. Each allows only strings that common validators accept."""

_DATE = r"[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_DAY = r"(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)-02-29"
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-zA-Z0-9]+(?:[.-][a-zA-Z0-9]+)*"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_CLOCK = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_CALENDAR = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"
_PATH = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_HEX = "[0-9a-fA-F]{1,4}"


def _hex_groups(most: int) -> str:
    return f"(?:{_HEX}(?::{_HEX}){{0,{most - 1}}})?" if most else ""


STRING_FORMATS = {
    "duration": rf"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|\d+W)",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv6": "|".join([f"{_HEX}(?::{_HEX}){{7}}", *(f"{_hex_groups(n)}::{_hex_groups(7 - n)}" for n in range(8))]),
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"(?:{_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_HOST}",
    "uri": rf"[a-z][a-z0-9+.-]*://{_HOST}(?::\d{{1,5}})?(?:[/?]{_PATH})?(?:#{_PATH})?",
}
