"""Starts everything, warms it up, and then gives each trial one pass in every round."""

import gc
import os
import platform
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version

from tests.bench import report
from tests.bench.gateway import relays
from tests.bench.gateway.passes import LARGE, SMALL, UNICODE, calls, lists, refused
from tests.bench.gateway.relays import BRIDGES, FORBIDDEN, WITH_PATH
from tests.bench.gateway.server import NEW, OLD
from tests.bench.oracle import WrongAnswer
from tests.bench.programs import NotInstalled


@dataclass(frozen=True)
class Size:
    rounds: int
    calls: int  # small ones in a pass; there are a fifth as many large ones
    warm_up: int  # small calls for Node's compiler, whose gains end at about 10,000
    servers: int  # behind the gateway that is asked for lists
    tools: int  # of each of those
    people: int  # with each role, whose first lists are timed


SIZES = {
    "full": Size(rounds=7, calls=400, warm_up=12_000, servers=20, tools=50, people=3),
    "quick": Size(rounds=3, calls=200, warm_up=12_000, servers=20, tools=50, people=1),
    "tiny": Size(rounds=1, calls=10, warm_up=10, servers=3, tools=10, people=1),
}
SEVERAL = 16  # calls in flight
LOADS = [(SMALL, 1), (SMALL, SEVERAL), (LARGE, 1), (LARGE, SEVERAL), (UNICODE, 1)]
TOOLS = 10  # of the server that is called
GATEWAY, LISTING = "gateway", "listing"
WAYS = {
    "path": "With a bound path argument",
    "url": "To a server at a URL",
    LISTING: "By a key, on the gateway of the next table",
    "tenth0": "By a key, on a gateway with sign-in",
    "app": "By an app's token, on the same",
}
ROLES = {"all": "All tools", "tenth": "A tenth"}


def key(*parts):
    """Returns the name of a trial."""
    return " | ".join(map(str, parts))


def say(words):
    print(words, file=sys.stderr, flush=True)


