from dataclasses import replace
from itertools import product
from random import Random

from hypothesis import given

from rolegate.analysis.access_diff import GrantChange, ToolChange
from rolegate.analysis.diff import compare
from rolegate.analysis.subjects import Subject
from rolegate.decision.decide import decide
from rolegate.model.addresses import patterns_over
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.objects import TYPES
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Membership, PermissionGrant
from tests.analysis import companies
from tests.support import small_policies as small
from tests.support.soak import sliced_examples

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


def entries(some):
    """Permissions are left to test_object_forms_at_random.py."""
    return [one for one in some if one.kind != "permission"]


def claimed(diff, members):
    """The answers that a diff says are gained, and those lost."""
    gained, lost = [], []
    sections = {"tools": [], "addresses": []}
    for effect, people in diff.effects:
        names = [(who.subject.name, who.workspace) for who in people]
        sections[effect.section].append((effect.change, names))
    for change, people in (*sections["tools"], (diff.non_members, set(ASKED) - members)):
        gained += [(*who, *entry) for who in people for entry in entries(change.gained)]
        lost += [(*who, *entry) for who in people for entry in entries(change.lost)]
    for changes, people in sections["addresses"]:
        for who, change, address in product(people, changes, small.ADDRESSES):
            over = set(patterns_over(address))
            if change.pattern in over and not over & set(change.excepted):
                before, after = GIVES[change.before], GIVES[change.after]
                gained += [(*who, address, a) for a in after - before]
                lost += [(*who, address, a) for a in before - after]
    return sorted(gained), sorted(lost)


@sliced_examples(200)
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
    tells_a_permission = any(
        one.kind == "permission"
        for effect, _ in diff.effects
        if effect.section == "tools"
        for one in effect.change.gained + effect.change.lost
    )
    if new_catalog == catalog:
        assert diff.different == (before != after or tells_a_permission)


def reach(policy, caller, at):
    """The tools that `decide` lets the caller use, and the values that it lets them resolve."""
    tools = {**policy.catalog.tools, "probe": Entry("probe", ())}
    policy = replace(policy, at=at, catalog=replace(policy.catalog, tools=tools))

    def allows(tool, *resolved):
        call = Request(caller, "acme", tool, {}, resolved, selectors=None, confirmed=True)
        return decide(policy, call).allowed

    uses = [(k, v, a) for k in companies.VALUES for v in companies.VALUES[k] for a in small.ACCESS]
    return {*filter(allows, small.TOOLS), *(use for use in uses if allows("probe", use))}


def told(diff, catalog, subject, at, conditional):
    """What a diff says that one person or group gains and loses at an instant."""
    gained, lost = set(), set()
    for effect, people in diff.effects:
        lasts = (effect.start or at) <= at and (effect.until is None or at < effect.until)
        if not lasts or effect.conditional != conditional:
            continue
        if all(who.subject != subject for who in people):
            continue
        if effect.section == "tools":
            gained |= {entry.name for entry in entries(effect.change.gained)}
            lost |= {entry.name for entry in entries(effect.change.lost)}
            continue
        for change in effect.change:
            for value in companies.VALUES[change.kind]:
                over = set(catalog.type_of(change.kind).patterns_over(value))
                if change.pattern in over and not over & set(change.excepted):
                    before, after = GIVES[change.before], GIVES[change.after]
                    gained |= {(change.kind, value, access) for access in after - before}
                    lost |= {(change.kind, value, access) for access in before - after}
    return gained, lost


