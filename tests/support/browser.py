"""Launches Chromium, which can reach only loopback."""

from contextlib import asynccontextmanager
from shutil import which

from playwright.async_api import async_playwright

from tests.support.needs import program

_LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def launched():
    # The shell is the same engine without the browser's own interface, which is costly to run.
    path = which("chromium-headless-shell") or program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_LOOPBACK_ONLY)
        async with browser:
            yield browser
