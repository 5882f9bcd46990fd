"""Callers that never let up, and judge each answer by the policies in force while it was asked."""

import asyncio
from collections import Counter
from random import Random

from grpc import StatusCode

from rolegate.client import Unavailable
from tests.bench import oracle

# These only end a soak that would go on for ever.
PATIENCE = 60
_MOST_CALLS = 50_000
_PAUSE = 0.05


class Load:
    def __init__(self, workload):
        self.seen = Counter()
        self._states = [workload]
        self._settled = 0  # the newest state whose edit is complete
        self._checks = [*workload.every_address(), *workload.checks(100)]
        self._affected = self._checks
        self._behind = set()
        self._caught_up = asyncio.Event()
        self._callers = []
        self._stopping = False

    @property
    def workload(self):
        return self._states[-1]

    def add(self, tasks, front, method):
        """A caller of one method of a `benchmarks.ours.Rolegate`."""
        self._callers.append(tasks.create_task(self._call(front, method, len(self._callers))))

    def stop(self):
        """Each caller ends once its call in flight has."""
        self._stopping = True

    async def edit(self, edited, save):
        """`save` blocks until the service's rules are those of the workload `edited`."""
        affected = [
            check
            for check in self._checks
            if oracle.verdict(self.workload, check) != oracle.verdict(edited, check)
        ]
        self._affected = affected or self._affected
        self._states.append(edited)
        await asyncio.to_thread(save)
        self._settled = len(self._states) - 1

    async def all_answered(self):
        """Until every caller has the answer to a call that it made after this one."""
        self._behind, self._caught_up = set(range(len(self._callers))), asyncio.Event()
        await asyncio.wait_for(self._caught_up.wait(), PATIENCE)

    async def _call(self, front, method, number):
        random = Random(f"{self.workload.seed} {number}")
        for _ in range(_MOST_CALLS):
            if self._stopping:
                return
            checks = [random.choice(self._affected), *random.sample(self._checks, 3)]
            oldest, behind = self._settled, self._behind
            try:
                answered = await _ask(front, method, checks)
            except Unavailable as error:
                assert error.code is not StatusCode.DEADLINE_EXCEEDED, f"{method} was left hanging"
                self.seen["failed"] += 1
            else:
                for request, answer in answered:
                    self._judge(request, answer, oldest)
                behind.discard(number)
                if not self._behind:
                    self._caught_up.set()
            # Or the callers would march in step, and starve a process that is starting.
            await asyncio.sleep(random.random() * _PAUSE)
        raise AssertionError("the soak did not end")

    def _judge(self, request, answer, oldest):
        states = self._states[oldest:]
        if isinstance(answer, list):
            answer, right = set(answer), [oracle.tools(state, request) for state in states]
            safe = any(answer <= tools for tools in right)
        else:
            right = [oracle.verdict(state, request) for state in states]
            safe = answer != "allowed"
            was_allowed = oldest and oracle.verdict(self._states[oldest - 1], request) == "allowed"
            self.seen["revoked" if was_allowed and safe else answer] += 1
        # A save in place that stalls shows an empty file, which may refuse but never allow.
        assert answer in right or (safe and len(states) > 1), (
            f"after edit {oldest}, {request} got {answer}, not any of {right}"
        )


async def _ask(front, method, checks):
    """Pairs of request and answer."""
    if method == "tools":
        return [(checks[0][:2], await front.tools(checks[0][:2]))]
    if method == "unary":
        return [(checks[0], await front.unary(checks[0]))]
    if method == "batch":
        return zip(checks, await front.batch(checks), strict=True)
    return [(checks[0], await front.check(checks[0]))]
