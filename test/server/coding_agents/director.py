"""Stands between a client and the server: adds to each request what the model is to say, and records the exchange."""

import json
import re
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer

SUMMARY = "The tide table was corrected."
_GENERATING = ("/v1/messages", "/v1/responses", "/v1/chat/completions")


@dataclass(frozen=True)
class Step:
    name: str
    calls: list = field(default_factory=list)  # each a tool's name and its arguments
    text: str = ""
    is_cut: bool = False  # the model stops in the middle of the call


class Director(ThreadingHTTPServer):
    def __init__(self, server, dialect):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = server
        self.steps = deque()
        self.exchanges = []
        self._dialect = dialect
        self._tokenizer = Tokenizer.from_file(f"{server.model}/tokenizer.json")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def plan(self, steps):
        """A model that makes one call a reply takes a step for each."""
        self.steps.clear()
        for step in steps:
            if self._dialect.between_calls is None and len(step.calls) > 1:
                self.steps += [Step(step.name, [call]) for call in step.calls]
            else:
                self.steps.append(step)

    def step_for(self, body):
        """Clients also ask for titles and summaries, which are no part of the plan."""
        messages = body.get("messages") or body["input"]
        has_tools = body.get("tools") or any(message.get("tools") for message in messages)
        last = json.dumps(messages[-1])
        goes_on_from_summary = has_tools and SUMMARY in last
        if messages[-1].get("role") == "user" and "summar" in last.lower() and not goes_on_from_summary:
            return Step("compaction", text=f"<summary>{SUMMARY}</summary>")
        if not has_tools:
            return Step("title", text="Tides")
        return self.steps[0] if self.steps else Step("unplanned", text="Nothing is left to do.")

    def script(self, step):
        dialect = self._dialect
        reply = dialect.answer.format(step.text) + dialect.after_answer
        if step.calls:
            reply = (dialect.between_calls or "").join(dialect.call(*call) for call in step.calls)
            reply = (reply.rpartition(".")[0] if step.is_cut else reply) + dialect.after_calls
        return {
            "cue": self._tokenizer.token_to_id(dialect.cue),
            "thought": self._tokenizer.encode(dialect.thought.format(f"Now the {step.name}.")).ids,
            "reply": self._tokenizer.encode(reply).ids,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._forward(None)

    def do_POST(self):
        director = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.partition("?")[0] not in _GENERATING:
            self._forward(body)
            return
        step = director.step_for(body)
        scripted = body | {"custom_logit_processor": "recite", "custom_params": director.script(step)}

        def record(status, text):
            usage = _usage(text)
            if usage and director.steps and step is director.steps[0]:
                director.steps.popleft()
            director.exchanges.append({"step": step.name, "status": status, **usage, "request": body, "reply": text})

        self._forward(scripted, record)

    def _forward(self, body, record=None):
        with self.server.upstream.open(self.path, body) as response:
            content = response.read()
        if record:
            record(response.status, content.decode())
        self.send_response(response.status)
        self.send_header("content-type", response.headers["content-type"])
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def _usage(reply):
    """The prompt's size and its cached part, from a reply of any of the APIs. Empty if it failed."""

    def last(name):
        found = re.findall(rf'(?<!\\)"{name}":(\d+)', reply)
        return int(found[-1]) if found else None

    if last("cache_read_input_tokens") is not None:
        cached = last("cache_read_input_tokens")
        return {"prompt": last("input_tokens") + cached, "cached": cached}
    if last("cached_tokens") is not None:
        return {"prompt": last("input_tokens") or last("prompt_tokens"), "cached": last("cached_tokens")}
    return {}
