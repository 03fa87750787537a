"""/metrics: Prometheus's text format. Names that start with `sglang:` are SGLang's, so its dashboards work.

A request is one choice of one prompt, and aborted ones are in every count. A batch's lines are counted, in the running
and the waiting too, but stay out of the latencies. The token of /health_generate is not counted.

The times to the first token and to the end start when the HTTP headers arrive. Tokens that come together share the
time since the last one evenly. For any window, the accept length is the rate of spec_verified_tokens_total over that
of spec_verifications_total. A 401 or an unknown path is counted under the route `other`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from banyan.api.service import Service
from banyan.api.transport import service_of
from banyan.frontend.metrics import RECENT_PROMPTS, RECENT_SECONDS, Histogram

Labels = Mapping[str, str]
Value = float | Histogram

_RANKS = {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}

router = APIRouter()


class _Collector(Collector):
    def __init__(self, service: Service, responses: Counter[tuple[str, int]]) -> None:
        self._manager = service.manager
        self._responses = responses
        self._labels = {"model_name": service.model_name, "engine_type": "unified"}

    def collect(self) -> Iterator[Metric]:
        yield from self._engine()
        yield from self._requests()
        yield self._family(
            "banyan:http_responses_total",
            "Responses, by route and status. 499 is a client that left before the status was sent.",
            *[({"route": route, "status": str(status)}, count) for (route, status), count in self._responses.items()],
        )

    def _engine(self) -> Iterator[Metric]:
        capacity = self._manager.capacity
        load = self._manager.load
        metrics = self._manager.metrics
        replicas = list(self._manager.replicas)
        num_pages = capacity.num_pages * capacity.schedulers * len(replicas)
        pool = num_pages * capacity.page_size
        totals = metrics.engine
        accept_length, accept_rate = metrics.acceptance()
        for name, about, value in (
            ("num_running_reqs", "Requests in the batch.", load.running),
            ("num_queue_reqs", "Requests that wait.", load.waiting),
            ("num_grammar_queue_reqs", "Requests that wait for their grammars.", totals.compiling),
            ("num_used_tokens", "KV that cannot be evicted, in tokens.", load.used_tokens),
            ("token_usage", "KV that cannot be evicted, as a share of the pool.", load.used_tokens / pool),
            ("max_total_num_tokens", "The KV pool's size in tokens.", pool),
            ("page_size", "Tokens in a KV page.", capacity.page_size),
            ("num_pages", "Pages in the KV pool.", num_pages),
            ("cache_hit_rate", f"The cached share of the last {RECENT_PROMPTS} prompts' tokens.", metrics.hit_rate()),
            ("gen_throughput", f"Output tokens a second, over the last {RECENT_SECONDS} s.", metrics.throughput()),
            ("spec_accept_length", "Tokens that a verification has yielded of late.", accept_length),
            ("spec_accept_rate", "The share of drafted tokens accepted of late.", accept_rate),
            ("num_retracted_requests_total", "Times that a request had to leave the batch.", totals.retractions),
        ):
            yield self._family(f"sglang:{name}", about, (_RANKS, value))
        for name, about, value in (
            ("resident_tokens_total", "Cached prompt tokens that were found on the device.", totals.resident_tokens),
            (
                "restored_tokens_total",
                "Cached prompt tokens that came back from the host tier.",
                totals.restored_tokens,
            ),
            ("recomputed_tokens_total", "Prompt tokens computed again after eviction.", totals.recomputed_tokens),
        ):
            yield self._family(f"banyan:{name}", about, (_RANKS, value))
        pages = {"page_size": str(capacity.page_size), "num_pages": str(num_pages)}
        yield self._family("sglang:cache_config_info", "The KV pool's shape, in labels.", (_RANKS | pages, 1))
        for name, about, values in (
            ("requests_total", "Requests sent to a replica.", [replica.submitted for replica in replicas]),
            ("running_reqs", "Requests in a replica's batch.", [replica.load.running for replica in replicas]),
            ("used_tokens", "A replica's KV that cannot be evicted.", [r.load.used_tokens for r in replicas]),
        ):
            rows = [({"dp_rank": str(rank)}, value) for rank, value in enumerate(values)]
            yield self._family(f"banyan:replica_{name}", about, *rows)

    def _requests(self) -> Iterator[Metric]:
        metrics = self._manager.metrics
        for name, about, attribute in (
            ("num_requests_total", "Requests that have ended, in any way.", "requests"),
            ("prompt_tokens_total", "Prompt tokens, cached or not.", "prompt_tokens"),
            ("generation_tokens_total", "Output tokens.", "output_tokens"),
            ("time_to_first_token_seconds", "From arrival to the first token.", "first_token"),
            ("e2e_request_latency_seconds", "From arrival to the end.", "whole"),
            ("request_time_per_output_token_seconds", "A request's mean time between tokens.", "per_token"),
        ):
            rows = [({"is_streaming": str(key).lower()}, getattr(s, attribute)) for key, s in metrics.series.items()]
            yield self._family(f"sglang:{name}", about, *rows)
        plain: list[tuple[str, str, Value]] = [
            ("sglang:num_aborted_requests_total", "Requests aborted, or left by their clients.", metrics.aborted),
            ("sglang:inter_token_latency_seconds", "Between two tokens of a request.", metrics.between_tokens),
            ("sglang:queue_time_seconds", "From submission to a place in the batch.", metrics.queued),
            ("sglang:prompt_tokens_histogram", "A request's prompt tokens.", metrics.prompt_lengths),
            ("sglang:generation_tokens_histogram", "A request's output tokens.", metrics.output_lengths),
            ("banyan:num_failed_requests_total", "Requests that the engine failed.", metrics.failed),
            ("banyan:num_refused_requests_total", "HTTP requests that met a full queue.", metrics.refused),
            ("banyan:spec_verifications_total", "Drafts verified.", metrics.engine.verifications),
            ("banyan:spec_verified_tokens_total", "Tokens that verifications gave.", metrics.engine.verified_tokens),
            ("banyan:num_live_reqs", "Requests in the engine that are not a batch's.", metrics.live),
            ("banyan:num_background_reqs", "Requests in the engine that are a batch's.", metrics.background),
        ]
        for name, about, value in plain:
            yield self._family(name, about, ({}, value))
        cached = {"cache_source": "device"}, metrics.cached_tokens
        yield self._family("sglang:cached_tokens_total", "Prompt tokens that the prefix cache supplied.", cached)

    def _family(self, name: str, about: str, *rows: tuple[Labels, Value]) -> Metric:
        """A histogram if the values are, a counter if the name ends in _total, and otherwise a gauge."""
        names = [*self._labels, *(rows[0][0] if rows else ())]
        histograms = HistogramMetricFamily(name, about, labels=names)
        numbers = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, about, labels=names)
        for labels, value in rows:
            values = [*self._labels.values(), *labels.values()]
            if isinstance(value, Histogram):
                bounds = [*map(floatToGoString, value.bounds), "+Inf"]
                histograms.add_metric(values, list(zip(bounds, accumulate(value.counts))), value.sum)
            else:
                numbers.add_metric(values, value)
        return histograms if histograms.samples else numbers


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Reports load, counts and latencies in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Collector(service_of(request), request.app.state.responses))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