@sliced_examples(120)
@given(small.seeds)
def test_diff_tells_every_gain_and_loss_with_any_groups_at_any_instant(seed):
    random = Random(seed)
    catalog, rules = companies.some_catalog(random), companies.some_rules(random)
    old, new = (companies.build(catalog, r) for r in (rules, companies.edited(random, rules)))

    diff = compare(old, new)

    instants = [companies.NOW, companies.SOON, companies.LATER]
    for user, groups, at in product([*companies.USERS, "stranger"], companies.ASSERTED, instants):
        before, after = (reach(policy, Caller(user, groups=groups), at) for policy in (old, new))
        found = after - before, before - after
        parts = [Subject(user)] * (user != "stranger") + [Subject(g, True) for g in groups]
        if len(parts) == 1:
            assert told(diff, catalog, parts[0], at, conditional=False) == found
            continue
        said = [told(diff, catalog, part, at, c) for part in parts for c in (False, True)]
        members = [
            policy.member(user, "acme", groups)
            for policy in (replace(old, at=at), replace(new, at=at))
        ]
        if bool(members[0]) == bool(members[1]):
            for side in (0, 1):
                assert found[side] <= set().union(*(pair[side] for pair in said))
        else:  # a role has come or gone, and with it the use of grants that did not change
            moved = [who for _, people in diff.effects for who in people if who.subject in parts]
            assert moved or not any(found)


CATALOG = Catalog({"x": "X", "y": "Y"}, {"t": Entry("t", ("x",), (("from", "write"),))})
RULES = [PermissionGrant("A", "*", "*"), Membership("ana", "A", "acme")]


def with_addresses(*grants):
    return small.build(CATALOG, [*RULES, *(Grant("ana", "acme", "address", *g) for g in grants)])


def test_a_line_that_gives_what_is_already_given_is_no_difference():
    wide = ("*@a.example", "write")
    diff = compare(with_addresses(wide), with_addresses(wide, ("1@a.example", "read")))
    assert not diff.different


def test_a_wider_grant_names_the_addresses_that_were_held_already():
    diff = compare(with_addresses(("1@a.example", "write")), with_addresses(("*", "write")))
    [(effect, _)] = diff.effects
    assert effect.change == (GrantChange("*", None, "write", ("1@a.example",)),)


def test_a_catalog_change_that_moves_no_list_is_still_a_difference():
    old = small.build(CATALOG, RULES)
    for changed in (
        replace(CATALOG, tools={"t": Entry("t", ("x",))}),
        replace(CATALOG, tools={"t": Entry("t", ("y",), (("from", "write"),))}),
        replace(CATALOG, tools={"t": replace(CATALOG.tools["t"], confirm=True)}),
        replace(CATALOG, groups=True),
        replace(CATALOG, objects={"file": TYPES["path"]}),
        replace(CATALOG, read_only=frozenset({"x"})),
    ):
        diff = compare(old, small.build(changed, RULES))
        assert diff.different and not diff.effects


def test_what_opens_no_tool_alone_is_told_where_a_group_could_bring_the_rest():
    tools = {"both": Entry("both", ("x", "y"))}
    catalog = Catalog({"x": "X", "y": "Y", "z": "Z"}, tools, groups=True)
    roles = [PermissionGrant(p.upper(), "*", p) for p in "xyz"]

    def changes(rules, role):
        added = Membership("ana", role, "acme")
        diff = compare(small.build(catalog, rules), small.build(catalog, [*rules, added]))
        return [(effect.change, effect.conditional) for effect, _ in diff.effects]

    with_group = [*roles, Membership("group:ops", "X", "acme")]
    y, z = ((ToolChange(gained=(("permission", name),)), False) for name in "yz")
    assert changes(with_group, "Y") == [y, (ToolChange(gained=(("tool", "both"),)), True)]
    assert changes(with_group, "Z") == [z, (ToolChange(joined=True), True)]
    assert changes(roles, "Y") == [y]


def test_a_pattern_under_a_kind_of_another_type_is_another_grant():
    rules = [*RULES, Grant("ana", "acme", "k", "/a", "read")]
    old, new = (replace(CATALOG, objects={"k": TYPES[type_]}) for type_ in ("path", "name"))
    diff = compare(small.build(old, rules), small.build(new, rules))
    [(effect, _)] = diff.effects
    assert diff.kinds == [("k", "path", "name")] and effect.gains and effect.loses
