"""Times one party's requests while another floods, against the same requests in quiet.

The flood runs in a process of its own, so that its client delays nothing that is timed. Quiet and
flooded phases alternate, so that both meet the same noise.
"""

import asyncio
import multiprocessing
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import uvloop

from tests.bench.meter import CpuClock

WITHIN = 2  # the most that a flood may multiply a median by
SECONDS = 6.0  # of a flooded phase, which has to span the flooder's longest rest
_GIVE_UP_AFTER = 20  # seconds for one timed request
_BUILD_UP = 0.75  # seconds of flood before anything is timed


class Flood(NamedTuple):
    """`await run(count, *arguments)` goes on until it is cancelled, and must be picklable.

    It calls `count()` for each answer, or `count(why)` for each failure.
    """

    name: str
    run: Callable[..., Awaitable[None]]
    arguments: tuple = ()


class Probe(NamedTuple):
    """`await send()` raises for a wrong answer. It may return the seconds that count."""

    name: str
    send: Callable[[], Awaitable[float | None]]
    pause: float  # seconds between two


@dataclass
class Outcome:
    flood: str
    waits: dict = field(default_factory=lambda: defaultdict(list))  # by probe, and if flooded
    failures: Counter = field(default_factory=Counter)  # of the probes, by cause
    answers: Counter = field(default_factory=Counter)  # to the flood, with "" for the good ones
    seconds: float = 0  # of flooding

    def median(self, probe, flooded):
        """In milliseconds."""
        return statistics.median(self.waits[probe, flooded] or [float("inf")]) * 1000

    def ratio(self, probe):
        return self.median(probe, True) / self.median(probe, False)

    def holds(self, probes):
        return not self.failures and all(self.ratio(probe) <= WITHIN for probe in probes)


async def repeat(count, send, in_flight):
    """Floods with that many `send()` at a time."""

    async def sender():
        while True:
            try:
                await send()
                count()
            except Exception as error:
                count(_cause(error))
                await asyncio.sleep(0.05)

    await asyncio.gather(*(sender() for _ in range(in_flight)))


async def measure(flood, probes, *, rounds=1, seconds=SECONDS, processes=list):
    """Returns the Outcome. A quiet phase begins once `processes()` have finished with the flood."""
    outcome, context = Outcome(flood.name), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    flooder = context.Process(target=_flooder, args=(flood, theirs), daemon=True)
    flooder.start()
    theirs.close()
    try:
        await asyncio.to_thread(ours.recv)
        for _ in range(rounds):
            await _until_idle(processes)
            await _phase(outcome, probes, seconds / 2, flooded=False)
            ours.send("start")
            # The probes go on meanwhile, as a party that is about does not fall silent.
            building = Outcome(flood.name, failures=outcome.failures)
            await _phase(building, probes, _BUILD_UP, flooded=True)
            ours.send("count")
            await _phase(outcome, probes, seconds, flooded=True)
            ours.send("stop")
            answers, elapsed = await asyncio.to_thread(ours.recv)
            outcome.answers += answers
            outcome.seconds += elapsed
    finally:
        flooder.kill()
        flooder.join()
        ours.close()
    return outcome


def table(outcomes, probes):
    """Returns Markdown, with each probe's medians in milliseconds, and then any failures."""
    head = ["Flood", "Its answers a second", "Others' failures"]
    head += [f"{probe.capitalize()}: quiet, flooded (ms)" for probe in probes]
    rows, notes = [head, ["---"] * len(head)], []
    for each in outcomes:
        row = [each.flood, f"{each.answers[''] / each.seconds:,.0f}", each.failures.total()]
        for probe in probes:
            medians = f"{each.median(probe, False):.1f}, {each.median(probe, True):.1f}"
            row.append(f"{medians} ({each.ratio(probe):.1f} times)")
        rows.append(row)
        for whose, causes in ("others", each.failures), ("the flooder", each.answers):
            notes += [f"- {each.flood}, {whose}: {n} of {why}" for why, n in causes.items() if why]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([*lines, "", *notes])


async def _phase(outcome, probes, seconds, *, flooded):
    end = time.monotonic() + seconds

    async def keep_sending(probe):
        while time.monotonic() < end:
            started = time.perf_counter()
            try:
                async with asyncio.timeout(_GIVE_UP_AFTER):
                    took = await probe.send()
                outcome.waits[probe.name, flooded].append(took or time.perf_counter() - started)
            except Exception as error:
                outcome.failures[f"{probe.name}: {_cause(error)}"] += 1
            await asyncio.sleep(probe.pause)

    await asyncio.gather(*map(keep_sending, probes))


async def _until_idle(processes):
    for _ in range(50):
        clock = CpuClock(processes)
        await asyncio.sleep(0.1)
        if clock.seconds() < 0.01:
            return


def _flooder(flood, pipe):
    async def obey():
        answers = Counter()
        pipe.send("ready")
        while await asyncio.to_thread(pipe.recv):
            run = flood.run(lambda why="": answers.update([why]), *flood.arguments)
            task = asyncio.create_task(run)
            await asyncio.to_thread(pipe.recv)
            answers[""], started = 0, time.monotonic()
            await asyncio.to_thread(pipe.recv)
            counted = answers.copy(), time.monotonic() - started
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            answers.clear()
            pipe.send(counted)

    uvloop.run(obey())


def _cause(error):
    return f"{type(error).__name__} {error}"[:120].strip()
