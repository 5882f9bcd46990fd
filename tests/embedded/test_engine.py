"""What is particular to an engine. tests/app has what it shares with the service."""

import asyncio
import gc
import inspect
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
import pytest

from rolegate.client import AsyncClient, Caller, Client, InvalidRequest, RolegateError, Unavailable
from rolegate.embedded import AsyncEngine, Engine
from rolegate.store.shipped import SHIPPED
from rolegate.v1 import admin_pb2
from tests.support.policies import VIEWER_REFUSAL, append, copy_shipped, edit
from tests.support.processes import clean_env, eventually
from tests.support.rpc import SUPPORT, call, fails, verdict
from tests.support.services import apply, sql

MEMBER, VIEWER = "g, mina, role:Member, acme", "g, mina, role:Viewer, acme"


def python(program, cwd, **variables):
    command = [sys.executable, "-c", program]
    env = clean_env(**variables)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(("engine", "client"), [(Engine, Client), (AsyncEngine, AsyncClient)])
def test_an_engine_has_every_method_of_its_client(engine, client):
    def shape(method):
        parameters = inspect.signature(method).parameters.values()
        return inspect.iscoroutinefunction(method), [
            (p.name, p.kind, p.default) for p in parameters
        ]

    methods = [name for name, _ in inspect.getmembers(client, inspect.isfunction) if name[0] != "_"]
    assert "check" in methods
    for name in methods:
        assert shape(getattr(engine, name)) == shape(getattr(client, name)), name


def test_with_no_database_it_writes_nothing_and_leaves_stdout_and_logging_alone(tmp_path):
    policies = copy_shipped(tmp_path / "policy")
    program = """
import logging, structlog
from rolegate.client import Caller
from rolegate.embedded import Engine
from rolegate.v1.admin_pb2 import GetStatusRequest

logging.basicConfig(format="%(name)s: %(message)s", level="INFO")
engine = Engine("policy")
with open("policy/roles.csv", "a") as roles:
    roles.write("g, zoe role:Owner, acme\\n")
assert engine.check(Caller("mina"), "acme", "listContacts")
assert engine.call(engine.admin.GetStatus, GetStatusRequest()).error_count == 1
assert not structlog.is_configured()
logging.getLogger("host").info("still heard")
"""
    ran = python(program, tmp_path, HOME=tmp_path, XDG_STATE_HOME=tmp_path, TMPDIR=tmp_path)
    assert (ran.returncode, ran.stdout) == (0, ""), ran.stderr
    assert "rolegate.embedded: policy problem" in ran.stderr
    assert "casbin" not in ran.stderr
    assert ran.stderr.endswith("host: still heard\n")
    assert (os.listdir(tmp_path), len(os.listdir(policies))) == (["policy"], 3)


def test_with_no_database_it_knows_no_key_or_app():
    with Engine(SHIPPED) as engine:
        assert verdict(engine, Caller(token="rgk_" + "x" * 43), tool="whoAmI") == "invalid_token"
        assert verdict(engine, Caller("mina", app="helper"), tool="whoAmI") == "app_not_approved"
        assert not engine.list_tools(Caller("mina", app="helper"), "acme").tools
        assert not call(engine, "ListHistory").entries
        with fails("FAILED_PRECONDITION", "database"):
            call(engine, "CreateApiKey", user="mina", workspace="acme", name="k")


def test_an_engine_and_a_service_on_one_database_see_each_others_changes(services):
    server = services("grpc", "sqlite")
    admin = server.client()
    with Engine(database=server.url, rules="database") as engine:
        key = call(admin, "CreateApiKey", user="mina", workspace="acme", name="k")
        assert verdict(engine, Caller(token=key.token)) == verdict(engine, "mina") == "allowed"
        call(admin, "SetMember", workspace="acme", user="mina", roles=["Viewer"])
        assert verdict(engine, "mina") == "missing_permission"
        call(engine, "RevokeApiKey", user="mina", id=key.key.id)
        assert verdict(admin, Caller(token=key.token)) == "invalid_token"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "name the policy folder"),
        ({"policies": ""}, "may not be empty"),
        ({"policies": SHIPPED, "database": ""}, "may not be empty"),
        ({"policies": SHIPPED, "database": "mysql://secret@host"}, "a database URL is"),
        ({"policies": SHIPPED, "rules": "database"}, "needs a `database`"),
        ({"policies": SHIPPED, "rules": "sql"}, '"files" or "database"'),
    ],
)
def test_settings_that_name_no_policy_are_errors(settings, words):
    with pytest.raises(ValueError, match=words):
        Engine(**settings)


