"""A client with MCP Apps gets a tool's view, and no lock hides the tool for that."""

import asyncio

import pytest
from mcp.client.extension import advertise

from rolegate.mcp.proxy.extensions import APPS, WITH_APPS
from tests.gateway.locking import LockedGateway, tool
from tests.mcp.support import NEW, OLD
from tests.support.policies import append

pytestmark = pytest.mark.anyio

VIEW = {"ui": {"resourceUri": "ui://notes/board"}}
SHOWS_APPS = {"extensions": [advertise(APPS, WITH_APPS[APPS])]}


def serve_view(gateway, meta=VIEW, **served):
    apps = {"tools": [tool("read", _meta=meta), tool("write")]}
    gateway.serve(apps=apps, offers={"extensions": {APPS: {}, "com.example/other": {}}}, **served)


@pytest.mark.parametrize("shared", [False, True])
async def test_an_unlocked_modern_server_has_its_views_pinned(tmp_path, shared):
    gateway = LockedGateway(tmp_path)
    gateway.set("notes", shared=shared)
    serve_view(gateway, modern={})
    key = gateway.key()
    with gateway:
        for revision in (NEW, OLD):
            async with gateway.connect(key, revision=revision, **SHOWS_APPS) as client:
                assert VIEW in [each.meta for each in (await client.list_tools()).tools]


@pytest.mark.parametrize("lock", ["with the view", "without the view", None])
async def test_only_a_client_with_apps_gets_an_accepted_view(tmp_path, lock):
    gateway = LockedGateway(tmp_path)
    if lock == "with the view":
        serve_view(gateway)
    if lock:
        await asyncio.to_thread(gateway.lock, "--yes")
    serve_view(gateway)
    key, has_view = gateway.key(), lock != "without the view"
    with gateway:
        for revision, path, name in ((NEW, "/mcp", "notes_read"), (OLD, "/mcp/notes", "read")):
            for settings in (SHOWS_APPS, {}):
                async with gateway.connect(key, path, revision, **settings) as client:
                    listed = {each.name: each.meta for each in (await client.list_tools()).tools}
                    assert listed[name] == (VIEW if settings and has_view else None)
                    assert not (await client.call_tool(name, {})).is_error
                    offered = client.server_capabilities.extensions
                    assert offered == ({APPS: {}} if has_view else None)
        serve_view(gateway, {"ui": {"resourceUri": "ui://notes/another"}})
        async with gateway.connect(key, **SHOWS_APPS) as client:
            names = {each.name for each in (await client.list_tools()).tools}
            assert ("notes_read" in names) != has_view


async def test_a_view_that_could_come_from_another_server_is_dropped(tmp_path):
    gateway = LockedGateway(tmp_path)
    gateway.add("other", tools=[])
    append(
        gateway.policies / "catalog.toml",
        '[resources."other/ui://notes/board"]',
        'requires = ["use"]',
    )
    serve_view(gateway)
    key = gateway.key()
    with gateway:
        for path, name, meta in (("/mcp", "notes_read", {"ui": {}}), ("/mcp/notes", "read", VIEW)):
            async with gateway.connect(key, path, **SHOWS_APPS) as client:
                listed = {each.name: each.meta for each in (await client.list_tools()).tools}
                assert listed[name] == meta
