"""Prometheus metrics. Every label comes from a short fixed list, never from a caller."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

from rolegate.app.application import Application
from rolegate.app.checks import Outcome
from rolegate.app.logs.common import is_unenforced
from rolegate.app.monitor import Monitor
from rolegate.decision.partial import PolicyView
from rolegate.model.decision import CALLER_CODES, RefusalCode
from rolegate.model.errors import Malformed
from rolegate.server.listeners import Listener
from rolegate.server.telemetry.logs import standard_error
from rolegate.server.telemetry.metrics_port import serve_in_thread

_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


class Metrics:
    def __init__(self) -> None:
        # Imported late: it reads PROMETHEUS_MULTIPROC_DIR, which the supervisor sets, only once.
        import prometheus_client as prometheus

        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        decisions = prometheus.Counter("rolegate_decisions", "Checks, by outcome.", ["outcome"])
        outcomes = ("allowed", "malformed", *get_args(RefusalCode))
        self._decisions = {outcome: decisions.labels(outcome).inc for outcome in outcomes}
        unenforced = prometheus.Counter(
            "rolegate_unenforced_decisions", "The checks that a dry run let through.", ["outcome"]
        )
        self._unenforced = {
            outcome: unenforced.labels(outcome).inc
            for outcome in outcomes
            if outcome not in ("malformed", *CALLER_CODES)
        }
        # By each counter's `inc`. It needs no lock, since `+= 1` calls nothing that frees the GIL.
        self._unpublished = defaultdict[Callable[[int], None], int](int)
        self._seconds = prometheus.Histogram(
            "rolegate_request_seconds",
            "Time to answer a request, or a message on a stream.",
            ["method"],
            buckets=_BUCKETS,
        )
        self._failures = prometheus.Counter(
            "rolegate_request_failures", "Requests that did not end in OK.", ["method", "status"]
        )
        self._unlogged = prometheus.Counter(
            "rolegate_decision_log_lost", "Decisions that could not be written to the log."
        )
        count_lost_log_lines()
        # A gauge's mode says how the values of several workers are combined.
        lowest = partial(prometheus.Gauge, multiprocess_mode="livemin")
        highest = partial(prometheus.Gauge, multiprocess_mode="livemax")
        self._policy_up = lowest("rolegate_policy_up", "1 if the policy can be read.")
        self._database_up = lowest("rolegate_database_up", "1 if the database answers.")
        self._policy_errors = highest("rolegate_policy_errors", "Invalid lines or rows.")
        self._rules = highest("rolegate_policy_rules", "Rules in force.")
        self._counted_revision: str | None = None
        prometheus.Gauge("rolegate_workers", "Live workers.", multiprocess_mode="livesum").set(1)

    def timer(self, method: str) -> Callable[[float], None]:
        return self._seconds.labels(method).observe

    def failed(self, method: str, status: str) -> None:
        self._failures.labels(method, status).inc()

    def record(self, policy: PolicyView, outcomes: Sequence[Outcome]) -> None:
        self.count(policy, outcomes)
        self.publish()

    def count(self, _: PolicyView, outcomes: Sequence[Outcome]) -> None:
        """Counts decisions, which a scrape shows only after `publish`. Any thread may call it."""
        for outcome in outcomes:
            if isinstance(outcome, Malformed):
                self._unpublished[self._decisions["malformed"]] += 1
            elif not outcome.request.reported:  # a front end can report any code
                label = outcome.refusal.code if outcome.refusal else "allowed"
                self._unpublished[self._decisions[label]] += 1
                if outcome.request.audit_only and is_unenforced(outcome):
                    self._unpublished[self._unenforced[label]] += 1

    def publish(self) -> None:
        """Adds what was counted to Prometheus's counters. Only one thread may call it."""
        while self._unpublished:
            add, count = self._unpublished.popitem()
            add(count)

    def follow(self, application: Application) -> None:
        """Counts the decision log's losses, and sets the gauges now and after each poll."""
        if application.decision_log:
            application.decision_log.count_losses(self._unlogged.inc)
        self._set_gauges(monitor := application.monitor)

        async def after_poll() -> None:
            self._set_gauges(monitor)

        monitor.listeners.append(after_poll)

    def _set_gauges(self, monitor: Monitor) -> None:
        self._policy_up.set(not monitor.outages["policy"])
        self._database_up.set(not monitor.outages["database"])
        self._policy_errors.set(monitor.error_count)
        if (policy := monitor.in_force) and policy.revision != self._counted_revision:
            self._counted_revision = policy.revision
            self._rules.set(policy.rule_count())


def count_lost_log_lines() -> None:
    import prometheus_client as prometheus

    lost = prometheus.Counter("rolegate_log_lost", "Lines of the service's own log that were lost.")
    standard_error().count_losses(lost.inc)


def expose(listener: Listener, workers_folder: Path | None = None) -> Listener:
    """Serves /metrics from a thread: this process's own, or the sum of the workers'."""
    import prometheus_client as prometheus
    from prometheus_client.multiprocess import MultiProcessCollector

    registry = prometheus.REGISTRY
    if workers_folder is not None:
        registry = prometheus.CollectorRegistry()
        MultiProcessCollector(registry, str(workers_folder))  # type: ignore[no-untyped-call]
    bound = listener.bind()
    serve_in_thread(prometheus.make_wsgi_app(registry), bound)
    return Listener(listener.host, bound.getsockname()[1])
