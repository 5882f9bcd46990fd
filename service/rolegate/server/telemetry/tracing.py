"""OpenTelemetry spans that join the front end's trace. A request outside any trace makes none."""

import time
from collections.abc import Iterable

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rolegate.decision.policy import Policy
from rolegate.model.errors import Malformed
from rolegate.server.grpc.dispatcher import Context
from rolegate.server.telemetry.decision_log import Checked


class Tracing:
    """The exporter and the sampler take their settings from the standard OTEL_… variables."""

    def __init__(self) -> None:
        named = Resource.create({"service.name": "rolegate"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("rolegate")
        self._propagator = TraceContextTextMapPropagator()

    def checked(
        self, context: Context, seconds: float, policy: Policy, checks: Iterable[Checked]
    ) -> None:
        shared = _traceparent(context)
        for request, _, outcome in checks:
            if not (parent := request.traceparent or shared):
                continue
            attributes: dict[str, str | bool] = {"rolegate.allowed": outcome is None}
            if isinstance(outcome, Malformed):
                attributes["rolegate.code"] = "malformed"
            else:
                attributes["rolegate.workspace"] = request.workspace
                if request.tool in policy.catalog.tools:
                    attributes["rolegate.tool"] = request.tool
                if outcome is not None:
                    attributes["rolegate.code"] = outcome.code
            self._span("CheckInvoke", parent, seconds, policy, attributes)

    def answered(self, method: str, context: Context, seconds: float, policy: Policy) -> None:
        if parent := _traceparent(context):
            self._span(method, parent, seconds, policy, {})

    def close(self) -> None:
        self._provider.force_flush(2000)

    def _span(
        self,
        method: str,
        parent: str,
        seconds: float,
        policy: Policy,
        attributes: dict[str, str | bool],
    ) -> None:
        self._tracer.start_span(
            f"rolegate.v1.PolicyService/{method}",
            self._propagator.extract({"traceparent": parent}),
            trace.SpanKind.SERVER,
            {**attributes, "rolegate.revision": policy.revision},
            start_time=time.time_ns() - int(seconds * 1e9),
        ).end()


def _traceparent(context: Context) -> str:
    metadata = context.invocation_metadata() or ()
    return next((str(value) for key, value in metadata if key == "traceparent"), "")
