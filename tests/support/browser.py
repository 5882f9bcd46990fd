"""Launches Chromium, which can reach only loopback."""

from contextlib import asynccontextmanager
from shutil import which

from playwright.async_api import async_playwright

from tests.mcp.support import LOOPBACK_ONLY
from tests.support.needs import program


@asynccontextmanager
async def launched():
    # The shell is the same engine without the browser's own interface, which is costly to run.
    path = which("chromium-headless-shell") or program("chromium")
    async with async_playwright() as playwright:
        flags = [*LOOPBACK_ONLY, "--disable-gpu"]
        async with await playwright.chromium.launch(executable_path=path, args=flags) as browser:
            yield browser
