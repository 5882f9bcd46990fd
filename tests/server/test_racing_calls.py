"""Limits and approvals in several processes with one database."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from tests.support import payments
from tests.support.authzen import HTTP, Pdp, tool_call
from tests.support.payments import LARGE, approve, ask, code, waiting
from tests.support.postgres import pgbouncer
from tests.support.services import apply


@pytest.fixture(params=["file", "direct", "pgbouncer"])  # so that --sample leaves none out
def url(request, tmp_path):
    if request.param == "file":
        yield f"sqlite:///{tmp_path}/rules.db"
        return
    postgres = request.getfixturevalue("postgres")
    with ExitStack() as running:
        url = postgres.new_database()
        if request.param == "pgbouncer":
            url = url.replace(str(postgres.port), str(running.enter_context(pgbouncer(postgres))))
        yield url


def test_racing_calls_get_no_more_than_their_due_even_after_a_restart(url, serve, tmp_path):
    flags = "--rules", "database", "--database", apply(url, payments.write(tmp_path / "policy"))
    servers = [serve(*flags) for _ in range(2)]
    clients = [server.client() for server in servers]

    def race(times, *question):
        with ThreadPoolExecutor(times) as threads:
            return [*threads.map(lambda n: ask(clients[n % 2], *question), range(times))]

    assert Counter(map(code, race(80, "bulk"))) == {"allowed": 20, "rate_limited": 60}

    (id_,) = {answer.refusal.approval_id for answer in race(20, "refund", LARGE)}
    approve(clients[0], id_)
    assert Counter(map(code, race(20, "refund", LARGE))) == {"allowed": 1, "approval_required": 19}
    (again,) = waiting(clients[1])

    for server in servers:
        server.kill()
    client = serve(*flags).client()
    assert code(ask(client, "bulk")) == "rate_limited"
    assert ask(client, "refund", LARGE).refusal.approval_id == again.id != id_


@pytest.mark.anyio
async def test_every_way_in_shares_the_counts_and_the_approvals(serve, tmp_path):
    folder, url, mina = payments.write(tmp_path / "p"), f"sqlite:///{tmp_path}/db", Caller("mina")
    server = serve(*HTTP, "--policies", folder, "--database", url)
    async with server.async_client() as stream:
        with Engine(folder, database=url) as engine, Pdp(server) as authzen:

            async def each_way(tool):
                return [
                    (await stream.check(mina, "acme", tool, LARGE)).allowed,
                    engine.check(mina, "acme", tool, LARGE | {"amount": Decimal("500.0")}).allowed,
                    authzen.verdict(tool_call("mina", tool, LARGE)) == "allowed",
                ]

            assert await each_way("mail") + await each_way("mail") == [True] * 3 + [False] * 3
            assert await each_way("refund") == [False] * 3
            (asked,) = waiting(engine)
            approve(engine, asked.id)
            assert await each_way("refund") == [True, False, False]
