"""Starts the service, as one process or as several workers."""

import json
import os
import shlex
import sys
from functools import partial
from importlib.util import find_spec
from typing import NoReturn

import structlog

from rolegate.app.logs.line_writer import LineWriter
from rolegate.model.errors import Error
from rolegate.server.settings import Settings
from rolegate.server.telemetry import metrics
from rolegate.server.telemetry.logs import configure_logs, standard_error
from rolegate.server.tokens import Level, generate_admin_token
from rolegate.server.workers.worker import Ready, run_then_exit, run_worker

log = structlog.get_logger()


def serve(settings: Settings) -> NoReturn:
    """Serves until a signal stops the process. Raises Error if the service cannot start."""
    configure_logs(settings.log_level)
    if settings.http and not all(map(find_spec, ("uvicorn", "httptools", "uvloop", "jiter"))):
        raise Error("--http needs rolegate's `http` extra: pip install '.[http]'")
    for listener in settings.every_listener:
        listener.require_free()
    if Level.ADMIN not in settings.tokens:
        generate_admin_token(settings.state)
    if settings.rules == "database" and settings.policies:
        log.warning("--policies is not read with --rules database; `rolegate apply` loads it")
    announce = partial(_announce, settings)
    if settings.workers > 1:
        from rolegate.server.workers.supervisor import supervise

        run_then_exit(supervise(settings, announce))
    if settings.metrics:
        log.info("serving metrics", address=str(metrics.expose(settings.metrics)))
    run_worker(settings, announce, None)


def _announce(settings: Settings, ready: Ready) -> None:
    if ready.http:
        log.info("serving http", address=str(ready.http))
    for listener in ready.listeners:
        log.info("listening", address=str(listener), rules=settings.rules)
    if ready.example_member and not settings.exposed and not settings.tls_cert:
        user, workspace = ready.example_member
        request = json.dumps({"caller": {"user": user}, "workspace": workspace})
        listener = ready.listeners[0]
        # grpcurl skips the environment's proxy for loopback, but not for "LOCALHOST".
        target = shlex.quote(f"unix://{listener.path}" if listener.path else str(listener).lower())
        token = "" if settings.policy_is_open else ' -H "authorization: Bearer $TOKEN"'
        call = f"-d {shlex.quote(request)} {target} rolegate.v1.PolicyService/ListAllowedTools"
        # With "-", standard output belongs to the decision log.
        taken = settings.decision_log and settings.decision_log.target == "-"
        out = standard_error() if taken else LineWriter("standard output", sys.__stdout__, log)
        out.write(os.fsencode(f"rolegate is ready. Try:\n  grpcurl -plaintext{token} {call}\n"))
