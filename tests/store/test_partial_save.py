"""A writer saves a file in place, and pauses."""

import os
import time

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.store.files import partial_save
from tests.support.policies import append, edit
from tests.support.processes import eventually
from tests.support.rpc import call, fails, verdict

CEO = {"from": "ceo@acme.example"}
BINDING = 'addresses = { from = "write" }'


@pytest.fixture
def catalog(policies):
    return policies / "catalog.toml"


@pytest.fixture
def engine(policies):
    with Engine(policies) as engine:
        yield engine


def cut_before(path, words):
    """Returns the whole text."""
    text = path.read_text()
    path.write_text(text[: text.index(words)])
    return text


def test_a_catalog_cut_before_a_binding_keeps_it_until_the_file_is_still(serve, policies, catalog):
    client = serve("--policies", policies).client()
    started = time.monotonic()
    cut_before(catalog, BINDING)
    assert verdict(client, "mina", arguments=CEO) == "address_not_granted"
    assert (verdict(client, "mina"), verdict(client, "olga", tool="listRules")) == (
        "allowed",
        "unknown_tool",
    )
    (warning,) = call(client, "GetStatus").problems
    assert (warning.warning, "sendEmail has lost a restriction" in warning.message) == (True, True)
    eventually(lambda: verdict(client, "mina", arguments=CEO) == "allowed")
    assert time.monotonic() - started >= 5
    assert not call(client, "GetStatus").problems


def test_no_pause_at_any_line_of_a_save_gives_access(engine, catalog):
    text = catalog.read_text()
    catalog.write_text("")
    with fails("UNAVAILABLE"):
        verdict(engine, "mina")
    start, end = text.index("[tools.sendEmail]"), text.index("[tools.createDraft]")
    for cut in (at for at in range(start, end) if text[at - 1] == "\n"):
        catalog.write_text(text[:cut])
        if not call(engine, "GetStatus").outage:
            for tool in ("sendEmail", "sendWithTemplate", "forwardThread"):
                assert verdict(engine, "mina", tool=tool, arguments=CEO) != "allowed"
    catalog.write_text(text)
    assert (verdict(engine, "mina"), call(engine, "GetStatus").problems) == ("allowed", [])


def test_a_long_pause_on_an_empty_file_does_not_make_it_forget(engine, catalog, monkeypatch):
    text = catalog.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(partial_save, "STILL", 0)
        catalog.write_text("")
        assert call(engine, "GetStatus").outage
    catalog.write_text(text[: text.index(BINDING)])
    assert verdict(engine, "mina", arguments=CEO) == "address_not_granted"


def test_a_table_of_addresses_at_the_end_of_the_file_is_kept(engine, catalog):
    edit(
        catalog,
        f'["emails:send"]\n{BINDING}\n\n[tools.sendWith',
        '["emails:send"]\n[tools.sendWith',
    )
    append(catalog, "[tools.sendEmail.addresses]", 'from = "write"')
    assert verdict(engine, "mina", arguments=CEO) == "address_not_granted"
    cut_before(catalog, "[tools.sendEmail.addresses]")
    assert verdict(engine, "mina", arguments=CEO) == "address_not_granted"


def test_a_lost_resource_is_not_handed_to_a_laxer_template(engine, catalog):
    def may_read(uri):
        return bool(engine.check(Caller("vera"), "acme", uri, kind="resource"))

    append(catalog, '[resources."doc://{name}"]', "public = true")
    append(catalog, '[resources."doc://salaries"]', 'requires = ["audit:read"]')
    assert (may_read("doc://menu"), may_read("doc://salaries")) == (True, False)
    cut_before(catalog, '[resources."doc://salaries"]')
    assert (may_read("doc://menu"), may_read("doc://salaries")) == (True, False)


def test_a_line_cut_inside_a_name_gives_nothing_in_the_shorter_workspace(engine, policies):
    roles = policies / "roles.csv"
    append(roles, "g, zoe, role:Owner, acme-test")
    assert verdict(engine, "zoe", "acme-test", "listRules") == "allowed"
    cut_before(roles, "-test")
    assert verdict(engine, "zoe", "acme", "listRules") == "not_a_member"


