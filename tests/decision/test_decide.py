from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from random import Random

import idna
import pytest
from hypothesis import given, settings

from rolegate.decision.compiler import recompile
from rolegate.decision.decide import decide
from rolegate.model.callers import Caller, Claim, Credential
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.errors import Malformed
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Inclusion, Membership, PermissionGrant
from rolegate.model.selection import Selection
from rolegate.store.files.folder import read_folder
from rolegate.store.shipped import SHIPPED
from tests.support import small_policies as small


@pytest.fixture(scope="module")
def policy():
    return read_folder(SHIPPED).policy()


def code(policy, caller, workspace="acme", tool="sendEmail", sender="support@acme.example"):
    refusal = decide(policy, Request(caller, workspace, tool, {"from": sender})).refusal
    return refusal.code if refusal else "allowed"


def key(user, scopes=None, addresses=None):
    return Caller.holding(Credential(user, "key", "key_1", ("acme",), scopes, addresses))


def test_the_first_refusal_in_the_table_wins(policy):
    nothing = frozenset()
    calls = {
        "invalid_token": (Caller("", rejected="invalid_token"), "globex", "nope", None),
        "app_not_approved": (Caller("zoe", rejected="app_not_approved"), "globex", "nope", None),
        "workspace_not_allowed": (key("zoe", nothing), "globex", "nope", None),
        "not_a_member": (key("zoe", nothing), "acme", "nope", None),
        "unknown_tool": (key("vera", nothing), "acme", "nope", None),
        "missing_permission": (key("vera", nothing), "acme", "sendEmail", None),
        "missing_scope": (key("mina", nothing), "acme", "sendEmail", None),
        "address_required": (key("mina"), "acme", "sendEmail", None),
        "invalid_address": (key("mina"), "acme", "sendEmail", ["ceo@acme.example", "ceo"]),
        "address_not_granted": (key("mina"), "acme", "sendEmail", "ceo@acme.example"),
        "allowed": (key("mina"), "acme", "sendEmail", "support@acme.example"),
    }
    assert [code(policy, *call) for call in calls.values()] == list(calls)


@pytest.mark.parametrize(
    ("sender", "verdict"),
    [
        ("anyone@acme.example", "allowed"),
        ("Olga <OLGA@ACME.EXAMPLE>", "allowed"),
        (["a@acme.example", "b@acme.example"], "allowed"),
        (["a@acme.example", "b@evil.example"], "address_not_granted"),
        ("x@evil.example", "address_not_granted"),
        ("x@mail.acme.example", "address_not_granted"),
        ("x@notacme.example", "address_not_granted"),
        ("x@acme.example.evil.example", "address_not_granted"),
        ("x@аcme.example", "address_not_granted"),  # a Cyrillic letter
        ("x@evil.example,y@acme.example", "invalid_address"),
        ("*@acme.example", "invalid_address"),
        ("", "invalid_address"),
        (7, "invalid_address"),
        ([], "address_required"),
    ],
)
def test_a_domain_grant_covers_that_domain_alone(policy, sender, verdict):
    assert code(policy, Caller("olga"), sender=sender) == verdict


def test_an_address_that_was_allowed_once_opens_nothing_else(policy):
    mina, sales = Caller("mina"), "sales@acme.example"
    support = {"from": "support@acme.example"}
    for _ in range(2):
        assert decide(policy, Request(mina, "acme", "listThreads", {"mailbox": sales}))
        assert decide(policy, Request(mina, "acme", "sendEmail", support))
        assert not decide(
            policy, Request(mina, "acme", "sendEmail", support, [("address", sales, "write")])
        )
        assert code(policy, mina, sender=sales) == "address_not_granted"
        assert code(policy, key("mina", addresses=frozenset({sales}))) == "address_not_granted"


def test_an_allowlist_narrows_addresses_and_never_adds_one(policy):
    assert code(policy, key("olga", addresses=frozenset())) == "address_not_granted"
    assert code(policy, key("olga", addresses=frozenset({"support@acme.example"}))) == "allowed"
    everything = key("mina", addresses=frozenset({"*"}))
    assert code(policy, everything, sender="ceo@acme.example") == "address_not_granted"


@pytest.mark.parametrize(("links", "valid"), [(8, True), (9, False)])
def test_a_chain_of_roles_is_valid_exactly_as_deep_as_casbin_follows_it(links, valid):
    catalog = Catalog({"x": "X"}, {"t": Entry("t", ("x",))})
    rules = [Membership("ana", "R0", "acme"), PermissionGrant(f"R{links}", "*", "x")]
    rules += [Inclusion(f"R{n}", f"R{n + 1}", "*") for n in range(links)]
    assert (not small.build(catalog, rules).problems) == valid
    assert (code(small.build(catalog, rules), Caller("ana"), tool="t") == "allowed") == valid


def every_answer(policy, each=map):
    def answer(question):
        user, workspace, tool, address = question
        arguments = {"from": address, "box": address}
        return decide(policy, Request(Caller(user), workspace, tool, arguments)).refusal

    return list(each(answer, product(small.USERS, small.WORKSPACES, small.TOOLS, small.ADDRESSES)))


