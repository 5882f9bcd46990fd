"""Runs several workers on the same ports, and replaces any that dies."""

import asyncio
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import structlog

from rolegate.common.sockets import readable
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy
from rolegate.server.certificates import Certificates, Pem
from rolegate.server.listeners import Listener
from rolegate.server.settings import Settings
from rolegate.server.telemetry import metrics
from rolegate.server.telemetry.logs import configure_logs
from rolegate.server.workers import relay
from rolegate.server.workers.worker import GRACE, Ready, WorkerGroup, run_worker

_LONGEST_PAUSE = 10.0

log = structlog.get_logger()


async def supervise(settings: Settings, announce: Callable[[Ready], None]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rolegate-")))
        listeners = tuple(_reserve(listener, cleanup) for listener in settings.listeners)
        settings = replace(settings, http=settings.http and _reserve(settings.http, cleanup))
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)  # for the workers too
        if settings.metrics:
            metrics.count_lost_log_lines()
            log.info("serving metrics", address=str(metrics.expose(settings.metrics, folder)))
        certificates = settings.certificates()
        workers = [
            _Worker(settings, folder, listeners, certificates, n) for n in range(settings.workers)
        ]
        tasks: list[asyncio.Task[object]] = []
        tasks += [asyncio.create_task(_reload_certificates(certificates))] if certificates else []
        try:
            starts = [asyncio.create_task(worker.start()) for worker in workers]
            tasks += starts  # if one fails, the others are still waiting
            ready = await asyncio.gather(*starts)
            for path in (listener.path for listener in listeners if listener.path):
                cleanup.callback((await relay.serve(path, [w.socket for w in workers])).close)
                cleanup.callback(path.unlink, missing_ok=True)
            tasks += [asyncio.create_task(worker.keep_running()) for worker in workers]
            announce(replace(ready[0], listeners=listeners))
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
        self,
        settings: Settings,
        folder: Path,
        listeners: tuple[Listener, ...],
        certificates: Certificates | None,
        number: int,
    ) -> None:
        self.socket = folder / f"{number}.sock"
        self._settings = settings
        self._folder = folder
        self._certificates = certificates
        self._listeners = tuple(listener for listener in listeners if not listener.path)
        if self._listeners != listeners:
            self._listeners += (Listener(path=self.socket),)
        self._process: BaseProcess | None = None

    async def start(self) -> Ready:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        ours, theirs = spawn.Pipe(duplex=False)
        pem = self._certificates.pem if self._certificates else None
        arguments = (self._settings, self._folder, self._listeners, pem, theirs)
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


def _run_worker(
    settings: Settings,
    folder: Path,
    listeners: tuple[Listener, ...],
    pem: Pem | None,
    report: Connection,
) -> None:
    configure_logs(settings.log_level)
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    group = WorkerGroup(folder, listeners, supervisor.sentinel, pem)
    try:
        run_worker(settings, report.send, group)
    except (Error, OSError) as error:
        with suppress(OSError):
            report.send(error.problems if isinstance(error, InvalidPolicy) else str(error))
        sys.exit(2)