def test_it_does_not_start_on_an_invalid_or_missing_folder_or_a_dead_database(policies):
    with fails("FAILED_PRECONDITION", "no policy folder"):
        AsyncEngine(policies / "absent")
    with fails("UNAVAILABLE", "the database cannot be used"):
        Engine(policies, database=f"sqlite:///{policies}/absent/rolegate.db")
    append(policies / "roles.csv", "g, zoe, role:Veiwer, acme")
    with fails("FAILED_PRECONDITION", 'roles.csv:51: unknown role "role:Veiwer"'):
        Engine(policies)


def test_a_change_of_working_folder_changes_neither_the_policy_nor_the_database(
    tmp_path, monkeypatch
):
    edit(copy_shipped(tmp_path / "a/policy") / "roles.csv", MEMBER, VIEWER)
    copy_shipped(tmp_path / "b/policy")
    monkeypatch.chdir(tmp_path / "a")
    with Engine("policy", database="sqlite:///keys.db") as engine:
        key = call(engine, "CreateApiKey", user="mina", workspace="acme", name="k").token
        monkeypatch.chdir(tmp_path / "b")
        for _ in ("open", "opened again"):
            assert verdict(engine, Caller(token=key)) == "missing_permission"
            engine.close()


@pytest.mark.parametrize("source", ["files", "sqlite"])
def test_no_thread_gets_a_stale_answer_while_others_check(services, source):
    service, done = services("embedded", source), threading.Event()
    engine = service.client()

    def keep_checking():
        while not done.wait(0.001):
            assert verdict(engine, "vera") == "missing_permission"

    with ThreadPoolExecutor(3) as threads:
        others = [threads.submit(keep_checking) for _ in range(3)]
        try:
            flips = [("Member", "Viewer", "missing_permission"), ("Viewer", "Member", "allowed")]
            for old, new, expected in flips * 10:
                if service.url:
                    mine = f"v0 = 'mina' AND v2 = 'acme' AND v1 = 'role:{old}'"
                    sql(service.url, f"UPDATE casbin_rule SET v1 = 'role:{new}' WHERE {mine}")
                else:
                    lines = (f"g, mina, role:{role}, acme" for role in (old, new))
                    edit(service.policies / "roles.csv", *lines)
                assert verdict(engine, "mina") == expected
        finally:
            done.set()
    assert [other.result() for other in others] == [None] * 3


def test_an_async_engine_serves_one_event_loop_after_another(policies):
    engine = AsyncEngine(policies)

    def refusal():
        return asyncio.run(engine.check(Caller("mina"), "acme", "sendEmail", SUPPORT)).refusal

    assert refusal() is None
    edit(policies / "roles.csv", MEMBER, VIEWER)
    assert refusal().message == VIEWER_REFUSAL
    asyncio.run(engine.close())


def test_triggers_that_go_missing_are_noticed_with_no_help_from_the_caller(tmp_path):
    url = apply(f"sqlite:///{tmp_path}/rules.db", SHIPPED)

    def failure():
        try:
            verdict(engine, "mina")
        except Unavailable as error:
            return str(error)

    with Engine(database=url, rules="database") as engine:
        sql(url, "DROP TRIGGER casbin_rule_after_delete")
        assert "triggers" in eventually(failure)


