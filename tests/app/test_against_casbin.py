"""Random policies, served from files, against stock enforcers that load the same files whole."""

from itertools import product
from random import Random

import casbin
import pytest

from rolegate.client import Caller
from rolegate.model.catalog import Entry
from rolegate.model.rules import MODELS, PermissionGrant, line_of, model_of
from tests.support import small_policies as small
from tests.support.processes import ROOT
from tests.support.rpc import call, tool_names

USERS, WORKSPACES = [*small.USERS, "stranger"], [*small.WORKSPACES, "nowhere"]


def write_policy(folder, random):
    """Returns the tools."""
    tools = small.some_catalog(random).tools
    tools["read"] = Entry("read", ("x",), (("box", "read"),))
    catalog = ["[permissions]", *(f'{name} = "{name}"' for name in [*small.PERMISSIONS, "spare"])]
    for tool in tools.values():
        catalog += [
            f"[tools.{tool.name}]",
            f"requires = {list(tool.requires)}" if tool.requires else "public = true",
            "addresses = {" + ", ".join(f'{a} = "{access}"' for a, access in tool.addresses) + "}",
        ]
    (folder / "catalog.toml").write_text("\n".join([*catalog, ""]))
    rules = small.some_rules(random) | {PermissionGrant(role, "*", "spare") for role in small.ROLES}
    for model in MODELS:
        lines = sorted(line_of(rule) + "\n" for rule in rules if model_of(rule) == model)
        (folder / f"{model}.csv").write_text("".join(lines))
    return tools


def stock_judge(folder):
    roles, addresses = (
        casbin.Enforcer(str(ROOT / "policies" / f"{model}.conf"), str(folder / f"{model}.csv"))
        for model in ("roles", "addresses")
    )
    roles.add_named_domain_matching_func("g", lambda asked, ruled: ruled in (asked, "*"))

    def judge(user, workspace, tool, address):
        member = bool(roles.get_filtered_grouping_policy(0, user, "", workspace))
        return all(roles.enforce(user, workspace, needed) for needed in tool.requires) and all(
            member and addresses.enforce(user, workspace, address, access)
            for _, access in tool.addresses
        )

    return judge


def ask(client, questions, scopes=None):
    checks = [
        {
            "caller": {"user": user, "scopes": None if scopes is None else {"permissions": scopes}},
            "workspace": workspace,
            "tool": tool.name,
            "arguments": {"from": address, "box": address},
        }
        for user, workspace, tool, address in questions
    ]
    return call(client, "BatchCheckInvoke", checks=checks).results


@pytest.mark.parametrize(
    "seeds",
    [range(10), *(pytest.param(range(n, n + 10), marks=pytest.mark.soak) for n in (10, 20))],
    ids=str,
)
def test_verdicts_equal_casbins_lists_agree_with_checks_and_scopes_never_widen(on_files, seeds):
    client, seen = on_files.client(), set()
    for seed in seeds:
        random = Random(seed)
        tools = write_policy(on_files.policies, random)
        assert call(client, "GetStatus").error_count == 0, seed
        questions = list(product(USERS, WORKSPACES, tools.values(), small.ADDRESSES))
        judge = stock_judge(on_files.policies)
        expected = [judge(*question) for question in questions]

        for scopes in (None, random.sample([*small.PERMISSIONS, "*"], random.randint(0, 3))):
            lists = {
                (user, workspace): tool_names(client, Caller(user, scopes=scopes), workspace)
                for user, workspace in product(USERS, WORKSPACES)
            }
            answers = ask(client, questions, scopes)
            for question, answer, allowed in zip(questions, answers, expected, strict=True):
                user, workspace, tool, _ = question
                in_scope = scopes is None or set(tool.requires) <= set(scopes)
                assert answer.allowed == (allowed and in_scope), (seed, scopes, question)
                admitted = answer.refusal.code in ("", "address_not_granted")
                assert (tool.name in lists[user, workspace]) == admitted, (seed, scopes, question)
                seen.add(answer.refusal.code)
    assert seen == {
        "",
        "not_a_member",
        "missing_permission",
        "missing_scope",
        "address_not_granted",
    }
