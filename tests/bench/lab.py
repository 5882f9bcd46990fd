"""The servers of one run. Each starts when it is first needed, and lives until the run ends."""

import shutil
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psycopg

from tests.bench.cerbos import cerbos
from tests.bench.credentials import store_tokens, use_tokens
from tests.bench.mcp_calls import mcp_server
from tests.bench.opa import opa
from tests.bench.ours import do_nothing, embedded, over_http, rolegate
from tests.bench.programs import NotInstalled
from tests.bench.rich import RichWorkload
from tests.bench.stock_casbin import stock_casbin
from tests.bench.workload import Workload
from tests.support.postgres import Postgres, binaries
from tests.support.services import apply


@dataclass(frozen=True)
class Scale:
    workspaces: int
    checks: int  # in a pass
    rounds: int
    crowd: int  # members of the one large workspace
    strangers: int  # calls with unknown names

    @property
    def novelties(self):
        """Calls with unknown groups, or with new objects."""
        return self.strangers // 5

    def size(self, name):
        """In workspaces."""
        sizes = {"small": max(self.workspaces // 100, 1), "large": self.workspaces * 10}
        return sizes.get(name.rpartition("-")[2], self.workspaces)


SCALES = {
    "full": Scale(workspaces=1000, checks=6000, rounds=11, crowd=5000, strangers=1_000_000),
    "quick": Scale(workspaces=100, checks=2000, rounds=3, crowd=500, strangers=100_000),
    "tiny": Scale(workspaces=5, checks=400, rounds=1, crowd=20, strangers=2000),
}

SERVERS = {
    "files": "rolegate, files",
    "sqlite": "rolegate, SQLite",
    "postgresql": "rolegate, PostgreSQL",
    "opa": "OPA",
    "opa-tuned": "OPA, tuned for speed",
    "cerbos": "Cerbos",
    "pycasbin": "stock pycasbin",
    "nothing": "grpcio doing nothing",
    "log": "rolegate, `--decision-log`",
    "metrics": "rolegate, `--metrics`",
    "token": "rolegate, a caller token",
    "unix": "rolegate, a Unix socket",
    "workers": "rolegate, `--workers 2`",
    "files-small": "rolegate, files",
    "files-large": "rolegate, files",
    "sqlite-large": "rolegate, SQLite",
    "postgresql-large": "rolegate, PostgreSQL",
    # These have the rich workload.
    "files-rich": "rolegate, files and SQLite",
    "postgresql-rich": "rolegate, PostgreSQL",
    "engine-rich": "rolegate, in process",
    "http-rich": "rolegate, over HTTP",
    "opa-rich": "OPA",
    "opa-tuned-rich": "OPA, tuned for speed",
    "nothing-rich": "grpcio doing nothing",
    "unguarded-rich": "The unguarded server",
    "protect-rich": "With `protect`, embedded",
    "proxy-rich": "Through the proxy",
    # These are commands.
    "help": "`rolegate --help`",
    "typer": '`python -c "import typer"`',
}


class Lab(AsyncExitStack):
    def __init__(self, scale, seed):
        super().__init__()
        self.scale = scale
        self.seed = seed
        self.databases = {}  # the URL, by server
        self.versions = {}
        self._home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rolegate-")))
        self._policies = {}
        self._servers = {}
        self._crowded = {}
        self._warm = set()
        self._requests = {}
        self._postgres = None

    def home(self):
        return Path(tempfile.mkdtemp(dir=self._home))

    def policy(self, workspaces, members=10):
        """A workload, and its policy folder."""
        if (workspaces, members) not in self._policies:
            workload = Workload(workspaces, members, self.seed)
            self._policies[workspaces, members] = workload, workload.write(self.home() / "policy")
        return self._policies[workspaces, members]

    @cached_property
    def rich(self):
        """The rich workload, and its policy folder."""
        workload = RichWorkload(self.scale.workspaces, self.seed)
        return workload, workload.write(self.home() / "policy")

    def fresh(self, workload, folder, *arguments, **settings):
        """A rolegate of the caller's own, with rules from files."""
        return rolegate(workload, self.home(), "--policies", folder, *arguments, **settings)

    async def server(self, name):
        """Raises NotInstalled."""
        if name not in self._servers:
            server = self._servers[name] = await self.enter_async_context(self.start(name))
            if hasattr(server, "version"):
                self.versions[SERVERS[name.partition("-")[0]]] = server.version
        return self._servers[name]

    async def warm_server(self, name):
        server = await self.server(name)
        if name not in self._warm:
            self._warm.add(name)
            await server.warm()
        return server

    async def start_round(self):
        await use_tokens([self._servers[name] for name in self._warm if name.endswith("-rich")])

    def requests(self, make, count, draw):
        """`make(count, draw)`, made once for all the servers."""
        if (key := (make, count, draw)) not in self._requests:
            self._requests[key] = make(count, draw)
        return self._requests[key]

    def start(self, name):
        """A server of the caller's own. Raises NotInstalled, here or on entering."""
        home, kind = self.home(), name.partition("-")[0]
        if name.endswith("-rich"):
            return self._start_rich(kind, home, tuned="tuned" in name)
        workload, _ = policy = self.policy(self.scale.size(name))
        match kind:
            case "files":
                return self.fresh(*policy)
            case "log":
                return self.fresh(*policy, "--decision-log", home / "decisions.jsonl")
            case "metrics":
                return self.fresh(*policy, "--metrics", "127.0.0.1:0")
            case "token":
                return self.fresh(*policy, token="front-end-token-for-benchmarks")
            case "unix":
                return self.fresh(*policy, listen=f"unix:{home}/socket")
            case "workers":
                return self.fresh(*policy, workers=2)
            case "sqlite" | "postgresql":
                server, self.databases[name] = self.on_sql(kind, *policy)
                return server
            case "pycasbin":
                return stock_casbin(*policy)
            case "opa":
                return opa(workload, home, tuned=name == "opa-tuned")
        return {"cerbos": cerbos, "nothing": do_nothing}[kind](workload, home)

    def _start_rich(self, kind, home, tuned):
        workload, folder = self.rich
        match kind:
            case "opa":
                return opa(workload, home, tuned)
            case "nothing":
                return do_nothing(workload, home)
            case "unguarded" | "protect" | "proxy":
                return mcp_server(workload, folder, kind)
            case "postgresql":
                return self.on_sql(kind, workload, folder)[0]
        url = f"sqlite:///{shutil.copy(self._tokens_file, home)}"
        if kind == "engine":
            return embedded(workload, folder, url)
        start = over_http if kind == "http" else rolegate
        return start(workload, home, "--policies", folder, "--database", url)

    @cached_property
    def _tokens_file(self):
        file = self.home() / "tokens.db"
        store_tokens(self.rich[0], f"sqlite:///{file}")
        return file

    async def crowded(self, kind):
        """A server that also has one very large workspace, and its database's URL."""
        if kind not in self._crowded:
            workload = Workload(self.scale.workspaces, seed=self.seed)
            workload.add_crowd(self.scale.crowd * 10)
            server, url = self.on_sql(kind, workload, workload.write(self.home() / "policy"))
            self._crowded[kind] = await self.enter_async_context(server), url
        return self._crowded[kind]

    def on_sql(self, store, workload, folder, *flags, **settings):
        """A rolegate of the caller's own with rules from a database, and that one's URL."""
        home, sqlite = self.home(), store == "sqlite"
        url = (
            apply(f"sqlite:///{home}/rules.db", folder)
            if sqlite
            else self._fill_postgres(workload, folder)
        )
        arguments = ("--rules", "database", "--database", url, *flags)
        postgres = None if sqlite else self._postgres
        return rolegate(workload, home, *arguments, postgres=postgres, **settings), url

    def _fill_postgres(self, workload, folder):
        if not binaries():
            raise NotInstalled("PostgreSQL's `initdb` is not on PATH")
        self._postgres = self._postgres or self.enter_context(Postgres())
        url = apply(self._postgres.new_database(), folder)
        if isinstance(workload, RichWorkload):
            store_tokens(workload, url)
        with psycopg.connect(url, autocommit=True) as connection:
            # Left to autovacuum, this would happen during some pass, and be charged to it.
            connection.execute("VACUUM ANALYZE")
            self.versions["PostgreSQL"] = connection.info.parameter_status(
                "server_version"
            ).split()[0]
        return url
