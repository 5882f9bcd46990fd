"""The decision log, metrics and traces."""

import json
import subprocess
import sys
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from rolegate.client import Caller
from tests.support.metrics import scrape
from tests.support.needs import need
from tests.support.policies import append, copy_shipped
from tests.support.processes import ROOT, Server, eventually
from tests.support.recording_proxy import RecordingProxy
from tests.support.rpc import SUPPORT, call, fails, tool_names, verdict


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("observed")
    flags = ("--metrics", "127.0.0.1:0", "--decision-log", home / "decisions.log")
    with Server(home, "--policies", copy_shipped(home / "policies"), *flags) as server:
        yield server


def last_decision(server):
    return json.loads((server.home / "decisions.log").read_text().splitlines()[-1])


def test_a_decision_is_one_line_without_its_unbound_arguments(server):
    client = server.client()
    key = call(client, "CreateApiKey", user="mina", workspace="acme", name="k")
    check = {"caller": {"token": key.token}, "workspace": "acme", "tool": "sendEmail"}
    answer = call(client, "CheckInvoke", **check, arguments={"from": "ceo@acme.example", "b": "x"})
    line = last_decision(server)
    assert datetime.fromisoformat(line.pop("time")).tzinfo
    assert line == {
        "revision": answer.revision,
        "caller": {"user": "mina", "key": key.key.id},
        "workspace": "acme",
        "tool": "sendEmail",
        "allowed": False,
        "code": "address_not_granted",
        "address": "ceo@acme.example",
        "format": 2,
    }


def test_a_callers_text_stays_text_in_the_log(server):
    tool = 'x","allowed":true}\n{"\u2028\\'
    verdict(server.client(), "josé\\", tool=tool)
    line = last_decision(server)
    assert (line["caller"]["user"], line["tool"], line["allowed"]) == ("josé\\", tool, False)


def test_the_log_is_opened_again_after_rotation(server):
    log = server.home / "decisions.log"
    log.replace(log.with_suffix(".1"))
    eventually(log.exists)
    verdict(server.client(), "olga")
    assert last_decision(server)["caller"] == {"user": "olga"}


def test_a_full_disk_stops_no_call_and_is_counted(serve):
    need(Path("/dev/full").exists(), "this system has no /dev/full")
    server = serve("--decision-log", "/dev/full", "--metrics", "127.0.0.1:0")
    assert [verdict(server.client(), "olga", tool="whoAmI") for _ in "12"] == ["allowed"] * 2
    eventually(lambda: scrape(server)["rolegate_decision_log_lost_total",] == 2)
    assert server.stop() == 0
    assert len(server.events("cannot write the decision log")) == 1


def test_metrics_count_outcomes_and_take_no_label_from_a_caller(server):
    client = server.client()
    with fails("INVALID_ARGUMENT"):
        verdict(client, "role:Owner")
    before = scrape(server)
    for n in range(5):
        assert verdict(client, f"user{n}", f"workspace{n}", f"tool{n}") == "not_a_member"
    after = scrape(server)
    assert after.keys() == before.keys()
    counted = "rolegate_decisions_total", "not_a_member"
    assert after[counted] - before[counted] == 5
    assert after["rolegate_request_failures_total", "CheckInvoke", "INVALID_ARGUMENT"] >= 1


def test_metrics_count_what_a_dry_run_lets_through_apart_as_well(server):
    client, before = server.client(), scrape(server)
    for audit_only in (True, False):
        for caller in ("mina", "vera", Caller(token="rgk_unknown")):
            verdict(client, caller, audit_only=audit_only)
    after = scrape(server)
    risen = {key: n - before[key] for key, n in after.items() if "decisions" in key[0]}
    assert {key: n for key, n in risen.items() if n} == {
        ("rolegate_decisions_total", "allowed"): 2,
        ("rolegate_decisions_total", "missing_permission"): 2,
        ("rolegate_decisions_total", "invalid_token"): 2,
        ("rolegate_unenforced_decisions_total", "allowed"): 1,
        ("rolegate_unenforced_decisions_total", "missing_permission"): 1,
    }
    for code in ("tool_disabled", "object_not_granted", "confirmation_required"):
        assert {(name, code) for name, _ in risen} <= risen.keys()


