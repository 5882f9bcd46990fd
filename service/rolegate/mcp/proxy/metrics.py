"""The proxy's Prometheus metrics. Every label is a server's name or comes from a short fixed list.

A request is "allowed" if it was answered, even with a tool's error. Otherwise its outcome is a
refusal's or an outage's code, "cancelled", or "error" for any other JSON-RPC error. On 2026-07-28
each question counts as "confirmation_required". A request whose token is refused or cannot be
verified is counted only among the HTTP responses.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from mcp.types.methods import SPEC_CLIENT_METHODS
from starlette.responses import Response

from rolegate.mcp.proxy.upstream.reconnect import Event
from rolegate.v1.policy_pb2 import RefusalReason

_BUCKETS = (0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, math.inf)
# An upstream can put any code in its answer, so only these become labels.
_CODES = (
    *(name.removeprefix("REFUSAL_REASON_").lower() for name, _ in RefusalReason.items()),
    "no_workspace",
    "invalid_request",
    "misconfigured",
    "unavailable",
    "upstream_unavailable",
)


class Metrics:
    def __init__(self) -> None:
        # Import it late: it reads PROMETHEUS_MULTIPROC_DIR on import, and the service sets that.
        import prometheus_client as prometheus

        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "rolegate_proxy", "registry": self._registry}
        self._upstreams = prometheus.Gauge(
            "upstreams", "Upstreams that are connected.", ["server"], **ours
        )
        self._upstream_events = prometheus.Counter(
            "upstream_events",
            "How often an upstream was connected, failed to start, or was lost.",
            ["server", "event"],
            **ours,
        )
        # Each call adds to these, so they are plain numbers: the library's cost several times more.
        self.responses: defaultdict[int, int] = defaultdict(int)  # by HTTP status
        # By method and outcome: a count for each bucket, and then the sum of the seconds.
        self._requests: defaultdict[tuple[str, str], list[float]]
        self._requests = defaultdict(lambda: [0] * (len(_BUCKETS) + 1))
        self._registry.register(self)

    def count_upstream(self, server: str, event: Event) -> None:
        self._upstreams.labels(server).inc((event == "connected") - (event == "closed"))
        if event != "closed":
            self._upstream_events.labels(server, event).inc()

    def count_request(self, method: str, outcome: str, seconds: float) -> None:
        tally = self._requests[method if method in SPEC_CLIENT_METHODS else "other", outcome]
        tally[bisect_left(_BUCKETS, seconds)] += 1
        tally[-1] += seconds

    def collect(self) -> Iterator[Any]:
        """Yields the plain numbers as metrics. The registry calls it for each scrape."""
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
        from prometheus_client.utils import floatToGoString

        requests = CounterMetricFamily(
            "rolegate_proxy_requests",
            "MCP requests, by method and outcome.",
            labels=["method", "outcome"],
        )
        by_method = defaultdict(list)
        for (method, outcome), tally in self._requests.items():
            requests.add_metric([method, outcome], sum(tally[:-1]))
            by_method[method].append(tally)
        by_method.pop("subscriptions/listen", None)  # it lasts for as long as the client stays
        seconds = HistogramMetricFamily(
            "rolegate_proxy_request_seconds",
            "Time to answer an MCP request, with the upstream's share.",
            labels=["method"],
        )
        for method, tallies in by_method.items():
            *counts, total = map(sum, zip(*tallies, strict=True))
            buckets = zip(map(floatToGoString, _BUCKETS), accumulate(counts), strict=True)
            seconds.add_metric([method], list(buckets), total)
        responses = CounterMetricFamily(
            "rolegate_proxy_http_responses",
            "HTTP responses of the MCP endpoint, by status.",
            labels=["status"],
        )
        for status, count in self.responses.items():
            responses.add_metric([str(status)], count)
        yield from (requests, seconds, responses)

    def response(self) -> Response:
        import prometheus_client as prometheus

        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)


def failure_code(parts: object) -> str | None:
    """Returns a failure's code from a result's `_meta` or an error's `data`, if it is known."""
    if not isinstance(parts, Mapping):
        return None
    failure = parts.get("rolegate/refusal") or parts.get("rolegate/error")
    code = failure.get("code") if isinstance(failure, Mapping) else None
    return code if code in _CODES else None
