"""The demo's tools, through an MCP client."""

import mailbox
import socket
from contextlib import asynccontextmanager

import pytest
from typer import Typer
from typer.testing import CliRunner

from rolegate.demo import mail_server
from rolegate.demo.__main__ import main
from rolegate.demo.mail import MailStore
from rolegate.embedded import AsyncEngine
from rolegate.store.shipped import SHIPPED
from tests.mcp.support import MAIL, NEW, connect, refusal, smtp_server, text, tool_names

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def gate():
    async with AsyncEngine(SHIPPED) as client:
        yield client


@pytest.fixture
def as_user(gate, tmp_path):
    @asynccontextmanager
    async def start(user, workspace="acme", port=None):
        smtp = ("127.0.0.1", port) if port else None
        settings = {"smtp": smtp, "user": user, "workspace": workspace, "log_level": None}
        async with connect(mail_server(gate, tmp_path, **settings), NEW) as client:
            yield client

    return start


async def answer(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, text(result)
    return result.structured_content.get("result", result.structured_content)


async def test_every_tool_is_in_the_shipped_catalog(as_user):
    async with as_user("olga") as client:
        named = {"whoAmI", "sendEmail", "sendWithTemplate", "createRule"}
        assert set(await tool_names(client)) > named
        assert "note" not in await answer(client, "whoAmI")


async def test_sent_mail_is_kept_in_a_maildir_and_found_again(as_user, tmp_path):
    async with as_user("olga") as olga:
        await answer(olga, "sendEmail", **MAIL | {"from": "Our Desk <Support@ACME.example>"})
        letter = {"template": "welcome", "values": {"name": "Zoë $name"}}
        await answer(olga, "sendWithTemplate", **letter, to=MAIL["to"], **{"from": MAIL["from"]})
        await answer(olga, "createRule", subject_contains="welcome", label="new")
        assert [rule["author"] for rule in await answer(olga, "listRules")] == ["olga"]
    async with as_user("vera") as vera:
        threads = await answer(vera, "listThreads", mailbox=MAIL["from"])
        assert [(t["subject"], t["labels"]) for t in threads] == [
            ("Welcome, Zoë $name", ["new"]),
            ("Hi", []),
        ]
        assert await answer(vera, "searchEmails", mailbox=MAIL["from"], query="ZOË") == threads[:1]
        assert (await answer(vera, "getThread", id=threads[1]["id"]))["body"] == "Hello\n"
    assert len(mailbox.Maildir(tmp_path / "acme")) == 2


async def test_a_thread_id_opens_no_other_mailbox_or_workspace(as_user):
    async with as_user("olga") as olga:
        sent = await answer(olga, "sendEmail", **MAIL | {"from": "olga@acme.example"})
    async with as_user("vera") as vera:
        assert await answer(vera, "listThreads", mailbox=MAIL["from"]) == []
        refused = await vera.call_tool("getThread", {"id": sent["id"]})
        assert refusal(refused)["code"] == "address_not_granted"
    async with as_user("adam", "globex") as adam:  # who may use every address there
        for id in (sent["id"], f"../../acme/new/{sent['id']}"):
            assert "no such thread" in text(await adam.call_tool("getThread", {"id": id}))


async def test_a_callers_text_never_becomes_a_header_or_a_recipient(as_user):
    async with smtp_server() as (port, received), as_user("mina", port=port) as mina:
        for change in (
            {"subject": "Hi\r\nBcc: eve@example.org"},
            {"subject": "=?utf-8?q?Hi=0D=0ABcc:_eve@example.org?="},
            {"to": ["ana@example.org, eve@example.org"]},
            {"to": ["ana@example.org>\r\nRCPT TO:<eve@example.org"]},
            {"to": ["nobody"]},
            {"to": []},
        ):
            assert (await mina.call_tool("sendEmail", MAIL | change)).is_error, change
        assert received == []
        odd = {"from": '"Olga, Owner" <support@acme.example>', "body": "a\r\n.\r\nQUIT\r\n"}
        await answer(mina, "sendEmail", **MAIL | odd, sender="olga@acme.example")
    [envelope] = received
    assert envelope.mail_from == MAIL["from"]
    assert [each.addr_spec for each in envelope.message["From"].addresses] == [MAIL["from"]]
    assert envelope.message.get_content() == odd["body"]


async def test_mail_that_the_relay_did_not_take_is_an_error_and_is_not_kept(as_user):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with as_user("mina", port=deaf.getsockname()[1]) as mina:
            assert "not sent" in text(await mina.call_tool("sendEmail", MAIL))
            assert await answer(mina, "listThreads", mailbox=MAIL["from"]) == []


async def test_a_recipient_whom_the_relay_rejected_is_named(as_user):
    async with smtp_server() as (port, received), as_user("mina", port=port) as mina:
        sent = await mina.call_tool("sendEmail", MAIL | {"to": [*MAIL["to"], "gone@example.org"]})
    assert text(sent).endswith("the mail was sent, but not to gone@example.org")
    assert [envelope.rcpt_tos for envelope in received] == [MAIL["to"]]


async def test_a_template_names_what_it_lacks(as_user):
    async with as_user("mina") as mina:
        assert (await answer(mina, "listTemplates"))[0]["name"] == "welcome"
        for template, words in (("welcome", "a value for 'name'"), ("other", "no such template")):
            letter = MAIL | {"template": template, "values": {}}
            assert words in text(await mina.call_tool("sendWithTemplate", letter))


def test_a_workspaces_name_never_leads_out_of_the_maildir(tmp_path):
    post = MailStore(tmp_path / "mail", None)
    for workspace in ("..", "../outside", "/", "Acme", "acme"):
        post.send(workspace, MAIL["from"], MAIL["to"], "Hi", "Hello")
    assert [path.name for path in tmp_path.iterdir()] == ["mail"]
    assert len(list(tmp_path.glob("mail/*/new/*"))) == 5


@pytest.mark.parametrize(
    "flags", ["", "--user mina --port 1", "--user mina --smtp nowhere", "--user a --smtp a:70000"]
)
def test_flags_that_cannot_work_are_usage_errors(flags):
    app = Typer()
    app.command()(main)
    assert CliRunner().invoke(app, flags.split()).exit_code == 2
