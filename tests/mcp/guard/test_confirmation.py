"""Tools with `confirm = true`, on both SDKs and both revisions."""

import pytest
from mcp import MCPError, types

from rolegate.client import Caller
from rolegate.mcp.guard import confirmation
from tests.mcp.firm import DRAFT, Person, token
from tests.mcp.support import NEW, OLD, both_revisions, connect, refusal, text
from tests.support.policies import append, edit

pytestmark = pytest.mark.anyio

MOVE = {"source": "/projects/a", "destination": "/projects/b"}
YES = {"rolegate_confirmation": types.ElicitResult(action="accept")}


def asked(server, revision, person=None, token=None):
    return connect(server, revision, token, elicitation_callback=person or Person())


def one_round(client, tool, arguments, state=None, answers=YES):
    return client.session.call_tool(
        tool, arguments, request_state=state, input_responses=answers, allow_input_required=True
    )


def unsealed(firm):
    """As a low-level server is, which shows that the guard does not lean on the SDK's seal."""
    layers = firm.low.middleware
    layers[:] = [layer for layer in layers if type(layer).__name__ != "RequestStateBoundary"]
    return firm


@pytest.fixture
def confirmed_move(company_policies):
    edit(company_policies / "catalog.toml", "[tools.move]", "[tools.move]\nconfirm = true")


@both_revisions
async def test_each_call_runs_only_after_its_own_yes(firm, revision):
    firm, person = firm(), Person()
    async with firm.http() as url, asked(url, revision, person, token("kim")) as client:
        for _ in range(2):
            assert text(await client.call_tool("erase", DRAFT)) == "kim in acme"
        for person.action, words in (("decline", "declined"), ("cancel", "closed the question")):
            parts = refusal(await client.call_tool("erase", DRAFT))
            assert (parts["code"], words in parts["message"]) == ("confirmation_required", True)
        outside = await client.call_tool("erase", {"path": "/payroll/a"})
    assert refusal(outside)["code"] == "object_not_granted"
    assert firm.ran == ["erase", "erase"]
    assert person.asked == 4 * [
        "Allow this call of `erase` in `acme`?\n\n"
        "It will touch:\n- file `/projects/draft` (write)\n\n"
        'Its arguments:\n- `path`: `"/projects/draft"`'
    ]


@both_revisions
async def test_a_client_that_cannot_ask_is_refused(firm, revision):
    firm = firm()
    async with connect(firm.low, revision) as client:
        assert "cannot ask" in refusal(await client.call_tool("erase", DRAFT))["message"]
    assert firm.ran == []


async def test_a_question_that_cannot_be_sent_or_fails_is_no_yes(firm):
    firm = firm()
    async with firm.http(json_response=True) as url, asked(url, OLD, None, token("kim")) as client:
        assert "cannot ask" in refusal(await client.call_tool("erase", DRAFT))["message"]
    async with asked(firm.low, OLD, Person("error")) as client:
        assert "no valid answer" in refusal(await client.call_tool("erase", DRAFT))["message"]
    assert firm.ran == []


@both_revisions
async def test_the_call_is_checked_again_after_the_answer(firm, company_policies, revision):
    firm = firm()
    person = Person(meanwhile=lambda: edit(company_policies / "roles.csv", "g, kim,", "g, kit,"))
    async with asked(firm.low, revision, person) as client:
        assert refusal(await client.call_tool("erase", DRAFT))["code"] == "not_a_member"
    assert firm.ran == []


async def test_the_question_keeps_text_as_text_and_says_what_it_leaves_out(firm):
    person = Person("decline")
    paths = ["/projects/`<!--\u202e", "/projects/" + "x" * 600]
    paths += [f"/projects/{number}" for number in range(58)]
    async with asked(firm().low, NEW, person) as client:
        await client.call_tool("erase", {"path": paths, "note": "a\n- file `/b`", "\n": 1})
    [lines] = map(str.splitlines, person.asked)
    assert lines[3] == r"- file `/projects/\u0060<!--\u202e` (write)"
    assert lines[4].endswith("x` and 110 more characters, NOT SHOWN (write)")
    assert lines[53] == "- and 10 more, NOT SHOWN"
    assert lines[-2:] == [r'- `note`: `"a\n- file \u0060/b\u0060"`', r"- `\n`: `1`"]


async def test_a_yes_counts_once_for_its_own_arguments_caller_and_workspace(
    firm, company_policies, confirmed_move
):
    append(company_policies / "roles.csv", "g, kim, role:Staff, globex")
    append(company_policies / "objects.csv", "p, kim, globex, file, *, write")
    firm, call = unsealed(firm(workspace="")), DRAFT | {"note": "old"}
    async with (
        firm.http() as url,
        asked(f"{url}?workspace=acme", NEW, None, token("kim")) as kim,
        asked(f"{url}?workspace=globex", NEW, None, token("kim")) as in_globex,
        asked(f"{url}?workspace=acme", NEW, None, token("kim", jti="refreshed")) as refreshed,
        asked(url, NEW, None, token("olga")) as olga,
    ):
        state = (await one_round(kim, "erase", call)).request_state  # its early answer is ignored
        for attempt in (
            (kim, "erase", call | {"note": "new"}, state),
            (kim, "erase", call, state + "x"),
            (kim, "erase", call, state + ":null"),
            (kim, "erase", call, "confirmed"),
            (kim, "move", call, state),
            (in_globex, "erase", call, state),
            (olga, "erase", call, state),
        ):
            assert "is for another call" in refusal(await one_round(*attempt))["message"]
        assert firm.ran == []
        assert text(await one_round(refreshed, "erase", call, state)) == "kim in acme"
        assert "has been used" in refusal(await one_round(kim, "erase", call, state))["message"]
    assert firm.ran == ["erase"]