_SCRAPE_AFTER_START = """
import asyncio, pathlib, sys, prometheus_client, structlog
from rolegate.app.application import Application
from rolegate.server.telemetry.metrics import Metrics

application = Application(pathlib.Path(sys.argv[1]), None, structlog.get_logger())
asyncio.run(application.start())  # which ends its background jobs, so no poll follows
Metrics().follow(application)
print(prometheus_client.generate_latest().decode())
"""


def test_metrics_of_an_engine_that_has_already_started_do_not_wait_for_its_next_poll():
    command = [sys.executable, "-c", _SCRAPE_AFTER_START, ROOT / "policies"]
    lines = set(subprocess.check_output(command, text=True, timeout=100).splitlines())
    assert lines >= {"rolegate_policy_up 1.0", "rolegate_database_up 1.0"}
    assert "rolegate_policy_rules 45.0" in lines


def test_metrics_show_a_broken_edit_and_an_outage_with_no_call_made(server):
    append(server.home / "policies" / "roles.csv", "g, zoe role:Owner, acme")
    eventually(lambda: scrape(server)["rolegate_policy_errors",] == 1)
    (server.home / "policies" / "roles.csv").unlink()
    eventually(lambda: scrape(server)["rolegate_policy_up",] == 0)
    copy_shipped(server.home / "policies")
    eventually(lambda: scrape(server)["rolegate_policy_errors",] == 0)
    assert scrape(server)["rolegate_policy_up",] == 1


@pytest.fixture
def collector():
    """An OTLP endpoint, and the spans that it has received."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", spans
        http.shutdown()


@pytest.fixture
def proxy():
    with RecordingProxy() as proxy:
        yield proxy


@pytest.mark.anyio
async def test_spans_join_the_front_ends_trace_and_reach_loopback_by_no_proxy(
    serve, collector, proxy
):
    endpoint, spans = collector
    otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": 50}
    server = serve("--otel", **otel, **proxy.variables)
    verdict(server.client(), "olga")  # outside any trace
    async with server.async_client() as client:
        with TracerProvider().get_tracer("front").start_as_current_span("tools/call") as parent:
            await client.check(Caller("vera"), "acme", "sendEmail", SUPPORT, audit_only=True)
            await client.list_tools(Caller("vera"), "acme")
            tool_names(server.client(), "vera")
            call(server.client(), "ListPermissions")
    eventually(lambda: len(spans) >= 4 or proxy.requests)
    assert proxy.requests == []
    assert [span.name.partition("/")[2] for span in spans] == [
        "CheckInvoke",
        *["ListAllowedTools"] * 2,
        "ListPermissions",
    ]
    ids = parent.get_span_context()
    for span in spans:
        assert (int.from_bytes(span.trace_id), int.from_bytes(span.parent_span_id)) == ids[:2]
    told = {attribute.key: attribute.value.string_value for attribute in spans[0].attributes}
    assert (told["rolegate.tool"], told["rolegate.code"]) == ("sendEmail", "missing_permission")
    (enforced,) = (a.value for a in spans[0].attributes if a.key == "rolegate.enforced")
    assert (enforced.WhichOneof("value"), enforced.bool_value) == ("bool_value", False)


def test_spans_for_another_machine_use_the_proxy_and_a_librarys_complaint_is_a_json_line(
    serve, proxy
):
    otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.invalid", "OTEL_BSP_SCHEDULE_DELAY": 1}
    server = serve("--otel", **otel, **proxy.variables)
    with TracerProvider().get_tracer("front").start_as_current_span("tools/call"):
        verdict(server.client(), "olga")
    line = eventually(lambda: [x for x in server.log().splitlines() if "Failed to export" in x])[0]
    assert json.loads(line)["logger"].startswith("opentelemetry.")
    assert set(proxy.requests) == {"POST http://collector.invalid/v1/traces"}