@settings(max_examples=30)
@given(small.seeds)
def test_a_warm_policy_with_some_rules_replaced_answers_like_a_new_one(seed):
    random = Random(seed)
    catalog, old = small.some_catalog(random), small.some_rules(random)
    warm, new = small.build(catalog, old), small.edited(random, old)
    before, selection = every_answer(warm), Selection.of(old ^ new)
    replaced = recompile(warm, selection, filter(selection.holds, new))
    assert every_answer(replaced) == every_answer(small.build(catalog, new))
    assert every_answer(warm) == before


@settings(max_examples=60)
@given(small.seeds)
def test_a_policy_that_is_edited_step_by_step_has_the_rules_and_problems_of_a_new_one(seed):
    def contents(policy):
        problems = Counter((p.rule, p.message, p.fix) for p in policy.all_problems())
        return small.rules_of(policy), policy.rule_count(), set(policy.workspaces), problems

    random = Random(seed)
    whole, rules = small.some_catalog(random), small.some_rules(random)
    policy = small.build(whole, rules)
    for _ in range(12):
        before, rules = rules, small.edited(random, rules, invalid=True)
        known = {name: name for name in small.PERMISSIONS if random.random() < 0.9}
        catalog, selection = replace(whole, permissions=known), Selection.of(before ^ rules)
        if random.random() < 0.1:
            selection[random.choice(["*", "acme"])] = None
        policy = recompile(policy, selection, filter(selection.holds, rules), "", catalog)
        assert contents(policy) == contents(small.build(catalog, rules))


@settings(max_examples=10)
@given(small.seeds)
def test_threads_get_the_answers_that_one_thread_gets(seed):
    random = Random(seed)
    catalog, rules = small.some_catalog(random), small.some_rules(random)
    with ThreadPoolExecutor(8) as threads:
        together = every_answer(small.build(catalog, rules), threads.map)
    assert together == every_answer(small.build(catalog, rules))


def test_a_claim_that_nobody_looked_up_gives_nothing(policy):
    assert code(policy, Caller.claiming(Claim(None, user="mina", app="a"))) == "app_not_approved"
    assert (
        code(policy, Caller.claiming(Claim(None, key_hash="0")), tool="whoAmI") == "invalid_token"
    )


@settings(max_examples=60)
@given(small.seeds)
def test_no_edit_to_one_workspace_changes_an_answer_in_another(seed):
    def acme_after(rules):
        policy = small.build(catalog, rules)
        questions = product(small.USERS, small.TOOLS, small.ADDRESSES)
        return policy.problems.get("acme", []), [
            decide(policy, Request(Caller(user), "acme", tool, {"from": box, "box": box})).refusal
            for user, tool, box in questions
        ]

    random = Random(seed)
    catalog, rules = small.some_catalog(random), sorted(small.some_rules(random), key=str)
    others = [rule for rule in rules if rule.workspace != "globex"]
    globex = [rule for rule in small.some_rules(random) if rule.workspace == "globex"]
    assert acme_after(rules) == acme_after(others) == acme_after(others + globex)


@settings(max_examples=60)
@given(small.seeds)
def test_what_the_compiler_keeps_is_valid_by_itself(seed):
    random = Random(seed)
    catalog = small.some_catalog(random)
    rules = small.some_rules(random) | {
        PermissionGrant(random.choice("ABCa"), random.choice(["*", "acme"]), random.choice("xq")),
        Inclusion("C", "A", random.choice(["*", "acme"])),
    }
    kept = rules - {problem.rule for problem in small.build(catalog, rules).all_problems()}
    again = small.build(catalog, kept)
    assert (again.problems, small.rules_of(again)) == ({}, kept)
    assert every_answer(again) == every_answer(small.build(catalog, rules))


def test_unicode_domains_are_not_encoded_once_the_call_is_sure_to_be_refused(policy, monkeypatch):
    encoded, encode = [], idna.encode
    monkeypatch.setattr(
        idna, "encode", lambda name, **how: encoded.append(name) or encode(name, **how)
    )
    senders = [f"a@b\xfccher.shop{n}" for n in range(99)] + ["a@\u2603.example"]
    request = Request(Caller("mina"), "acme", "sendEmail", {"from": senders})
    refusal = decide(policy, request).refusal
    assert (refusal.code, refusal.address) == ("address_not_granted", "a@xn--bcher-kva.shop0")
    assert len(encoded) == 1
    assert decide(policy, request, traced=True).refusal == refusal


def test_every_unicode_domain_is_read_before_an_allow_and_their_length_is_limited():
    catalog = Catalog({"x": "x"}, {"t": Entry("t", ("x",), (("from", "write"),))})
    rules = [PermissionGrant("A", "*", "x"), Membership("ana", "A", "acme")]
    policy = small.build(catalog, [*rules, Grant("ana", "acme", "address", "*", "write")])
    senders = [f"a@b\xfccher-{n}.example" for n in range(100)]
    assert code(policy, Caller("ana"), tool="t", sender=senders) == "allowed"
    last_is_invalid = [*senders[1:], "a@\u2603.example"]
    assert code(policy, Caller("ana"), tool="t", sender=last_is_invalid) == "invalid_address"
    with pytest.raises(Malformed, match="limit of 2,500 characters"):
        code(policy, Caller("ana"), tool="t", sender=[f"{a}.{'b' * 20}" for a in senders])