async def test_a_state_is_spent_by_a_no_by_time_and_by_too_many_newer_ones(firm, monkeypatch):
    firm = firm()
    monkeypatch.setattr(confirmation, "_MOST_OPEN", 3)
    async with asked(firm.low, NEW) as client:

        async def answer(state, answers=YES):
            return text(await one_round(client, "erase", DRAFT, state, answers))

        states = [(await one_round(client, "erase", DRAFT)).request_state for _ in range(4)]
        with pytest.raises(MCPError, match="Invalid or expired"):
            await answer(states[3][:-2])
        assert "make the call anew" in await answer(states[0])
        assert "no valid answer" in await answer(states[1], None)
        assert "has been used" in await answer(states[1])
        assert await answer(states[2]) == "kim in acme"
        later = confirmation.monotonic() + confirmation.ANSWER_WITHIN
        monkeypatch.setattr(confirmation, "monotonic", lambda: later)
        assert "has expired" in await answer(states[3])
    assert firm.ran == ["erase"]


@both_revisions
async def test_a_confirmed_handler_asks_its_own_question_and_checks_more(
    firm, confirmed_move, revision
):
    firm, person = firm(), Person()
    async with asked(firm.low, revision, person) as client:
        assert text(await client.call_tool("move", MOVE)) == "kim in acme: accept"
        assert [question[:10] for question in person.asked] == ["Allow this", "Overwrite?"]
        assert not (await client.call_tool("erase", DRAFT | {"link": "/projects/b"})).is_error
        linked = await client.call_tool("erase", DRAFT | {"link": "/payroll/a"})
    assert refusal(linked)["object"] == "/payroll/a"


async def test_an_answer_to_a_handlers_question_is_no_confirmation_and_counts_once(
    firm, company_policies
):
    firm = firm()
    async with asked(firm.low, NEW) as client:

        async def state_after(state):
            return (await one_round(client, "move", MOVE, state, state and YES)).request_state

        own = await state_after(None)
        edit(company_policies / "catalog.toml", "[tools.move]", "[tools.move]\nconfirm = true")
        assert refusal(await one_round(client, "move", MOVE, own))["code"] == confirmation.REQUIRED
        begun = await state_after(await state_after(None))
        assert firm.ran == []
        assert text(await one_round(client, "move", MOVE, begun)) == "kim in acme: accept"
        assert "has been used" in text(await one_round(client, "move", MOVE, begun))


@both_revisions
async def test_one_tool_cannot_run_another_past_its_rules(firm, company_policies, revision):
    edit(company_policies / "catalog.toml", "[tools.relay]", "[tools.relay]\nconfirm = true")
    firm, person = firm(), Person()
    async with asked(firm.low, revision, person) as client:

        def relay(tool, **arguments):
            return client.call_tool("relay", {"tool": tool, "arguments": arguments})

        assert refusal(await relay("erase", **DRAFT))["code"] == "confirmation_required"
        assert refusal(await relay("shell"))["code"] == "tool_disabled"
        assert refusal(await relay("read", path="/payroll/a"))["code"] == "object_not_granted"
        assert (firm.ran, len(person.asked)) == ([], 3)
        assert text(await relay("read", **DRAFT)) == "kim in acme"
        assert refusal(await relay("uncatalogued"))["code"] == "unknown_tool"


async def test_one_tool_cannot_run_another_that_the_role_lacks(firm, company_policies):
    append(company_policies / "catalog.toml", '[tools.uncatalogued]\nrequires = ["files:write"]')
    firm = firm(user=Caller("zoe", groups=["contractors"]))
    async with asked(firm.low, NEW) as client:
        erased = await client.call_tool("relay", {"tool": "erase", "arguments": DRAFT})
        assert (refusal(erased)["code"], firm.ran) == ("missing_permission", [])
        plain = await client.call_tool("relay", {"tool": "uncatalogued", "arguments": {}})
        assert (refusal(plain)["code"], firm.ran) == ("missing_permission", [])


async def test_a_call_as_a_task_is_confirmed_like_any_other(firm):
    firm, person = firm(unsafe_open_methods=["tasks/get"]), Person("decline")
    params = types.CallToolRequestParams(name="erase", arguments=DRAFT, task={"ttl": 1000})
    async with asked(firm.low, OLD, person) as client:
        request = types.CallToolRequest(params=params)
        assert "declined" in text(await client.session.send_request(request, types.CallToolResult))
    assert firm.ran == []
