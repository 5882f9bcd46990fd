"""What the client prunes and sends gets the verdict that the whole arguments would get."""

from collections import Counter
from copy import deepcopy
from decimal import Decimal
from random import Random

from rolegate.app import answers
from rolegate.app.messages import read_check
from rolegate.client import Caller as ClientCaller
from rolegate.client.requests import Bindings, Check
from rolegate.common.selectors import LONGEST_VALUE, MOST_VALUES, parse
from rolegate.decision.decide import decide
from rolegate.model.callers import Caller
from rolegate.model.catalog import Binding, Catalog, Entry
from rolegate.model.errors import Malformed
from rolegate.model.objects import TYPES
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Membership, PermissionGrant
from rolegate.v1.policy_pb2 import CheckInvokeResponse
from tests.support.small_policies import build

KEYS = ["to", "cc", "file_id"]
TWINS = ["To", "CC", "fileId", "ｔｏ", "t\ud800o"]
SECRET = "Confidential"
# By kind: its type, the pattern that is granted, and values within it.
KINDS = {
    "address": ("address", "*@a.example", ["1@a.example", "Al <2@A.example>"]),
    "file": ("path", "/a/**", ["/a", "/a/b/"]),
    "ticket": ("name", "*", ["a/b", 7, 7.0, -0.0, 2**53 - 1, True, False]),
    "amount": ("number", "0..500", [500, 0.1, "499.99", Decimal("12.50")]),
    "site": ("url", "https://a.example", ["https://a.example/b"]),
}
ODD = [
    *map(Decimal, ["500.00000000000000001", "NaN", "1E+400", "1E-400"]),
    *[None, True, False, "", [], {}, [None], [[]], [{}], 1.5, 2**53, 10**400, 1e308, float("nan")],
    *["1@b.example", "/b", "/a/../b", "https://b.example", '["/a"]', "/a/\ud800", "/a/\0"],
    *["/a/" + "b" * (LONGEST_VALUE - extra) for extra in (3, 2)],
    "/a/" + "b" * LONGEST_VALUE + "/../../b",
    *(["/a"] * (MOST_VALUES - fewer) + ["/b"] for fewer in (0, 1)),
    [[[[[[[[[[[[["/a"]]]]]]]]]]]]],
]
EITHER = {"invalid_object", "object_required"}
RULES = {PermissionGrant("A", "*", "x"), Membership("ana", "A", "acme")} | {
    Grant("ana", "acme", kind, pattern, "write") for kind, (_, pattern, _) in KINDS.items()
}


def some_tool(random):
    def step():
        return random.choice(KEYS) + random.choice(["", "?"]) + "[]" * random.choice([0, 0, 1, 2])

    selectors = (".".join(step() for _ in range(random.randint(1, 3))) for _ in range(3))
    objects = [Binding(s, parse(s), random.choice(list(KINDS)), "read") for s in selectors]
    addresses = ((random.choice(["from", *KEYS]), "write"),) * (random.random() < 0.3)
    return Entry("use", ("x",), addresses, tuple(objects[: random.randint(1, 3)]))


def some_arguments(random, tool):
    """Mostly of the shape that the tool's selectors expect."""

    def value(steps, kind, lists):
        if random.random() < 0.05:
            return random.choice(ODD)
        if lists:
            return [value(steps, kind, lists - 1) for _ in range(random.randint(1, 2))]
        return holder(steps, kind) if steps else random.choice(KINDS[kind][2])

    def holder(steps, kind):
        (key, optional, lists), *rest = steps
        found = {"body": SECRET} if random.random() < 0.7 else {}
        if random.random() < 0.04:
            found[random.choice(TWINS)] = SECRET
        if random.random() > (0.3 if optional else 0.03):
            found[key] = value(rest, kind, lists or int(not rest and random.random() < 0.3))
        return found

    arguments = {name: value((), "address", random.randint(0, 1)) for name, _ in tool.addresses}
    for binding in tool.objects:
        arguments = merged(arguments, holder(binding.steps, binding.kind))
    return arguments


def merged(ours, theirs):
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return ours
    return theirs | {key: merged(held, theirs.get(key)) for key, held in ours.items()}


def ends_and_goes_on(tree):
    return bool(tree.holds_value and tree.below) or any(map(ends_and_goes_on, tree.below.values()))


def whole(policy, arguments, drops):
    request = Request(Caller("ana"), "acme", "use", arguments, selectors=None, drops_empty=drops)
    return decide(policy, request)


def pruned(policy, arguments, drops, bindings):
    """As a client asks, which may remember the selectors of an earlier catalog."""
    check = Check(ClientCaller("ana"), "acme", "use", arguments, (), (), drops_empty=drops)
    message = bindings.request(check)
    for _ in range(2):
        sent = message.SerializeToString()
        assert SECRET.encode() not in sent
        decision = decide(policy, read_check(type(message).FromString(sent)))
        if not bindings.amend(message, answers.check(decision, CheckInvokeResponse()), arguments):
            return decision
    raise AssertionError("the client would ask a third time")


def verdict(ask, *arguments):
    try:
        decision = ask(*arguments)
    except Malformed:
        return "malformed", ()
    # Only one twin key is sent, so of two that are both refused, either may be named.
    if decision.allowed:
        return "allowed", decision.request.empty
    return decision.refusal.code.replace("address", "object"), ()


def test_pruning_and_protobuf_never_change_a_verdict_nor_send_what_is_not_bound():
    types = {kind: TYPES[type_] for kind, (type_, *_) in KINDS.items() if kind != "address"}
    earlier, seen = Bindings(), Counter()
    for seed in range(300):
        tool, bindings = some_tool(random := Random(seed)), Bindings()
        policy = build(Catalog({"x": "X"}, {"use": tool}, objects=types), RULES)
        for _ in range(15):
            call = policy, some_arguments(random, tool), random.random() < 0.5
            expected, empty = verdict(whole, *call)
            found = verdict(pruned, *call, bindings)
            # Where one selector ends and another goes on, the stand-in {} is refused by either.
            if not (ends_and_goes_on(tool.tree) and {expected, found[0]} == EITHER):
                assert found == (expected, empty), (seed, tool)
            if expected != "allowed":
                stale, _ = verdict(pruned, *call, deepcopy(earlier))
                assert stale != "allowed", (seed, tool)
            seen[expected] += 1
        earlier = bindings
    assert 0.3 < seen["allowed"] / seen.total() < 0.7, seen
    assert seen.keys() >= {"object_required", "invalid_object", "object_not_granted"}
