"""A replay agrees with asking again, on seeded calls and edits."""

import random
from collections import Counter

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from tests.app.test_objects import CALLS
from tests.cli.in_process import run
from tests.cli.test_replay import OWN, PAYROLL, counts
from tests.support import company
from tests.support.policies import edit
from tests.support.rpc import call

ASKS = "confirmation_required"
KIMS_ROLE = ("g, kim, group:ops", "g, group:ops, role:")


def random_calls(rng, client):
    scopes, allowlist = {"permissions": ["files:read"]}, {"addresses": ["a@b.c"]}
    keys = [
        call(client, "CreateApiKey", user="kim", workspace="acme", name="k", **narrowed).token
        for narrowed in ({}, {"scopes": scopes}, {"address_allowlist": allowlist})
    ]
    crowd = [f"other-{n}" for n in range(100)]
    asked = [(tool, given, "tool") for tool, given, _ in CALLS]
    asked += [(tool, given, "tool") for tool, given, code in CALLS if code == "allowed"] * 3
    asked += [(t, given, "tool") for t in ("erase", "shell", "ls") for given in (OWN, PAYROLL)] * 3
    asked += [(f"file://{p}", None, "resource") for p in ("/projects/x/a", "/payroll/a", "..")] * 3
    for _ in range(400):
        groups = rng.sample(["ops", "contractors", "auditors"], rng.randrange(3))
        caller = Caller(
            rng.choice(["kim", "olga", "tia", "lee", "cy"]),
            groups=groups + rng.choice([[], crowd]),
            scopes=rng.choice([None, None, None, ["files:read", "mail:send"]]),
        )
        if rng.random() < 0.2:
            caller = Caller(token=rng.choice([*keys, "rgk_unknown"]))
        tool, given, kind = rng.choice(asked)
        more = {"kind": kind, "confirmed": rng.random() < 0.3}
        if rng.random() < 0.2:
            more["resolved"] = [("Help <help@acme.example>", "read")]
        if rng.random() < 0.2:
            more["resolved_objects"] = [("repo", rng.choice(["acme/site", "rival/site"]), "read")]
        yield (caller, rng.choice(["acme"] * 9 + ["globex"]), tool, given), more


CATALOG_EDITS = [
    ("confirm = true\n", ""),
    ('disabled = "INC-42"', "confirm = true"),
    ("[tools.read]\n", "[tools.read]\nconfirm = true\n"),
    ("[tools.fetch]\n", '[tools.fetch]\ndisabled = "No"\n'),
    ('[tools.log]\nrequires = ["files:read"', '[tools.log]\nrequires = ["web:fetch"'),
    ('"bcc?" =', "bcc ="),
    (', "files?[].path" = "file:read"', ""),
    ("[tools.move]", '[tools.ls]\nrequires = ["files:read"]\n[tools.move]'),
]
MORE_LINES = {
    "roles": ["g, group:auditors, role:Staff, acme", "g2, cy, group:ops, acme, 2999-01-01"],
    "addresses": ["p, olga, acme, *, write", "p, group:auditors, acme, *@acme.example, read"],
    "objects": ["p, kim, acme, file, /payroll/**, write", "p, group:auditors, acme, repo, *, read"],
}


def edit_at_random(rng, policies, catalog_edits):
    company.write(policies)
    for old, new in catalog_edits:
        edit(policies / "catalog.toml", old, new)
    for name, more in MORE_LINES.items():
        file = policies / f"{name}.csv"
        lines = file.read_text().splitlines() + more
        # kim stays a member, since a log cannot tell that her keys would go on hold.
        needed = [line for line in lines if ", *," in line or line.startswith(KIMS_ROLE)]
        kept = [line for line in lines if line in needed or rng.random() < 0.8]
        file.write_text("\n".join(kept) + "\n")


def outcomes(client, calls, **settings):
    decisions = [client.check(*asked, **more, **settings) for asked, more in calls]
    return [
        (d.user, "allowed", "") if d else (d.user, r.code, r.address + r.kind + r.object)
        for d in decisions
        for r in [d.refusal]
    ]


def expected_change(was, now):
    match [code if code in ("allowed", ASKS) else "refused" for _, code, _ in (was, now)]:
        case ["refused", "refused"]:
            return "still_refused" if was == now else "other_reason"
        case [_, "refused"]:
            return "newly_refused"
        case ["allowed", code]:
            return "still_allowed" if code == "allowed" else "newly_asks"
        case [before, after]:
            return "still_asks" if before == after else "newly_allowed"


@pytest.mark.parametrize("transport", ["grpc", "embedded"])
def test_a_replay_finds_exactly_what_asking_again_finds(transport, serve, tmp_path):
    policies, log = company.write(tmp_path / "policies"), tmp_path / "decisions.log"
    rng, url = random.Random(transport), f"sqlite:///{log.parent}/keys.db"
    if transport == "grpc":
        client = serve("--policies", policies, "--database", url, "--decision-log", log).client()
    else:
        client = Engine(policies, database=url, decision_log=log)
    with client:
        calls = list(random_calls(rng, client))
        before = outcomes(client, calls, audit_only=True)
    same = run("replay", log, "--policies", policies, "--json")
    assert (same.code, sum(counts(same).values())) == (0, len(calls))
    assert counts(same).keys() == {"still_allowed", "still_asks", "still_refused"}

    seen = set()
    for start in range(4):
        edit_at_random(rng, policies, CATALOG_EDITS[start % 2 :: 2])
        with Engine(policies, database=url) as engine:
            after = outcomes(engine, calls)
        expected = Counter(
            (expected_change(was, now), was[0], asked[1], was[1], now[1])
            for (asked, _), was, now in zip(calls, before, after, strict=True)
        )
        ran, found = run("replay", log, "--policies", policies, "--json"), Counter()
        for group in ran.json["groups"]:
            for row in group["calls"]:
                who = row["user"], group["workspace"]
                found[group["change"], *who, row["was"], group["now"]] += row["count"]
        assert found == {key: n for key, n in expected.items() if key[0] != "still_allowed"}
        assert (ran.code, sum(counts(ran).values())) == (1, len(calls))
        seen |= counts(ran).keys()
    assert seen == ran.json["counts"].keys() - {"cannot_tell"}
