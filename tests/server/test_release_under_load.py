"""A release with a new tool and a renamed permission, while callers call and customers edit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from rolegate.client import Caller
from rolegate.model.rules import line_of
from rolegate.store.sql.stored_policy import read_stored
from tests.support.oauth import App
from tests.support.policies import append
from tests.support.processes import eventually, rolegate
from tests.support.releases import NEW, OLD, product, release, rename
from tests.support.rpc import call, verdict
from tests.support.services import sql

ACCOUNT_TOKEN = "account-token-for-tests-only"
CUSTOMERS = ["acme", "globex", "hooli"]
SCOPES = {"permissions": [OLD]}
RELEASES = 2  # the second makes a chain of renames
MOST_STEPS = 100_000  # of each thread, in case the release hangs


def archives(client, caller, workspace, tool="archiveThread"):
    return verdict(client, caller, workspace, tool, {"mailbox": f"desk@{workspace}.example"})


def sign_up(client, workspace):
    """Its callers, who have the permission by a shared role, a custom role, and each credential."""
    client.create_workspace(workspace, "olga", addresses={f"*@{workspace}.example": "write"})
    admin = client.on_behalf_of(Caller("olga"), workspace)
    admin.create_role("Sorter", permissions=[OLD])
    for user, role in (("mina", "Member"), ("theo", "Sorter")):
        admin.set_member(user, [role])
        admin.grant(user, f"desk@{workspace}.example", "write")
    app, oauth = {"user": "theo", "app": workspace}, App(client)
    call(client, "ApproveApp", **app, workspaces=[workspace], scopes=SCOPES)
    return [
        Caller("mina"),
        Caller("theo"),
        Caller("theo", scopes=[OLD]),
        Caller("theo", app=workspace, scopes=[OLD]),
        new_key(client, workspace),
        Caller(token=call(client, "IssueAppToken", **app, scopes=SCOPES).token),
        oauth.caller(oauth.connect(user="theo", workspaces=[workspace], scopes=[OLD])),
    ]


def new_key(client, workspace):
    fields = {"user": "theo", "workspace": workspace, "name": "k", "scopes": SCOPES}
    return Caller(token=call(client, "CreateApiKey", **fields).token)


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "database",
    ["sqlite", pytest.param("postgresql", marks=pytest.mark.soak)],
    indirect=True,
)
def test_no_call_fails_and_no_change_is_lost(database, serve, tmp_path):
    folder = product(tmp_path / "product")
    assert release(folder, database).code == 0
    flags = "--rules", "database", "--database", database
    servers = [serve(*flags, ROLEGATE_ACCOUNT_TOKEN=ACCOUNT_TOKEN) for _ in range(2)]
    clients = [server.client(ACCOUNT_TOKEN) for server in servers]
    callers = [(caller, name) for name in CUSTOMERS for caller in sign_up(clients[0], name)]
    over, steps, keys = threading.Event(), {}, []

    def calling(client, step):
        caller, workspace = callers[step % len(callers)]
        assert archives(client, caller, workspace) == "allowed", (caller, workspace)

    def editing(workspace, step):
        """As a page does that never learns the new name."""
        client = clients[step % 2]
        admin = client.on_behalf_of(Caller("olga"), workspace)
        assert admin.create_role(f"R{step}", permissions=[OLD])
        assert admin.set_member(f"u{step}", [f"R{step}"])
        if step % 2:
            assert admin.remove_member(f"u{step - 1}")
            assert admin.delete_role(f"R{step - 1}")
        elif step < 400:
            keys.append((new_key(client, workspace), workspace))

    def repeat(work, subject):
        for step in count():
            if (over.is_set() and step % 2 == 0) or step == MOST_STEPS:
                return
            work(subject, step)
            steps[subject] = step + 1

    def all_go_on():
        before = dict(steps)
        eventually(
            lambda: (
                any(job.done() for job in jobs)
                or all(steps.get(subject, 0) > before.get(subject, 0) + 2 for _, subject in loads)
            ),
            seconds=120,  # other tests run beside this one, and its writers queue for one lock
        )

    loads = [(calling, client) for client in clients] + [(editing, name) for name in CUSTOMERS]
    name = OLD
    with ThreadPoolExecutor(len(loads)) as pool:
        jobs = [pool.submit(repeat, *load) for load in loads]
        try:
            for number in range(RELEASES):
                all_go_on()
                rename(folder, name, name := f"{NEW}{number}")
                catalog = folder / "catalog.toml"
                tool = f'[tools.snooze{number}]\nrequires = ["{name}"]\n[renamed]'
                catalog.write_text(catalog.read_text().replace("[renamed]", tool))
                append(folder / "roles.csv", f"p, role:Auditor{number}, *, audit:read")
                ran = rolegate("apply", "--shared-only", "--yes", "--policies", folder, *flags[2:])
                assert ran.returncode == 0, ran.stderr
                assert "lose access:" not in ran.stdout
            all_go_on()
        finally:
            over.set()
        for job in jobs:
            job.result()

    stored = read_stored(database)
    assert not [problem for problem in stored.problems if not problem.warning]
    for workspace in CUSTOMERS:
        edited = {line_of(rule) for rule in stored.rules if rule.workspace == workspace}
        assert {line for line in edited if "role:R" in line} == {
            line
            for n in range(1, steps[workspace], 2)
            for line in (f"p, role:R{n}, {workspace}, {name}", f"g, u{n}, role:R{n}, {workspace}")
        }
    for client in clients:
        for caller, workspace in callers + keys:
            assert archives(client, caller, workspace, f"snooze{RELEASES - 1}") == "allowed"
    listed = call(clients[0], "ListApiKeys", user="theo", page_size=1000).keys
    assert len(listed) == len(keys) + len(CUSTOMERS)
    assert sql(database, "SELECT DISTINCT CAST(scopes AS text) FROM rolegate_api_key") == [
        (f'["{name}"]',)
    ]