class Run:
    def __init__(self, lab, size):
        self._lab = lab
        self._size = size
        self._relays = {}
        self._trials = {}
        self._taken = defaultdict(list)
        self._not_run = {}

    async def measure(self):
        """Returns the results, ready for JSON. Raises WrongAnswer."""
        load = os.getloadavg()[0]
        await self._prepare_calls()
        await self._prepare_sign_in()
        await self._prepare_lists()
        await self._prepare_stdio()
        gc.collect()
        gc.freeze()
        for number in range(self._size.rounds):
            say(f"round {number + 1} of {self._size.rounds}")
            for name in reversed(self._trials) if number % 2 else self._trials:
                self._taken[name].append(await self._trials[name]())
        versions = {"Python": platform.python_version(), "rolegate": version("rolegate")}
        bridges = [name for name in BRIDGES if name in self._relays]
        return {
            "machine": report.machine(),
            "load_before": load,
            "versions": versions | {BRIDGES[n].title: self._relays[n].version for n in bridges},
            "size": asdict(self._size),
            "not_run": self._not_run,
            "megabytes": {name: relay.megabytes() for name, relay in self._relays.items()},
            "samples": self._taken,
        }

    def _calls(self, relay, client, size=SMALL, in_flight=1, **more):
        count = self._size.calls if size == SMALL else self._size.calls // 5
        return partial(calls, relay, client, count, size, in_flight, **more)

    async def _add(self, name, trial):
        await trial()
        self._trials[name] = trial

    async def _prepare_calls(self):
        start, home = self._lab.enter_context, self._lab.home
        servers = {"s0": None, "s1": start(relays.at_url(home(), TOOLS))}
        gateway = self._relays[GATEWAY] = start(relays.gateway(home(), servers, TOOLS))
        for name, bridge in BRIDGES.items():
            try:
                self._relays[name] = start(relays.bridge(name, home(), TOOLS))
            except NotInstalled as reason:
                self._not_run[bridge.title] = str(reason)

        clients = {}
        for name, relay in self._relays.items():
            say(f"warming up: {name}")
            for revision in BRIDGES[name].revisions if name in BRIDGES else (OLD, NEW):
                clients[revision, name] = await relay.client(revision)
                await self._warm_up(name, clients[revision, name])
        await _show_refusals(gateway, "tenth0")

        # Those that are compared follow each other, so that they meet the same noise.
        for size, in_flight in LOADS:
            for (revision, name), client in clients.items():
                trial = self._calls(self._relays[name], client, size, in_flight)
                self._trials[key(revision, size, in_flight, name)] = trial
        client = clients[OLD, GATEWAY]
        bound = {"tool": gateway.name(WITH_PATH), "path": "/srv/share/plans/2027.txt"}
        await self._add("path", self._calls(gateway, client, **bound))
        await self._add("url", self._calls(gateway, client, tool=gateway.name("tool0", "s1")))

    async def _warm_up(self, name, client):
        relay, has_compiler = self._relays[name], name in ("supergateway", "npm")
        count = self._size.warm_up if has_compiler else self._size.calls
        # Every kind comes first, since Node drops its compiled code when it meets a new one.
        for size, in_flight in LOADS:
            await self._calls(relay, client, size, in_flight)()
        await calls(relay, client, count, SMALL, SEVERAL)

    async def _prepare_sign_in(self):
        starting = relays.gateway_with_sign_in(self._lab.home(), TOOLS)
        try:
            gateway = await self._lab.enter_async_context(starting)
        except NotInstalled as reason:
            self._not_run["sign-in"] = str(reason)
            return
        await _show_refusals(gateway, "app")
        for caller in ("tenth0", "app"):
            await self._add(caller, self._calls(gateway, await gateway.client(OLD, caller)))

    async def _prepare_lists(self):
        say("timing first lists")
        size = self._size
        servers = dict.fromkeys(f"s{number}" for number in range(size.servers))
        starting = relays.gateway(self._lab.home(), servers, size.tools, size.people + 1)
        gateway = self._relays[LISTING] = self._lab.enter_context(starting)
        await gateway.until_idle()
        for role, step in zip(ROLES, (1, 10), strict=True):
            tools = [f"tool{number}" for number in range(0, size.tools, step)]
            names = {gateway.name(tool, server) for server in servers for tool in tools}
            if role == "all":
                client = await gateway.client(OLD, f"all{size.people}")
                self._taken[key("start", role)].append(await lists(gateway, client, 1, names))
            for person in range(size.people):
                client = await gateway.client(OLD, f"{role}{person}")
                self._taken[key("first", role)].append(await lists(gateway, client, 1, names))
            later = partial(lists, gateway, client, max(size.calls // 40, 1), names)
            await self._add(key("later", role), later)
        await self._add(LISTING, self._calls(gateway, await gateway.client(OLD, "all0")))

    async def _prepare_stdio(self):
        for proxied in (False, True):
            starting = relays.on_stdio(self._lab.home(), TOOLS, OLD, proxied)
            relay, client = await self._lab.enter_async_context(starting)
            if proxied:
                self._relays["proxy"] = relay
                await refused(relay, client, "missing_permission", FORBIDDEN)
            for size in (SMALL, LARGE):
                await self._add(key("stdio", size, proxied), self._calls(relay, client, size))


async def _show_refusals(gateway, caller):
    """Only allowed calls are timed, so this shows that the same gateway does check them."""
    for revision in (OLD, NEW):
        client = await gateway.client(revision, caller)
        await refused(gateway, client, "missing_permission", FORBIDDEN)
        await refused(gateway, client, "object_not_granted", WITH_PATH, path="/srv/private")
        try:
            await gateway.client(revision, "rgk_unknown")
        except WrongAnswer as answer:
            if "401" not in str(answer):
                raise
        else:
            raise WrongAnswer("the gateway accepted an unknown key")
