"""`rolegate demo`, with the official MCP client and Chromium."""

import asyncio
import re
import socket
from urllib.parse import urlencode

import httpx2
import pytest
from mcp.client.oauth import AuthorizationFailedError, BrowserAuth, OAuthError
from playwright.async_api import expect

from tests.mcp.oauth.support import button
from tests.mcp.support import MAIL, move, refusal, status_of_oversized_header, text, tool_names
from tests.support.demo import Demo, back_at_the_app, connected
from tests.support.oauth import CALLBACK, CHALLENGE
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import rolegate

pytestmark = pytest.mark.anyio


def running(home):
    demo = Demo(home)
    try:
        demo.start()
        yield demo
    finally:
        demo.stop()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    yield from running(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def unused_demo(tmp_path):
    """One without the mail and the apps that other tests leave."""
    yield from running(tmp_path)


async def test_read_only_then_in_full_then_removed(unused_demo, page):
    demo = unused_demo

    async def read_only():
        await expect(page.get_by_text("This is a demo")).to_be_visible()
        await button(page, "mina").click()
        await expect(page.locator("dl")).to_contain_text(
            re.compile(r"Reader\s+Self-declared.*127\.0\.0\.1:\d+", re.S)
        )
        await page.get_by_label("Read only").check()
        await expect(page.locator("code:visible", has_text="listThreads")).to_have_count(1)
        await expect(page.locator("code:visible", has_text="sendEmail")).to_have_count(0)
        await button(page, "Allow").click()

    async def in_full_by_keyboard():
        await expect(button(page, "Allow")).to_be_visible()
        # Past the banner's two links and the two mailboxes; up from "Read only"; on to Allow.
        for key in [*["Tab"] * 5, "ArrowUp", "Tab"]:
            await page.keyboard.press(key)
        await expect(button(page, "Allow")).to_be_focused()
        await page.keyboard.press("Enter")

    async with (
        connected(demo, page, "Reader", read_only, mode="legacy") as (reader, readers_auth),
        connected(demo, page, "Sender", in_full_by_keyboard) as (sender, senders_auth),
        httpx2.AsyncClient(base_url=demo.url, timeout=60) as http,
    ):
        listed = await tool_names(reader)
        assert "listThreads" in listed
        assert "sendEmail" not in listed
        assert refusal(await reader.call_tool("sendEmail", MAIL))["code"] == "missing_scope"
        assert not (await sender.call_tool("sendEmail", MAIL)).is_error
        threads = await reader.call_tool("listThreads", {"mailbox": MAIL["from"]})
        assert [thread["subject"] for thread in threads.structured_content["result"]] == ["Hi"]

        await readers_auth.refresh()
        bearer = {"Authorization": f"Bearer {await readers_auth.get_access_token()}"}
        await page.goto(demo.apps_url)
        card = page.get_by_role("region", name="Reader")
        await expect(card).to_contain_text("2 access tokens, 1 refresh token")
        await button(card, "Remove").click()
        await button(page, "Yes, remove it").click()
        await expect(page.get_by_role("status")).to_contain_text("Reader is removed")
        await expect(page.get_by_role("heading", level=2)).to_have_text(["Sender"])
        assert (await http.post("/mcp", headers=bearer)).status_code == 401
        with pytest.raises(OAuthError, match="invalid_grant"):
            await readers_auth.refresh()
        assert not (await sender.call_tool("sendEmail", MAIL)).is_error

        await page.get_by_text("Narrow what it may do").click()
        await page.get_by_label("Only what I choose").check()
        await page.get_by_role("checkbox", name=re.compile("^Send email")).uncheck()
        await button(page, "Save").click()
        await expect(page.get_by_role("status")).to_contain_text("Saved")
        assert refusal(await sender.call_tool("sendEmail", MAIL))["code"] == "missing_scope"

        assert demo.stop() == 0  # with the first client's stream still open
        assert "Traceback" not in demo.log.read_text()
        demo.start()
        await senders_auth.refresh()
        assert {"listThreads", "sendEmail"} & set(await tool_names(sender)) == {"listThreads"}


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_minas_calls_run_only_where_she_says_and_as_her_role_is_there(demo, page, mode):
    async def both_mailboxes():
        await button(page, "mina").click()
        await page.get_by_role("checkbox", name="globex").check()
        await page.get_by_label("Everything my role allows").check()
        await button(page, "Allow").click()

    def make_her(role):
        assert demo.ask("members", "set", "mina", "acme", role, "--as", "olga").code == 0

    in_acme = MAIL | {"activeConnection": "acme"}
    async with connected(demo, page, f"Mover {mode}", both_mailboxes, mode=mode) as (agent, _):
        assert refusal(await agent.call_tool("sendEmail", MAIL))["code"] == "no_workspace"
        assert not (await agent.call_tool("sendEmail", in_acme)).is_error

        in_globex = await move(agent, "globex")
        assert text(await agent.call_tool("sendEmail", MAIL | in_globex)) == VIEWER_REFUSAL
        forgotten = refusal(await agent.call_tool("sendEmail", MAIL))
        assert forgotten["code"] == ("missing_permission" if mode == "legacy" else "no_workspace")

        await asyncio.to_thread(make_her, "Viewer")
        try:
            assert text(await agent.call_tool("sendEmail", in_acme)) == VIEWER_REFUSAL
        finally:
            await asyncio.to_thread(make_her, "Member")


async def test_denying_leaves_no_approval_or_token(demo, page):
    async def deny(url):
        await page.goto(url)
        await button(page, "vera").click()
        await button(page, "Deny").click()

    auth = BrowserAuth("Unwanted", open_url=deny).for_server(demo.mcp_url)
    with pytest.raises(AuthorizationFailedError, match="access_denied"):
        await auth.authorize()
    assert await auth.get_tokens() is None
    await back_at_the_app(page)
    await page.goto(demo.apps_url)
    await expect(page.get_by_text("No apps are connected")).to_be_visible()


async def test_name_stays_text_on_a_phone_and_nothing_else_loads(demo, page):
    name = '<img src=x onerror="alert(1)">{{ 7*7 }}'.ljust(100, "W")
    loaded, complaints = [], []
    page.on("request", lambda request: loaded.append(request.resource_type))
    page.on("console", lambda message: complaints.append(message.text))

    async def fits():
        await expect(page.locator(".name")).to_have_text(name)
        assert await page.evaluate("document.documentElement.scrollWidth") == 320

    async def allow():
        await button(page, "olga").click()
        await page.get_by_label("Only what I choose").check()
        await fits()
        await page.get_by_label("Read only").check()
        assert (set(loaded), complaints) == ({"document"}, [])
        await button(page, "Allow").click()

    async with connected(demo, page, name, allow):
        await page.goto(demo.apps_url)
        await page.get_by_text("Narrow what it may do").click()
        await fits()


async def test_browser_will_not_show_consent_in_a_frame(demo, page):
    metadata = {"client_name": "Framed", "redirect_uris": [CALLBACK]}
    app = await (await page.request.post(f"{demo.url}/register", data=metadata)).json()
    asks = {"client_id": app["client_id"], "response_type": "code", "code_challenge": CHALLENGE}
    await page.goto(f"{demo.url}/authorize?{urlencode(asks)}")
    await button(page, "theo").click()
    await expect(button(page, "Allow")).to_be_visible()
    consent = page.url
    await page.goto(f"{demo.url}/a-page-with-no-policy")
    async with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
        await page.set_content(f'<iframe src="{consent}"></iframe>')
    await expect(button(page.frame_locator("iframe"), "Allow")).to_have_count(0)


async def test_sign_in_serves_only_its_own_site(demo):
    async with httpx2.AsyncClient(base_url=demo.url, timeout=60) as http:
        assert demo.mcp_url in (await http.get("/")).text
        for user, headers, status in [
            ("mina", {"Host": "rebound.example"}, 421),
            ("mina", {"Origin": "https://other.example"}, 403),
            ("nobody", {}, 403),
        ]:
            answer = await http.post("/sign-in", data={"user": user}, headers=headers)
            assert (answer.status_code, dict(answer.cookies)) == (status, {})
        away = {"next": f"{demo.url}@other.example/"}
        answer = await http.post("/sign-in", params=away, data={"user": "mina"})
        assert answer.headers["location"] == demo.apps_url
    assert [path.name for path in demo.state.iterdir()] == ["demo"]


def test_an_oversized_header_is_refused(demo):
    assert status_of_oversized_header(demo.url) == 400


def test_demo_refuses_to_listen_beyond_loopback_or_on_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        for listen, why in (("0.0.0.0:0", "listens only on"), (busy, "already in use")):
            done = rolegate("demo", "--listen", listen, "--state", tmp_path)
            assert done.returncode == 2
            assert why in done.stderr
