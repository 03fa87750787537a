"""OpenTelemetry traces: one span for each request to the model, written when it ends. No text is ever in one.

With several choices, the latencies are those of the first to start. A request that was refused or failed has the
status ERROR, and `error.type`. A batch's lines have no span.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from banyan import __version__
from banyan.api.exchange import CLIENT_LEFT, Exchange
from banyan.api.service import Service
from banyan.chat.reply import Reply
from banyan.frontend.metrics import CallStats
from banyan.process.extras import import_extra
from banyan.process.threads import in_daemon_thread
from banyan.settings.config import StartupError, TraceConfig

LAST_EXPORT_SECONDS = 2.0  # how long a stopping server waits for the collector

# The routes that have a span even when they refuse a request, with the names that the GenAI conventions give them.
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/generate": "text_completion",
    "/v1/embeddings": "embeddings",
    "/encode": "embeddings",
}
_EXPORTERS = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}
_HTTP_PATH = "/v1/traces"

Attributes = dict[str, Any]


@contextlib.contextmanager
def tracing(config: TraceConfig) -> Iterator[Tracer | None]:
    """Spans leave from a thread of the SDK's, whose queue drops them when it is full. So no request waits for one."""
    if not config.enabled:
        yield None
        return
    sdk = import_extra("opentelemetry.sdk.trace", "otel")
    export = import_extra("opentelemetry.sdk.trace.export", "otel")
    resources = import_extra("opentelemetry.sdk.resources", "otel")
    defaults = resources.Resource({"service.name": "banyan", "service.version": __version__})
    resource = resources.Resource.create().merge(defaults).merge(resources.OTELResourceDetector().detect())
    provider = sdk.TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(export.BatchSpanProcessor(_exporter(config.otlp_traces_endpoint)))
    try:
        yield provider.get_tracer("banyan", __version__)
    finally:
        wait([in_daemon_thread(provider.shutdown, "traces")], LAST_EXPORT_SECONDS)


def _exporter(endpoint: str | None) -> Any:
    """Without an endpoint, the SDK takes the one in its environment variables, or else its default."""
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if endpoint and endpoint.endswith(_HTTP_PATH) else "grpc")
    )
    if protocol not in _EXPORTERS:
        raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, and is {protocol!r}.")
    exporter = import_extra(_EXPORTERS[protocol], "otel").OTLPSpanExporter
    if endpoint is None:
        return exporter()
    if not endpoint.startswith(("http://", "https://")):  # the peers write HOST:PORT or grpc://HOST:PORT, without TLS
        endpoint = "http://" + endpoint.removeprefix("grpc://")
    if protocol != "grpc" and not endpoint.endswith(_HTTP_PATH):
        endpoint = endpoint.rstrip("/") + _HTTP_PATH
    return exporter(endpoint)


def write_span(tracer: Tracer, exchange: Exchange, service: Service | None) -> None:
    reply = exchange.reply
    if service is None or (reply is None and exchange.path not in _OPERATIONS):
        return
    ended = time.monotonic()
    ended_ns = time.time_ns()
    operation = _OPERATIONS.get(exchange.path, exchange.path.rpartition("/")[2])
    model = service.name_for(reply) if reply else service.model_name
    span = tracer.start_span(
        f"{operation} {model}",
        context=TraceContextTextMapPropagator().extract(exchange.headers),
        kind=SpanKind.SERVER,
        start_time=ended_ns - int((ended - exchange.began) * 1e9),
    )
    if span.is_recording():
        span.set_attributes(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "banyan",
                "gen_ai.request.id": exchange.id,
                "gen_ai.request.model": model,
                "gen_ai.latency.e2e": ended - exchange.began,
                "http.route": exchange.path,
                "http.response.status_code": exchange.status,
            }
        )
        if reply:
            span.set_attributes(_reply_attributes(reply, model) | _latencies(reply.stats, ended))
        if error := _error_type(exchange):
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)  # without the message, which may quote the prompt
    span.end(ended_ns)


def _reply_attributes(reply: Reply, model: str) -> Attributes:
    sampling = reply.choices[0].request.sampling
    usage = reply.usage()
    reasons = [choice.finish_reason() if choice.finish else "abort" for choice in reply.choices]
    return {
        "gen_ai.request.max_tokens": sampling.max_tokens,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.choice.count": len(reply.choices),
        "gen_ai.response.model": model,
        "gen_ai.response.finish_reasons": reasons,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        # The older names, which the peers' dashboards read.
        "gen_ai.request.n": len(reply.choices),
        "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
        "gen_ai.usage.completion_tokens": usage.completion_tokens,
    }


def _latencies(stats: CallStats, ended: float) -> Attributes:
    """In seconds, under vLLM's names. A request that ended in the queue has none."""
    if stats.start is None:
        return {}
    submitted, admitted, first_token = stats.start
    return {
        "gen_ai.latency.time_in_queue": max(0.0, admitted - submitted),
        "gen_ai.latency.time_to_first_token": first_token - stats.began,
        "gen_ai.latency.time_in_model_prefill": first_token - admitted,
        "gen_ai.latency.time_in_model_decode": ended - first_token,
    }


def _error_type(exchange: Exchange) -> str | None:
    if exchange.reply and exchange.reply.stats.failed:  # a stream has the status 200 even so
        return "engine_error"
    if exchange.status >= 400 and exchange.status != CLIENT_LEFT:
        return str(exchange.status)
    return None