@pytest.mark.anyio
async def test_a_call_that_waits_ends_by_its_deadline_or_when_the_engine_closes(postgres):
    url, key = postgres.new_database(), Caller(token="rgk_unknown")
    engine = AsyncEngine(SHIPPED, database=url, timeout=20)
    changes = engine.watch()
    await anext(changes)
    with psycopg.connect(url) as blocker:
        blocker.execute("LOCK TABLE rolegate_api_key")
        with fails("UNAVAILABLE", "in time"):
            await engine.check(key, "acme", "whoAmI", timeout=0.1)
        waiting = asyncio.create_task(engine.check(key, "acme", "whoAmI"))
        watching = asyncio.create_task(anext(changes, "ended"))
        await asyncio.sleep(0)
        assert await engine.check(Caller("mina"), "acme", "whoAmI")
        await engine.close()
    with fails("UNAVAILABLE", "closed"):
        await waiting
    assert await watching == "ended"


@pytest.mark.parametrize("closed", [True, False])
def test_an_engine_that_is_closed_or_dropped_leaves_no_thread_or_connection(postgres, closed):
    url, before = apply(postgres.new_database(), SHIPPED), set(threading.enumerate())
    engine = Engine(database=url, rules="database")
    call(engine, "SetMember", workspace="acme", user="zoe", roles=["Viewer"])
    assert verdict(engine, Caller(token="rgk_unknown")) == "invalid_token"
    if closed:
        engine.close()
    else:
        del engine
        gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    connections = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    eventually(lambda: sql(url, connections) == [(1,)])


def test_a_forked_child_is_told_to_make_its_own_engine(policies):
    program = """
import os
import pickle
from rolegate.client import Caller, RolegateError
from rolegate.embedded import Engine

engine = Engine(".")
if os.fork() == 0:
    try:
        engine.check(Caller("mina"), "acme", "listContacts")
    except RolegateError as error:
        print(error, Engine(".").check(Caller("mina"), "acme", "listContacts").allowed, flush=True)
    os._exit(0)
os.wait()
"""
    assert python(program, policies).stdout.endswith("make one in each worker True\n")


def test_a_request_of_the_wrong_type_is_an_error():
    with Engine(SHIPPED) as engine, pytest.raises(InvalidRequest, match="ListRolesRequest"):
        engine.call(engine.admin.ListRoles, admin_pb2.ListMembersRequest(workspace="acme"))


def test_a_fault_of_rolegates_own_is_an_error_and_is_logged(caplog):
    class Broken(dict):
        def __iter__(self):
            raise ZeroDivisionError

        keys = __iter__

    with Engine(SHIPPED) as engine, pytest.raises(RolegateError, match="internal error"):
        engine.check(Caller("mina"), "acme", "sendEmail", Broken(SUPPORT))
    assert "ZeroDivisionError" in caplog.text


def test_a_caller_that_is_used_again_is_looked_up_again(database):
    with Engine(SHIPPED, database=database) as engine:
        made = call(engine, "CreateApiKey", user="mina", workspace="acme", name="k")
        key, send = Caller(token=made.token), ("acme", "sendEmail", SUPPORT)
        assert engine.check(key, *send)
        assert engine.check(replace(key, scopes=[]), *send).refusal.code == "missing_scope"
        assert engine.check(pickle.loads(pickle.dumps(key)), *send)
        call(engine, "RevokeApiKey", user="mina", id=made.key.id)
        assert engine.check(key, *send).refusal.code == "invalid_token"


def test_keys_of_one_role_are_each_listed_their_own_tools(database):
    with Engine(SHIPPED, database=database) as engine:
        owner = {"user": "mina", "workspace": "acme", "name": "k"}
        limits = {}, {"scopes": {"permissions": []}}
        whole, empty = (call(engine, "CreateApiKey", **owner, **more).token for more in limits)
        callers = Caller(token=whole), Caller(token=empty), Caller(token=whole, scopes=[])
        lists = [engine.list_tools(caller, "acme").tools for caller in callers * 2]
        assert lists == [engine.who_am_i(caller).tools for caller in callers * 2]
        assert len(lists[0]) > len(lists[1])
