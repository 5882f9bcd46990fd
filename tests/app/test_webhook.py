"""The webhook that announces waiting calls, against a receiver on loopback."""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue
from threading import Event, Thread

import pytest
import standardwebhooks

from rolegate.app import webhook
from rolegate.cli.proxy.flags import EmbedFlags
from rolegate.embedded import Engine, Webhook
from rolegate.gateway.connection import open_client
from rolegate.gateway.settings_file import SERVING, InvalidSettings, read_settings
from tests.cli.in_process import run
from tests.console import shop
from tests.support.processes import Server, eventually
from tests.support.recording_proxy import RecordingProxy

SECRET = "whsec_" + "c2VjcmV0" * 4
PATH = "/hooks/private-part"


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` and then with 200, whenever `answering` is set."""

    def __init__(self):
        self.posts, self.statuses, self.answering = Queue(), [], Event()
        self.answering.set()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{PATH}"

    def next(self):
        """Returns the next message, once its signature is verified."""
        headers, body = self.posts.get(timeout=30)
        message = standardwebhooks.Webhook(SECRET).verify(body, headers)
        assert headers["Webhook-Id"] == message["data"]["id"]
        return message


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"] or 0)), self.server
        server.posts.put((dict(self.headers), body))
        server.answering.wait()
        self.send_response(server.statuses.pop(0) if server.statuses else 200)
        self.send_header("Location", server.url)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(webhook, "_PAUSES", (0, 0, 0))
    with Receiver() as receiver:
        Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        yield receiver
        receiver.answering.set()
        receiver.shutdown()


@pytest.fixture
def engine(tmp_path, receiver):
    hook = Webhook(receiver.url, SECRET, "https://shop.example/admin/")
    with Engine(**shop.settings(tmp_path), webhook=hook) as engine:
        yield engine


def ask(engine, amount=250, caller="kim", **arguments):
    refusal = shop.refund(engine, caller, amount, **arguments).refusal
    assert refusal.code == "approval_required"
    return refusal.approval_id


def test_a_call_is_announced_once_and_without_its_arguments(engine, receiver):
    assert shop.refund(engine, amount=5).allowed
    first, again, other = (ask(engine, amount, note="Confidential") for amount in (250, 250, 251))
    message = receiver.next()
    assert (first, receiver.next()["data"]["id"]) == (again, other)
    link = f"https://shop.example/admin/approvals?workspace=acme#{first}"
    assert message["text"] == (
        f"A call of `refund` by `kim` in `acme` waits for approval. Its id is `{first}`. {link}"
    )
    assert message["type"] == "approval.requested"
    assert message["timestamp"] < message["data"].pop("expire_time")
    assert message["data"] == {
        "id": first,
        "workspace": "acme",
        "tool": "refund",
        "user": "kim",
        "app": "",
        "key_id": "",
        "approver_permissions": ["approve"],
        "url": link,
    }
    assert "Confidential" not in json.dumps(message)


def test_a_name_cannot_become_a_mention_a_link_or_markup(engine, receiver):
    user = "`<!channel> @here [a](https://evil.example) evil。example &lt;"
    engine.on_behalf_of(shop.Caller("olga"), "acme").set_member(user, ["Clerk"])
    ask(engine, caller=user)
    message = receiver.next()
    shown = re.search("by `(.*)` in `acme`", message["text"])[1]
    assert "channel" in shown and not re.search("[!-/:-@\\[-`{-~。]", shown)
    assert message["data"]["user"] == user


def test_a_receiver_that_hangs_delays_no_check_and_fills_only_the_queue(
    engine, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(webhook, "_MOST_QUEUED", 2)
    receiver.answering.clear()
    ids = [ask(engine, amount) for amount in (201, 202, 203)]
    eventually(lambda: "too many are queued" in caplog.text)
    assert ids[2] in caplog.text
    receiver.answering.set()
    assert [receiver.next()["data"]["id"] for _ in range(2)] == ids[:2]


@pytest.mark.parametrize(
    ("statuses", "is_lost"), [([503, 429, 200], False), ([500] * 4, True), ([302], True)]
)
def test_only_a_passing_failure_is_tried_again(engine, receiver, caplog, statuses, is_lost):
    receiver.statuses += statuses
    first, second = ask(engine, 201), ask(engine, 202)
    sent = [receiver.next()["data"]["id"] for _ in (*statuses, "the second")]
    assert sent == [first] * len(statuses) + [second]
    assert ("webhook not delivered" in caplog.text, PATH in caplog.text) == (is_lost, False)


def test_a_silent_receiver_is_given_up(engine, receiver, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "_TIMEOUT", 0.01)
    receiver.answering.clear()
    ask(engine)
    eventually(lambda: "TimeoutError" in caplog.text)
    assert "127.0.0.1" not in caplog.text


@pytest.mark.parametrize(
    ("url", "secret", "words"),
    [
        ("http://chat.example/private", SECRET, "use https"),
        ("file:///private", SECRET, "not an http or https URL"),
        ("https://me:private@chat.example/", SECRET, "no user name"),
        ("https://chat.example:private/", SECRET, "not an http or https URL"),
        ("https://chat.example/private\r\nX: y", SECRET, "not an http or https URL"),
        ("https://chat.example/", "private0", "24 or more bytes"),
        ("https://chat.example/", "private words, and plenty of them, are not base64", "base64"),
    ],
)
def test_a_wrong_setting_is_refused_without_showing_it(url, secret, words):
    with pytest.raises(ValueError, match=words) as raised:
        Webhook(url, secret)
    assert "private" not in str(raised.value) + repr(Webhook(f"https://a.example{PATH}", SECRET))


def test_serve_reads_it_from_files_that_no_tool_may_reach(tmp_path, receiver):
    (file := tmp_path / "hook").write_text(receiver.url + "\n")
    policies = shop.write(tmp_path / "policies")
    half = run("serve", "--policies", policies, ROLEGATE_WEBHOOK_URL_FILE=file)
    assert (half.code, "needs both" in half.err) == (2, True)

    variables = {"ROLEGATE_WEBHOOK_URL_FILE": file, "ROLEGATE_WEBHOOK_SECRET": SECRET}
    with (
        RecordingProxy() as proxy,
        Server(tmp_path / "home", "--policies", policies, **variables, **proxy.variables) as server,
    ):
        client = server.client()
        assert ask(client) == receiver.next()["data"]["id"]
        opened = (
            client.check(shop.Caller("olga"), "acme", "open", {"path": str(path)}).allowed
            for path in (file, tmp_path / "other")
        )
        assert list(opened) == [False, True]
    assert (PATH in server.log(), proxy.requests) == (False, [])


@pytest.mark.anyio
async def test_a_gateway_and_an_embedding_proxy_send_it(tmp_path, receiver, monkeypatch):
    shop.write(tmp_path / "policy")
    (tmp_path / "hook").write_text(receiver.url)
    (file := tmp_path / "gateway.toml").write_text(
        'policies = "policy"\nurl = "https://mcp.example"\n'
        'webhook_url = { file = "hook" }\nwebhook_secret = { env = "HOOK_SECRET" }\n'
        '[sign_in]\nissuer = "https://login.example"\nclient_id = "rolegate"\n'
    )
    assert read_settings(file, without=SERVING).webhook_url is None  # a command needs no secret
    monkeypatch.setenv("HOOK_SECRET", "short")
    with pytest.raises(InvalidSettings, match="24 or more bytes"):
        read_settings(file)
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    settings = read_settings(file)
    assert tmp_path / "hook" in settings.secret_files
    async with open_client(settings) as engine:
        await shop.refund(engine)
    assert receiver.next()["data"]["url"].startswith("https://mcp.example/admin/approvals?")

    monkeypatch.setenv("ROLEGATE_WEBHOOK_URL", receiver.url)
    monkeypatch.setenv("ROLEGATE_WEBHOOK_SECRET", SECRET)
    flags = EmbedFlags(tmp_path / "policy", settings.database)
    async with flags.engine(only_keys=False, audit_only=False) as engine:
        await shop.refund(engine, "lee")
    assert receiver.next()["data"]["user"] == "lee"
