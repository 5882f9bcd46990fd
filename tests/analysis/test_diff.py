from dataclasses import replace
from itertools import product
from random import Random

from hypothesis import given, settings

from rolegate.analysis.diff import AddressChange, compare
from rolegate.decision.decide import decide
from rolegate.model.addresses import patterns_over
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.request import Request
from rolegate.model.rules import AddressGrant, Membership, PermissionGrant
from tests.support import small_policies as small

ASKED = list(product([*small.USERS, "stranger"], [*small.WORKSPACES, "elsewhere"]))
GIVES = {None: set(), "read": {"read"}, "write": {"read", "write"}}


def answers(catalog, rules):
    """Every question that `decide` says yes to."""
    policy = small.build(catalog, rules)
    probe = small.build(replace(catalog, tools={"probe": Entry("probe", ())}), rules)
    yes = set()
    for user, workspace in ASKED:
        for kind, name in product(("tool", "prompt"), small.TOOLS):
            refusal = decide(policy, Request(Caller(user), workspace, name, kind=kind)).refusal
            if refusal is None or refusal.code == "address_required":
                yes.add((user, workspace, kind, name))
        for wanted in product(small.ADDRESSES, small.ACCESS):
            if decide(
                probe, Request(Caller(user), workspace, "probe", resolved=[("address", *wanted)])
            ):
                yes.add((user, workspace, *wanted))
    return yes


def claimed(diff, members):
    """The answers that a diff says are gained, and those lost."""
    gained, lost = [], []
    groups = [(change, [(w.user, w.workspace) for w in people]) for change, people in diff.tools]
    for change, people in (*groups, (diff.non_members, set(ASKED) - members)):
        gained += [(*who, *entry) for who in people for entry in change.gained]
        lost += [(*who, *entry) for who in people for entry in change.lost]
    for changes, people in diff.addresses:
        for who, change, address in product(people, changes, small.ADDRESSES):
            over = set(patterns_over(address))
            if change.pattern in over and not over & set(change.excepted):
                before, after = GIVES[change.before], GIVES[change.after]
                gained += [(who.user, who.workspace, address, a) for a in after - before]
                lost += [(who.user, who.workspace, address, a) for a in before - after]
    return sorted(gained), sorted(lost)


@settings(max_examples=200)
@given(small.seeds)
def test_diff_equals_the_difference_found_by_asking_every_question(seed):
    random = Random(seed)
    catalog, rules = small.some_catalog(random), small.some_rules(random)
    new_catalog = small.some_catalog(random) if random.random() < 0.3 else catalog
    new_rules = small.some_rules(random) if random.random() < 0.3 else small.edited(random, rules)

    diff = compare(small.build(catalog, rules), small.build(new_catalog, new_rules))

    before, after = answers(catalog, rules), answers(new_catalog, new_rules)
    valid = small.rules_of(small.build(catalog, rules))
    valid |= small.rules_of(small.build(new_catalog, new_rules))
    members = {(r.user, r.workspace) for r in valid if isinstance(r, Membership)}
    assert claimed(diff, members) == (sorted(after - before), sorted(before - after))
    if new_catalog == catalog:
        assert diff.different == (before != after)


CATALOG = Catalog({"x": "X", "y": "Y"}, {"t": Entry("t", ("x",), (("from", "write"),))})
RULES = [PermissionGrant("A", "*", "*"), Membership("ana", "A", "acme")]


def with_addresses(*grants):
    return small.build(CATALOG, [*RULES, *(AddressGrant("ana", "acme", *g) for g in grants)])


def test_a_line_that_gives_what_is_already_given_is_no_difference():
    wide = ("*@a.example", "write")
    diff = compare(with_addresses(wide), with_addresses(wide, ("1@a.example", "read")))
    assert not diff.different


def test_a_wider_grant_names_the_addresses_that_were_held_already():
    diff = compare(with_addresses(("1@a.example", "write")), with_addresses(("*", "write")))
    [(changes, _)] = diff.addresses
    assert changes == (AddressChange("*", None, "write", ("1@a.example",)),)


def test_a_catalog_change_that_moves_no_list_is_still_a_difference():
    old = small.build(CATALOG, RULES)
    for changed in (
        replace(CATALOG, tools={"t": Entry("t", ("x",))}),
        replace(CATALOG, tools={"t": Entry("t", ("y",), (("from", "write"),))}),
        replace(CATALOG, read_only=frozenset({"x"})),
    ):
        diff = compare(old, small.build(changed, RULES))
        assert diff.different and not diff.tools