def test_no_other_edit_is_delayed(engine, catalog, policies):
    edit(catalog, f"{BINDING}\n\n[tools.sendWith", "[tools.sendWith")
    assert verdict(engine, "mina", arguments=CEO) == "allowed"
    edit(catalog, '["workspace:delete"]', '["emails:read"]')
    assert verdict(engine, "vera", tool="deleteMailbox") == "allowed"
    append(catalog, "[tools.new]", "public = true")
    assert verdict(engine, "zoe", tool="new") == "allowed"
    with (policies / "roles.csv").open("a") as roles:
        roles.write("g, zoe, role:Owner, acme")
    assert verdict(engine, "zoe", tool="listRules") == "allowed"


def test_a_file_that_is_renamed_into_place_counts_at_once(engine, catalog):
    draft = catalog.with_suffix(".new")
    draft.write_text(catalog.read_text().partition(BINDING)[0])
    draft.replace(catalog)
    assert verdict(engine, "mina", arguments=CEO) == "allowed"


def test_access_is_taken_away_at_once_while_a_restriction_is_kept(engine, catalog, policies):
    kept = catalog.read_text().partition(f'["emails:send"]\n{BINDING}')[0]
    catalog.write_text(kept + '["emails:send", "audit:read"]\n')
    assert verdict(engine, "mina") == "missing_permission"
    assert verdict(engine, "olga", arguments={"from": "a@b.example"}) == "address_not_granted"
    edit(policies / "roles.csv", "g, olga, role:Owner, acme", "")
    assert verdict(engine, "olga") == "not_a_member"


def test_an_editor_that_moves_the_old_file_aside_is_saving_in_place(engine, catalog):
    text = catalog.replace(catalog.with_suffix(".toml~")).read_text()
    catalog.write_text(text.partition(BINDING)[0])
    assert verdict(engine, "mina", arguments=CEO) == "address_not_granted"


def test_a_new_file_that_is_written_after_it_got_its_name_is_saved_in_place(engine, catalog):
    text, draft = catalog.read_text(), catalog.with_suffix(".new")
    draft.write_text(text)
    draft.replace(catalog)
    catalog.write_text(text.partition(BINDING)[0])
    later = catalog.parent.stat().st_mtime_ns + 10**7
    os.utime(catalog, ns=(later, later))
    assert verdict(engine, "mina", arguments=CEO) == "address_not_granted"


def test_a_last_line_that_was_already_in_force_stays_in_force(engine, policies):
    roles = policies / "roles.csv"
    lines = "g, zoe, role:Owner, acme-test\ng, zoe, role:Owner, acme"
    for text in (roles.read_text() + lines, f"# a comment\n{roles.read_text()}{lines}"):
        roles.write_text(text)
        assert verdict(engine, "zoe", tool="listRules") == "allowed"


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (['approval = { by = "audit:read" }'], "approval_required"),
        (['limit = "1/day"'], "rate_limited"),
        (['protected = ["main"]'], "object_not_granted"),
    ],
)
def test_a_restriction_on_the_last_line_is_kept(engine, catalog, policies, lines, code):
    tool = ["[tools.push]", 'requires = ["emails:read"]', 'objects = { to = "branch:write" }']
    kind = ["[objects.branch]", 'type = "name"']
    append(catalog, *(tool + kind if code == "object_not_granted" else kind + tool), *lines)
    append(policies / "objects.csv", "p, mina, acme, branch, *, write")
    verdict(engine, "mina", tool="push", arguments={"to": "main"})
    cut_before(catalog, lines[0])
    assert verdict(engine, "mina", tool="push", arguments={"to": "main"}) == code


def test_thresholds_survive_two_pauses(engine, catalog):
    table = "[tools.pay.approval.over]"
    append(catalog, "[tools.pay]", 'requires = ["emails:read"]', 'approval.by = "audit:read"')
    append(catalog, table, "tip = 100", "amount = 100")
    text, refund = catalog.read_text(), {"tip": 1, "amount": 9000}
    for end in (len(text), text.index(table), text.index("amount = 100")):
        catalog.write_text(text[:end])
        assert verdict(engine, "mina", tool="pay", arguments=refund) == "approval_required"
