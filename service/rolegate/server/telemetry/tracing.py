"""OpenTelemetry spans that join the front end's trace. A request outside any trace makes none."""

import os
import time
from contextlib import suppress
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import DEFAULT_ENDPOINT, OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rolegate.app.checks import Outcome
from rolegate.app.logs.common import is_unenforced
from rolegate.common.sockets import is_loopback
from rolegate.decision.partial import PolicyView
from rolegate.model.errors import Malformed


class Tracing:
    """The exporter and the sampler take their settings from the standard OTEL_… variables."""

    def __init__(self) -> None:
        _skip_proxy_for_loopback()
        named = Resource.create({"service.name": "rolegate"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("rolegate")
        self._propagator = TraceContextTextMapPropagator()

    def span(
        self, method: str, parent: str, seconds: float, policy: PolicyView, outcome: Outcome | None
    ) -> None:
        attributes = {} if outcome is None else _attributes(policy, outcome)
        self._tracer.start_span(
            f"rolegate.v1.PolicyService/{method}",
            self._propagator.extract({"traceparent": parent}),
            trace.SpanKind.SERVER,
            {**attributes, "rolegate.revision": policy.revision},
            start_time=time.time_ns() - int(seconds * 1e9),
        ).end()

    def close(self) -> None:
        self._provider.force_flush(2000)


def _skip_proxy_for_loopback() -> None:
    """Keeps traces for a local collector away from the environment's HTTP proxy.

    The exporter has no setting for this, so it is set for the whole process, which makes no other
    HTTP requests.
    """
    endpoint = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
        or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
        or DEFAULT_ENDPOINT
    )
    with suppress(ValueError):  # the exporter reports a bad URL
        if is_loopback(urlsplit(endpoint).hostname or ""):
            os.environ["no_proxy"] = "*"


def _attributes(policy: PolicyView, outcome: Outcome) -> dict[str, str | bool]:
    if isinstance(outcome, Malformed):
        return {"rolegate.allowed": False, "rolegate.code": "malformed"}
    request = outcome.request
    found: dict[str, str | bool] = {
        "rolegate.allowed": outcome.allowed,
        "rolegate.workspace": request.workspace,
    }
    if request.kind == "permission":
        if outcome.entry:
            found["rolegate.permission"] = request.name
    elif request.name in policy.catalog.tools:
        found["rolegate.tool"] = request.name
    if outcome.refusal is not None:
        found["rolegate.code"] = outcome.refusal.code
    if is_unenforced(outcome):
        found["rolegate.enforced"] = False
    return found
