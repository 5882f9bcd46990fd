"""`rolegate console`."""

import re
import signal
from contextlib import contextmanager

import httpx2
import pytest

from tests.console.support import Person
from tests.mcp.support import status_of_oversized_header
from tests.support.forked import Forked
from tests.support.processes import ADMIN_TOKEN, clean_env, eventually, rolegate
from tests.support.rpc import call

pytestmark = pytest.mark.anyio


@contextmanager
def console(server, log, *flags):
    """Gives its link."""
    env = clean_env(ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN, ROLEGATE_LISTEN=server.address)
    process = Forked(["console", "--server", server.address, *flags], env, log)
    try:
        yield eventually(lambda: re.search(r"http://\S+\n", log.read_text()), 60)[0].strip()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()


def browser():
    person = Person(None, None)
    person.http = httpx2.AsyncClient(follow_redirects=True, timeout=60, trust_env=False)
    return person


async def test_the_link_works_once_and_opens_every_workspace(tenants_service, rpc, tmp_path):
    with console(tenants_service, tmp_path / "log") as link:
        operator, other = browser(), browser()
        assert (await other.get(link[:-1])).status == 403
        assert (await other.http.get(link, headers={"Host": "rebound.example"})).status_code == 421
        start = await operator.get(link)
        assert "acme 6 members" in start.text
        inside = start.response.url
        for url in (link, inside, f"{inside}/members?workspace=acme"):
            page = await other.get(url)
            assert (page.status, "works once" in page.text) == (403, True)
        assert inside.path not in (await other.get(link)).response.text
        # So that no other server on this machine is sent it.
        [session] = [c for c in operator.http.cookies.jar if c.name == "rolegate_console"]
        assert session.path == inside.path

        assert (await operator.get(f"{inside}/members?workspace=acmee")).status == 404
        olga = await operator.get(f"{inside}/member?workspace=acme&user=olga")
        assert "no permanent owner" in (await olga.press("Remove from this team")).text
        mina = await (await start.follow("globex")).follow("mina")
        await (await mina.press("Review roles", role="Owner")).press("Save")
        [entry] = call(rpc, "ListHistory").entries
        assert (entry.caller, bool(entry.actor), entry.workspace) == ("admin", True, "globex")
        assert status_of_oversized_header(link) == 400


async def test_as_someone_it_reaches_no_further_than_they_do(tenants_service, rpc, tmp_path):
    with console(tenants_service, tmp_path / "log", "--as", "adam") as link:
        start = await browser().get(link)
        assert "globex" not in start.text
        assert (
            "Owner" not in (await (await start.follow("acme")).follow("Add people")).offered["role"]
        )


def test_it_stops_at_once_beyond_loopback_or_without_a_token(tenants_service, tmp_path):
    usual = ("console", "--server", tenants_service.address, "--state", tmp_path)
    done = rolegate(*usual, "--listen", "0.0.0.0:0", ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
    assert (done.returncode, "listens only on" in done.stderr) == (2, True)
    done = rolegate(*usual)
    assert (done.returncode, "wants a token" in done.stderr) == (2, True)
