"""Tells an operator, in the log and in /server_info, what the chat template showed of its model."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from banyan.chat.formats import CallFormat, ReasoningFormat
from banyan.chat.learning.dialect import Dialect
from banyan.chat.tool_text import EXAMPLE_CALL, write_calls

logger = logging.getLogger(__name__)

_SOURCES = {
    "passed": "learned from the chat template, and read back",
    "strings only": "learned from the chat template",
    "not run": "which the chat template mentions",
}


@dataclass(frozen=True)
class Findings:
    tool_call_source: str  # "template", "flag" or "fallback"
    tool_call_check: str
    tool_call_parser: str | None  # a name of the format, if it has one
    tool_call_example: str
    reasoning_tags: tuple[str, str] | None
    thinking_switches: list[str]
    reasoning_efforts: list[str]

    @classmethod
    def of(cls, dialect: Dialect, calls: CallFormat, reasoning: ReasoningFormat | None, flag: str) -> "Findings":
        """`flag` is the value of --tool-call-parser."""
        if calls is dialect.calls:
            source = "template"
            parser = next(iter(dialect.call_names), None)
        elif flag == "auto":
            source = "fallback"
            parser = "smollm2"
        else:
            source = "flag"
            parser = flag
        return cls(
            tool_call_source=source,
            tool_call_check=dialect.call_check if source == "template" else "not run",
            tool_call_parser=parser,
            tool_call_example=write_calls(calls, [EXAMPLE_CALL]),
            reasoning_tags=(reasoning.opener, reasoning.closer) if reasoning else None,
            thinking_switches=list(dialect.efforts.switches),
            reasoning_efforts=list(dialect.efforts.levels),
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def log(self) -> None:
        example = self.tool_call_example
        if self.tool_call_source == "fallback":
            logger.warning(
                "The chat template shows no tool-call format that can be read. Tools are described in the system "
                "message, and calls are expected as %r. If the model has its own format, pass --tool-call-parser.",
                example,
            )
        else:
            source = "set by --tool-call-parser" if self.tool_call_source == "flag" else _SOURCES[self.tool_call_check]
            logger.info("Tool calls: %s format, %s: %r", self.tool_call_parser or "its own", source, example)
        if self.tool_call_check == "strings only":
            logger.warning("Of the template's trial calls, only string arguments were read back as they were written.")
        logger.info(
            "Reasoning: %s. Switches: %s. Efforts: %s.",
            "between {!r} and {!r}".format(*self.reasoning_tags) if self.reasoning_tags else "no tags found",
            ", ".join(self.thinking_switches) or "none",
            ", ".join(self.reasoning_efforts) or "none",
        )
