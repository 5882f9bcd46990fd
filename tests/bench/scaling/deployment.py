"""One company's database, service and pages, and the ways to time a request to them."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from itertools import cycle
from threading import Event

import httpx2
import psutil

from rolegate.store.sql.database import Database
from tests.bench.http_client import Connection
from tests.bench.meter import CpuClock
from tests.bench.oracle import expect
from tests.bench.programs import running
from tests.bench.scaling.company import EDITED, OWNER, WIDE, WORKSPACE
from tests.bench.scaling.site import CHECK
from tests.support.authzen import HTTP, Pdp
from tests.support.postgres import binaries, free_port
from tests.support.processes import ADMIN_TOKEN, Server
from tests.support.rpc import call
from tests.support.scim import Provider
from tests.support.services import sql

TIMEOUT = 20


def database_of(company, home, postgres, keep):
    """Returns the URL of a new database. With a folder to `keep` it in, it is built only once."""
    file = home / "rolegate.db"
    url = postgres.new_database() if postgres else f"sqlite:///{file}"
    kept = keep and keep / f"{company.size}.{'sql' if postgres else 'db'}"
    if not (kept and kept.exists()):
        company.build(url, home / "policies")
        if kept:
            keep.mkdir(parents=True, exist_ok=True)
            if postgres:
                subprocess.run([binaries() / "pg_dump", "-f", kept, url], check=True)
            else:
                shutil.copy(file, kept)
    elif postgres:
        subprocess.run([binaries() / "psql", "-qf", kept, url], check=True, capture_output=True)
    else:
        shutil.copy(kept, file)
    with Database(url) as database:
        database.migrate()
    return url


class Deployment(ExitStack):
    """Every connection is kept alive, as a browser's or a client library's is."""

    def __init__(self, company, home, url, postgres):
        super().__init__()
        self.company, self._home, self._url, self._postgres = company, home, url, postgres
        self._roles = cycle(["Member", "Viewer"])

    def start(self):
        flags = "--database", self._url, "--rules", "database", "--decision-log", "database"
        server = self._server = Server(self._home / "service", *flags, *HTTP, forked=False)
        self.enter_context(server)
        self._client, self._checker = (server.client(timeout=TIMEOUT) for _ in range(2))
        self._port = free_port()
        command = [sys.executable, "-m", "tests.bench.scaling.site", server.address, self._port]
        self._site = self.enter_context(running([*map(str, command)], self._port, self._home))
        self.origin = f"http://127.0.0.1:{self._port}"
        settings = {"base_url": self.origin, "timeout": TIMEOUT, "trust_env": False}
        self.browsers = {
            user: self.enter_context(httpx2.Client(cookies={"user": user}, **settings))
            for user in (OWNER, WIDE)
        }
        token = self.call("CreateScimToken", workspace=WORKSPACE, user_id_attribute="userName")
        self.scim = self.enter_context(closing(Provider(server, token.secret)))
        self.pdp = self.enter_context(
            Pdp(server, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})
        )
        self._threads = self.enter_context(ThreadPoolExecutor(1))

        # The period in which grants were added one at a time.
        first = self.call("ListHistory", workspace=WORKSPACE, user=self.company.granted_later[0])
        self.period = first.entries[0].time.ToDatetime(UTC), datetime.now(UTC)
        self._make_decisions()
        if self._postgres:
            sql(self._url, "ANALYZE")
        return self

    def call(self, method, /, **fields):
        return call(self._client, method, **fields)

    def change(self):
        """Changes one person's role, which outdates whatever was kept for the last revision."""
        self.call("SetMember", workspace=WORKSPACE, user=EDITED, roles=[next(self._roles)])

    def timed(self, send):
        """Returns the answer, the wait in ms, and the ms of CPU that the servers used."""
        processes = [psutil.Process(self._server.process.pid), psutil.Process(self._site)]
        processes += self._server.workers() + (self._postgres.processes() if self._postgres else [])
        clock, started = CpuClock(lambda: processes), time.perf_counter()
        answer = send()
        return answer, (time.perf_counter() - started) * 1000, clock.seconds() * 1000

    def slowest_check(self, send, through_site):
        """Returns the answer, and the longest wait in ms of the checks that were made meanwhile."""
        started, done = Event(), Event()

        def keep_checking():
            slowest = 0
            with self._checks(through_site) as check:
                expect(check(), True)
                started.set()
                while not (slowest and done.is_set()):
                    sent = time.perf_counter()
                    expect(check(), True)
                    slowest = max(slowest, time.perf_counter() - sent)
            return slowest * 1000

        checking = self._threads.submit(keep_checking)
        checking.add_done_callback(lambda _: started.set())
        started.wait()
        try:
            answer = send()
        finally:
            done.set()
        return answer, checking.result()

    @contextmanager
    def _checks(self, through_site):
        if through_site:
            with closing(Connection(self._port)) as connection:
                yield lambda: connection.post("/check", None)
        else:
            yield lambda: self._checker.call(self._checker.policy.CheckInvoke, CHECK).allowed

    def _make_decisions(self):
        """Has each person refused once."""
        people = self.company.people
        for start in range(0, len(people), 1000):
            callers = ({"user": user} for user in people[start : start + 1000])
            checks = [{"caller": one, "workspace": WORKSPACE, "tool": "pay"} for one in callers]
            self.call("BatchCheckInvoke", checks=checks)
            self.call("ListDecisions", workspace=WORKSPACE, page_size=1)  # it waits for the log
