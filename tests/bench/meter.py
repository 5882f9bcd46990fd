"""Sends one pass of requests to a server, and measures what it cost."""

import asyncio
import statistics
import sys
import time
from contextlib import suppress
from itertools import chain

import psutil

from tests.bench import oracle

IN_FLIGHT = 32
BATCH = 100


class Contender:
    """A server under measurement. It has those of `check`, `unary`, `batch` and `tools` it can."""

    workload = None
    pid = None
    decides = True

    def processes(self):
        main = psutil.Process(self.pid)
        return [main, *main.children(recursive=True)]

    def database_processes(self):
        return []

    async def warm(self):
        """Fills whatever it keeps for the policy, so that no later pass pays for that."""
        some = {check.workspace: check for check in self.workload.every_address()}
        await run_pass(self, "check", list(some.values()), IN_FLIGHT)

    async def settle(self):
        """Waits for the work that a pass has left behind, which counts as part of it."""

    async def until_idle(self):
        """Waits for work in the background, which rolegate starts within half a second."""
        await asyncio.sleep(0.5)
        for _ in range(100):
            clock = CpuClock(self.processes)
            await asyncio.sleep(0.1)
            if clock.seconds() < 0.005:
                return

    def verdict(self, check):
        """The answer that it must give."""
        return oracle.verdict(self.workload, check)

    def megabytes(self):
        return sum(process.memory_info().rss for process in self.processes()) / 1e6


class CpuClock:
    """The CPU time that some processes have used since it was made, in all their threads."""

    def __init__(self, processes):
        self._processes = processes
        self._before = self._read()

    def seconds(self):
        return sum(now - self._before.get(pid, 0) for pid, now in self._read().items())

    def _read(self):
        times = {}
        for process in self._processes():
            with suppress(OSError, psutil.NoSuchProcess):
                times[process.pid] = _cpu_seconds(process)
        return times


def _cpu_seconds(process):
    if sys.platform == "linux":
        # clock_getcpuclockid(3), which Python lacks. psutil would count in ticks of 10 ms.
        return time.clock_gettime(~process.pid << 3 | 2)
    return sum(process.cpu_times()[:2])


async def run_pass(server, method, requests, in_flight, batch=None):
    """Figures for each request, with times in µs. Raises WrongAnswer."""
    send, calls = getattr(server, method), requests
    if batch:
        calls = [requests[at : at + batch] for at in range(0, len(requests), batch)]
    answers, waits, queue = [None] * len(calls), [], enumerate(calls)

    async def caller():
        for place, call in queue:
            sent = time.perf_counter()
            answers[place] = await send(call)
            waits.append(time.perf_counter() - sent)

    clocks = {"cpu": CpuClock(server.processes)}
    if server.database_processes():
        clocks["database_cpu"] = CpuClock(server.database_processes)
    client_started, started = time.process_time(), time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(in_flight)))
    elapsed, client = time.perf_counter() - started, time.process_time() - client_started
    await server.settle()
    seconds = {name: clock.seconds() for name, clock in clocks.items()}
    if server.pid is None:  # a library, whose work is all in the caller
        seconds["cpu"] = client
    else:
        seconds["client_cpu"] = client

    if server.decides:
        oracle.compare(server, requests, chain.from_iterable(answers) if batch else answers)
    figures = {name: spent / len(requests) * 1e6 for name, spent in seconds.items()}
    return figures | {"per_second": len(requests) / elapsed, "p50": statistics.median(waits) * 1e6}


async def milliseconds(server, check):
    """For one unary check."""
    return (await run_pass(server, "unary", [check], 1))["p50"] / 1000


async def timed(call):
    """The milliseconds that an awaitable takes, and its result."""
    started = time.perf_counter()
    result = await call
    return (time.perf_counter() - started) * 1000, result
