"""Starts the service, as one process or as several workers that are replaced if they die."""

import asyncio
import json
import multiprocessing
import os
import shlex
import sys
import tempfile
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import structlog

from rolegate.app.logs.line_writer import LineWriter
from rolegate.common.signals import stop_on_signals
from rolegate.common.sockets import readable
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy
from rolegate.server.listeners import Certificates, Listener
from rolegate.server.settings import Settings
from rolegate.server.telemetry import metrics
from rolegate.server.telemetry.logs import configure_logs, standard_error
from rolegate.server.tokens import Level, generate_admin_token
from rolegate.server.worker import GRACE, Ready, WorkerGroup, run_then_exit, run_worker

_LONGEST_PAUSE = 10.0

log = structlog.get_logger()


def serve(settings: Settings) -> NoReturn:
    """Serves until a signal stops the process. Raises Error if the service cannot start."""
    configure_logs(settings.log_level)
    http_extra = "uvicorn", "httptools", "uvloop", "jiter", "scim2_models"
    if settings.http and not all(map(find_spec, http_extra)):
        raise Error("--http needs rolegate's `http` extra: pip install '.[http]'")
    if settings.otel and not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")):
        raise Error("--otel needs rolegate's `otel` extra: pip install '.[otel]'")
    for listener in settings.every_listener:
        listener.require_free()
    if Level.ADMIN not in settings.tokens:
        generate_admin_token(settings.state)
    if settings.rules == "database" and settings.policies:
        log.warning("--policies is not read with --rules database; `rolegate apply` loads it")
    if settings.workers > 1:
        run_then_exit(_supervise(settings))
    if settings.metrics:
        log.info("serving metrics", address=str(metrics.expose(settings.metrics)))
    run_worker(settings, partial(_announce, settings), None)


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


async def _supervise(settings: Settings) -> None:
    stop = stop_on_signals(asyncio.Event())
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rolegate-")))
        listeners = tuple(_reserve(listener, cleanup) for listener in settings.listeners)
        http = settings.http and _reserve(settings.http, cleanup)
        settings = replace(settings, listeners=listeners, http=http)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)  # for the workers too
        if settings.metrics:
            metrics.count_lost_log_lines()
            log.info("serving metrics", address=str(metrics.expose(settings.metrics, folder)))
        certificates = settings.certificates()
        workers = [_Worker(settings, folder, certificates, n) for n in range(settings.workers)]
        starts = [asyncio.create_task(worker.start()) for worker in workers]
        tasks: list[asyncio.Task[object]] = [*starts]  # if one fails, the others are still waiting
        if certificates:
            tasks.append(asyncio.create_task(_reload_certificates(certificates)))
        try:
            ready = await asyncio.gather(*starts)
            for path in (listener.path for listener in listeners if listener.path):
                cleanup.callback((await _relay(path, [w.socket for w in workers])).close)
                cleanup.callback(path.unlink, missing_ok=True)
            tasks += [asyncio.create_task(worker.keep_running()) for worker in workers]
            _announce(settings, ready[0]._replace(listeners=listeners))
            await stop.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*(worker.stop() for worker in workers))


def _reserve(listener: Listener, cleanup: ExitStack) -> Listener:
    """Reserves the port while workers come and go, and turns port 0 into a real one for all."""
    if listener.path:
        return listener
    bound = cleanup.enter_context(listener.bind(shared=True))
    return replace(listener, port=bound.getsockname()[1])


async def _reload_certificates(certificates: Certificates) -> None:
    """Keeps the last valid TLS files, so that a worker can be replaced while they are broken."""
    while True:
        await asyncio.sleep(0.5)
        if certificates.follow(lambda _: None):
            log.info("TLS files kept for later workers")


class _Worker:
    """One worker, whose process is replaced whenever it dies."""

    def __init__(
        self, settings: Settings, folder: Path, certificates: Certificates | None, number: int
    ) -> None:
        self.socket = folder / f"{number}.sock"
        listeners = tuple(listener for listener in settings.listeners if not listener.path)
        if listeners != settings.listeners:
            listeners += (Listener(path=self.socket),)
        self._settings = replace(settings, listeners=listeners)
        self._folder = folder
        self._certificates = certificates
        self._process: BaseProcess | None = None

    async def start(self) -> Ready:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        ours, theirs = spawn.Pipe(duplex=False)
        pem = self._certificates.pem if self._certificates else None
        arguments = self._settings, WorkerGroup(self._folder, pem), theirs
        self._process = spawn.Process(target=_run_worker, args=arguments)
        self._process.start()
        theirs.close()
        with ours:
            await readable(ours.fileno())
            try:
                outcome = ours.recv()
            except EOFError:
                outcome = "a worker died while starting"
        if isinstance(outcome, Ready):
            return outcome
        raise Error(outcome) if isinstance(outcome, str) else InvalidPolicy(outcome)

    async def keep_running(self) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        pause = 0.0
        while self._process is not None:
            await readable(self._process.sentinel)
            self._process.join()
            log.error("worker died", worker=self._process.pid, status=self._process.exitcode)
            mark_process_dead(self._process.pid, str(self._folder))  # type: ignore[no-untyped-call]
            await asyncio.sleep(pause)
            try:
                await self.start()
            except Error as error:
                log.error("worker cannot start", cause=str(error))
                pause = min(pause * 2 + 0.5, _LONGEST_PAUSE)
            else:
                log.info("worker replaced", worker=self._process.pid)
                pause = 0.0

    async def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            await asyncio.to_thread(self._process.join, GRACE + 5)
            self._process.kill()


def _run_worker(settings: Settings, group: WorkerGroup, report: Connection) -> None:
    configure_logs(settings.log_level)
    try:
        run_worker(settings, report.send, group)
    except (Error, OSError) as error:
        with suppress(OSError):
            report.send(error.problems if isinstance(error, InvalidPolicy) else str(error))
        sys.exit(2)


async def _relay(path: Path, workers: list[Path]) -> asyncio.Server:
    """Shares a Unix socket among the workers that are up. The kernel does that for TCP only."""
    turns = deque(workers)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        turns.rotate()
        for worker in list(turns):
            with suppress(OSError):
                answers, requests = await asyncio.open_unix_connection(worker)
                await asyncio.gather(_copy(reader, requests), _copy(answers, writer))
                break
        writer.close()

    return await asyncio.start_unix_server(join, path)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()
