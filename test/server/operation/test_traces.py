"""Spans as an OTLP receiver gets them, and the counters of a request that is still running."""

import contextlib
import http.client
import http.server
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

import serving
from operation.support import COMPLETIONS, scrape, wait_for_metric, wait_idle
from scripted import FAIL, WAIT
from serving import Server, wait_until

PARENT_ID = "00f067aa0ba902b7"
PRIVATE = "my-private-words"


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    def spans(self, trace_id):
        resources = [resource for export in self.exports for resource in export.resource_spans]
        spans = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
        return [span for span in spans if span.trace_id.hex() == trace_id]


@contextlib.contextmanager
def over_grpc(receiver):
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(0).wait()


@contextlib.contextmanager
def over_http(receiver):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


@pytest.fixture(scope="module", autouse=True)
def prompt_exports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(serving.ENVIRONMENT, "OTEL_BSP_SCHEDULE_DELAY", "20")
        yield


@pytest.fixture(scope="module")
def receiver():
    return Receiver()


@pytest.fixture(scope="module")
def server(script_model, receiver):
    with over_grpc(receiver) as endpoint, traced(script_model, endpoint) as server:
        yield server


def traced(model, endpoint):
    return Server(model, "--served-model-name", "tiny", "--otlp-traces-endpoint", endpoint, scripted=True)


def send(server, trace_id, path, sampled=True, **body):
    headers = {"traceparent": f"00-{trace_id}-{PARENT_ID}-0{int(sampled)}", "x-request-id": "mine"}
    with server.open(path, body, headers=headers) as response:
        return response.read()


def the_span(receiver, trace_id):
    (span,) = wait_until(lambda: receiver.spans(trace_id))
    assert PRIVATE.encode() not in b"".join(export.SerializeToString() for export in receiver.exports)
    return span, {entry.key: getattr(entry.value, entry.value.WhichOneof("value")) for entry in span.attributes}


def test_request_is_one_span_under_its_callers(server, receiver):
    chat = [{"role": "user", "content": f"«{PRIVATE}»"}]
    reply = json.loads(send(server, "a" * 32, "/v1/chat/completions", messages=chat, n=2, temperature=0.5))
    span, attributes = the_span(receiver, "a" * 32)
    assert (span.name, span.kind, span.parent_span_id.hex()) == ("chat tiny", Span.SPAN_KIND_SERVER, PARENT_ID)
    expected = {
        "gen_ai.request.id": "mine",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.choice.count": 2,
        "gen_ai.request.n": 2,
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": reply["usage"]["completion_tokens"],
    }
    assert expected.items() <= attributes.items()
    assert [value.string_value for value in attributes["gen_ai.response.finish_reasons"].values] == ["stop", "stop"]
    parts = [attributes[f"gen_ai.latency.time_in_{part}"] for part in ("queue", "model_prefill", "model_decode")]
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert min(parts) > 0 and sum(parts) < seconds == pytest.approx(attributes["gen_ai.latency.e2e"], abs=1e-6)


@pytest.mark.parametrize(
    ("trace_id", "body", "error"),
    [
        ("b" * 32, {"prompt": f"«{PRIVATE}{FAIL}»", "stream": True, "max_tokens": 99}, "engine_error"),
        ("c" * 32, {"prompt": "a", "logit_bias": {PRIVATE: 1}}, "400"),
    ],
)
def test_failure_is_marked_without_its_message(server, receiver, trace_id, body, error):
    send(server, trace_id, COMPLETIONS, **body)
    span, attributes = the_span(receiver, trace_id)
    assert (span.status.code, attributes["error.type"]) == (Status.STATUS_CODE_ERROR, error)


def test_callers_choice_not_to_sample_holds_and_a_bad_parent_is_harmless(server, receiver):
    send(server, "d" * 32, COMPLETIONS, sampled=False, prompt="«a»")
    assert json.loads(send(server, "no trace id", COMPLETIONS, prompt="«a»"))["choices"][0]["text"] == "a"
    send(server, "e" * 32, COMPLETIONS, prompt="«a»")
    the_span(receiver, "e" * 32)
    assert receiver.spans("d" * 32) == []


def test_spans_go_over_http_too(script_model):
    receiver = Receiver()
    with over_http(receiver) as endpoint, traced(script_model, endpoint) as server:
        send(server, "f" * 32, "/generate", text="«a»")
        assert the_span(receiver, "f" * 32)[0].name == "text_completion tiny"


def test_receiver_that_never_answers_holds_up_no_request_and_no_stop(script_model, monkeypatch):
    """An export would last an hour, so whatever waited for one would not end."""
    monkeypatch.setitem(serving.ENVIRONMENT, "OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setitem(serving.ENVIRONMENT, "OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setitem(serving.ENVIRONMENT, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2")
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        traced(script_model, f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces") as server,
    ):
        server.post(COMPLETIONS, prompt="«a»")
        with silent.accept()[0]:
            for _ in range(20):
                assert server.post(COMPLETIONS, prompt="«a»")["choices"][0]["text"] == "a"
            server.popen.terminate()
            assert server.popen.wait(25) == 0


def test_counters_move_while_a_request_that_is_not_streamed_runs(server):
    tokens = len(server.post("/tokenize", prompt="So far", add_special_tokens=False)["tokens"])
    wait_idle(server)
    before = scrape(server)
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": f"«So far{WAIT}»"}))
        wait_for_metric(server, "sglang:generation_tokens_total", before("sglang:generation_tokens_total") + tokens)
        now = scrape(server)
    assert now("banyan:num_live_reqs") == 1
    assert now("sglang:prompt_tokens_total") > before("sglang:prompt_tokens_total")
