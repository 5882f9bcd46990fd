"""tools/list_changed goes to those whose list has changed, and to nobody else."""

from contextlib import ExitStack

import pytest

from rolegate.client import Caller
from tests.mcp.office import Office
from tests.mcp.support import (
    OLD,
    app_token,
    both_revisions,
    demoted,
    error_of,
    hearing,
    move,
    stopped,
    tool_names,
    until,
)

pytestmark = pytest.mark.anyio


@both_revisions
async def test_a_demoted_user_is_told_and_a_colleague_is_not(office, office_service, revision):
    async with (
        office().http() as url,
        hearing(url, revision, "mina") as (mina, told_mina),
        hearing(url, revision, "vera") as (_, told_vera),
    ):
        assert mina.server_capabilities.tools.list_changed
        with demoted(office_service):
            await until(lambda: told_mina)
            assert "sendEmail" not in await tool_names(mina)
        await until(lambda: len(told_mina) == 2)
    assert told_vera == []


async def test_a_switch_changes_the_sessions_list(office):
    async with hearing(office(workspace="").low, OLD) as (client, heard):
        await move(client, "globex")
        await until(lambda: heard)
        assert "sendEmail" not in await tool_names(client)


async def test_a_narrowed_app_is_told(gate, office_service):
    token = app_token(office_service, "mina", "acme", app="narrowed")
    async with hearing(Office("mcp", gate, user=Caller(token=token)).low, OLD) as (client, heard):
        app_token(office_service, "mina", "acme", app="narrowed", scopes={})
        await until(lambda: heard)
        assert await tool_names(client) == ["whoAmI"]


async def test_an_edit_that_is_undone_at_once_is_told_to_whoever_saw_it(gate, office_service):
    office = Office("mcp", gate)
    async with hearing(office.low, OLD) as (client, heard):
        for _ in range(2):  # the watch could catch one by luck
            with demoted(office_service):
                assert "sendEmail" not in await tool_names(client)
                heard.clear()
            await until(lambda: heard)


async def test_after_an_outage_a_changed_list_is_told_and_so_is_one_that_failed(
    gate, office_service
):
    async with (
        hearing(Office("mcp", gate).low, OLD) as (mina, told_mina),
        hearing(Office("mcp", gate, user="vera").low, OLD) as (vera, told_vera),
    ):
        with ExitStack() as edits:
            async with stopped(office_service):
                await error_of(vera.list_tools())
                edits.enter_context(demoted(office_service))
            await until(lambda: told_mina and told_vera)
            assert await tool_names(mina) == await tool_names(vera)


@both_revisions
async def test_nothing_is_kept_for_a_client_that_has_left(office, revision):
    office = office()
    changes = office.low._rolegate_guard.changes
    async with office.http() as url:
        async with hearing(url, revision, "mina"):
            assert len(changes._listeners) == 1
        await until(lambda: not changes._listeners)
        assert changes._watch is None
