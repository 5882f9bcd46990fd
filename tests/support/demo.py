"""`rolegate demo` as a process, and an MCP client that signs in to it."""

import re
import signal
import subprocess
from contextlib import asynccontextmanager

import anyio
from mcp import Client
from mcp.client.oauth import BrowserAuth
from playwright.async_api import expect

from tests.cli.in_process import run
from tests.support.processes import ROLEGATE, clean_env, eventually


class Demo:
    def __init__(self, home):
        self.state, self.log = home / "state", home / "demo.log"
        self.url = "http://127.0.0.1:0"

    def launch(self, **variables):
        command = ["demo", "--listen", self.url.removeprefix("http://"), "--state", self.state]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*ROLEGATE, *command], env=clean_env(**variables), stdout=log, stderr=log
            )

    def start(self, **variables):
        self.launch(**variables)

        def printed():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"MCP URL +(\S+)/mcp\n +Connected apps +(\S+)\n", self.log.read_text())

        self.url, self.apps_url = eventually(printed, 60).groups()
        self.mcp_url = f"{self.url}/mcp"

    def ask(self, *command):
        """Runs a command against the demo's service."""
        address = re.search(r"--server (\S+)", self.log.read_text())[1]
        return run(*command, "--server", address, "--state", self.state / "demo")

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()


async def back_at_the_app(page):
    await expect(page.get_by_text("You can close this tab")).to_be_visible()


@asynccontextmanager
async def connected(demo, page, name, decide, **settings):
    """A client whose person, in the browser, does `decide`. It yields its tokens' keeper too."""
    opened = anyio.Event()

    async def open_url(url):
        assert not opened.is_set(), "the client was sent to consent again"
        opened.set()
        await page.goto(url)
        await decide()

    auth = BrowserAuth(name, open_url=open_url)
    async with Client(demo.mcp_url, auth=auth, **settings) as client:
        await back_at_the_app(page)
        yield client, auth.for_server(demo.mcp_url)
