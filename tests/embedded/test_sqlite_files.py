"""An engine's SQLite files are copied, removed or replaced, and its process forks."""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

from rolegate.client import Caller, RolegateError
from rolegate.embedded import Engine
from rolegate.model.errors import Outage
from rolegate.store.shipped import SHIPPED
from rolegate.store.sql import sqlite_files, sqlite_linux
from rolegate.store.sql.database import Database
from tests.support.processes import ROOT, clean_env
from tests.support.rpc import call, fails, new_key, verdict
from tests.support.services import apply

REMOVE_MINA = "DELETE FROM casbin_rule WHERE v0 = 'mina'"
COUNT_MINA = "SELECT count(*) FROM casbin_rule WHERE v0 = 'mina' AND v2 = 'acme'"
_PLAIN_SQL = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
try:
    print([connection.execute(statement).fetchall() for statement in sys.argv[2:]][-1])
except sqlite3.Error as error:
    print(error)
connection.close()
"""


@pytest.fixture(scope="module")
def applied(tmp_path_factory):
    file = tmp_path_factory.mktemp("applied") / "rules.db"
    apply(url(file), SHIPPED)
    return file


@pytest.fixture
def file(applied, tmp_path):
    (tmp_path / "state").mkdir()
    return Path(shutil.copy(applied, tmp_path / "state"))


def url(file):
    return f"sqlite:///{file}"


def engine_on(file):
    return Engine(database=url(file), rules="database", timeout=60)


def elsewhere(file, *statements):
    """In another process, which deletes the -wal and -shm files if it thinks itself alone."""
    command = [sys.executable, "-S", "-c", _PLAIN_SQL, file, *statements]
    return subprocess.check_output(command, text=True).strip()


def read_all(file):
    """As a backup of the folder does."""
    for each in file.parent.iterdir():
        each.read_bytes()


def modes(file):
    return {stat.S_IMODE(each.stat().st_mode) for each in file.parent.iterdir()}


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def test_after_a_copy_of_the_folder_rules_keys_and_apps_are_fresh_and_changes_are_kept(file):
    with engine_on(file) as engine:
        call(engine, "ApproveApp", user="olga", app="helper", workspaces=["acme"])
        callers = ["mina", new_key(engine, "olga"), Caller("olga", app="helper")]
        assert {verdict(engine, caller) for caller in callers} == {"allowed"}
        read_all(file)
        elsewhere(file, COUNT_MINA)
        elsewhere(
            file, REMOVE_MINA, "DELETE FROM rolegate_api_key", "DELETE FROM rolegate_approval"
        )
        assert "allowed" not in {verdict(engine, caller) for caller in callers}
        call(engine, "SetMember", workspace="acme", user="mina", roles=["Viewer"])
        assert elsewhere(file, COUNT_MINA) == "[(1,)]"
    assert list(file.parent.iterdir()) == [file]
    assert elsewhere(file, COUNT_MINA) == "[(1,)]"


@pytest.mark.parametrize("kind", ["writing", "appending"])
def test_a_copy_during_a_change_lets_no_other_writer_in(file, kind):
    with Database(url(file)) as database:
        with getattr(database, kind)() as connection:
            connection.exec_driver_sql(REMOVE_MINA)
            read_all(file)
            assert elsewhere(file, "BEGIN IMMEDIATE") == "database is locked"
        assert elsewhere(file, "BEGIN IMMEDIATE", COUNT_MINA) == "[(0,)]"


def test_a_change_that_lost_its_lock_as_it_began_starts_again(file):
    def interfere(_, __, statement, *___):
        if statement == "BEGIN IMMEDIATE" and not answers:
            read_all(file)
            answers.append(elsewhere(file, REMOVE_MINA))

    answers = []
    with Database(url(file)) as database:
        with database.reading() as connection:  # which then has these pages in its cache
            assert connection.exec_driver_sql(COUNT_MINA).scalar() == 1
        sa.event.listen(database.engine, "after_cursor_execute", interfere)
        with database.writing() as connection:
            assert (answers, connection.exec_driver_sql(COUNT_MINA).scalar()) == (["[]"], 0)


def test_a_copy_during_a_read_leaves_it_its_moment(file):
    with Database(url(file)) as database, database.reading() as connection:
        connection.exec_driver_sql("SELECT * FROM rolegate_schema").all()
        read_all(file)
        elsewhere(file, REMOVE_MINA, "PRAGMA wal_checkpoint(TRUNCATE)")
        assert connection.exec_driver_sql(COUNT_MINA).scalar() == 1


def test_a_read_keeps_the_log_from_being_overwritten_under_it(file):
    with Database(url(file)) as database:
        elsewhere(file, REMOVE_MINA, "PRAGMA wal_checkpoint")
        with database.reading():
            read_all(file)
            assert elsewhere(file, "PRAGMA wal_checkpoint(TRUNCATE)").startswith("[(1,")  # busy


def test_changes_go_on_while_a_thread_keeps_copying(file):
    def keep_copying():
        while not done.wait(0.001):
            read_all(file)

    done = threading.Event()
    with engine_on(file) as engine:
        (copier := threading.Thread(target=keep_copying)).start()
        try:
            for role, expected in [("Viewer", "missing_permission"), ("Member", "allowed")] * 10:
                call(engine, "SetMember", workspace="acme", user="mina", roles=[role])
                assert verdict(engine, "mina") == expected
        finally:
            done.set()
            copier.join()
    assert elsewhere(file, "PRAGMA integrity_check") == "[('ok',)]"


def test_closing_an_engine_leaves_the_programs_own_connection_its_locks_and_leaks_no_handle(file):
    with closing(sqlite3.connect(file)) as own:
        own.execute(COUNT_MINA).fetchall()
        engine_on(file).close()
        elsewhere(file, COUNT_MINA)
        elsewhere(file, REMOVE_MINA)
        assert own.execute(COUNT_MINA).fetchall() == [(0,)]
    engine_on(file).close()
    assert not [f for f in psutil.Process().open_files() if str(file.parent) in f.path]


_FORKING = """
import os, sys, threading, time
from pathlib import Path
from rolegate.store.sql.database import Database
from tests.embedded.test_sqlite_files import *

def child(file):
    os.read(parent_closed, 1)
    elsewhere(file, COUNT_MINA)
    with engine_on(file) as engine:
        seen = [verdict(engine, "mina")]
        elsewhere(file, REMOVE_MINA)
        seen.append(verdict(engine, "mina"))
        call(engine, "SetMember", workspace="acme", user="mina", roles=["Viewer"])
        print(*seen, elsewhere(file, COUNT_MINA), flush=True)

def change(database):
    with database.writing():
        begun.set()
        time.sleep(0.2)

file, begun = Path(sys.argv[1]), threading.Event()
parent_closed, tell = os.pipe()
with engine_on(file), Database(url(file)) as database:
    threading.Thread(target=change, args=[database]).start()
    begun.wait()
    if os.fork() == 0:
        child(file)
        os._exit(0)
os.write(tell, b".")
"""


def test_a_child_forked_during_a_change_makes_its_own_engine_after_its_parent_has_gone(file):
    command = [sys.executable, "-c", _FORKING, file]
    said = subprocess.check_output(command, cwd=ROOT, env=clean_env(), text=True, timeout=100)
    assert said == "allowed not_a_member [(1,)]\n"


_FORKING_AND_CLOSING = """
import os, sys
from tests.embedded.test_sqlite_files import *
from tests.support.processes import eventually

file, outlives = Path(sys.argv[1]), sys.argv[2] == "True"
wait, tell = os.pipe()
with engine_on(file):
    if (child := os.fork()) == 0:
        os.read(wait, outlives)
        os._exit(0)
    if not outlives:
        os.waitpid(child, 0)
print(len(list(file.parent.iterdir())))
os.write(tell, b".")
eventually(lambda: list(file.parent.iterdir()) == [file])
file.unlink()
with Engine(database=apply(url(file), SHIPPED), rules="database") as engine:
    print(verdict(engine, "mina"))
"""


@pytest.mark.parametrize("outlives", [False, True])
def test_a_closed_engine_releases_the_files_once_its_forked_children_have_ended(file, outlives):
    command = [sys.executable, "-c", _FORKING_AND_CLOSING, file, str(outlives)]
    said = subprocess.check_output(command, cwd=ROOT, env=clean_env(), text=True, timeout=100)
    assert said.split() == ["3" if outlives else "1", "allowed"]


@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-wal", "-shm"]])
def test_a_removed_wal_or_shm_file_stops_everyone_and_loses_no_change(file, suffixes, monkeypatch):
    monkeypatch.setattr(sqlite_linux, "_SETTLING", 0)
    with engine_on(file) as engine:
        key = new_key(engine, "olga")
        call(engine, "RemoveMember", workspace="acme", user="mina")
        for suffix in suffixes:
            os.remove(f"{file}{suffix}")
        with fails("UNAVAILABLE", "replaced or removed"):
            call(engine, "RemoveMember", workspace="acme", user="theo")
        for caller in ("olga", key):
            with fails("UNAVAILABLE", "replaced or removed"):
                verdict(engine, caller)
        with pytest.raises(Outage, match="replaced or removed"):
            sqlite_linux.require_one_set(file)  # as in a process that starts now
    with engine_on(file) as engine:
        assert (verdict(engine, "mina"), verdict(engine, key)) == ("not_a_member", "allowed")


def test_a_database_that_is_renamed_into_place_takes_none_of_the_old_ones_changes(
    file, applied, tmp_path, monkeypatch
):
    monkeypatch.setattr(sqlite_linux, "_SETTLING", 0)
    with engine_on(file) as engine:
        call(engine, "RemoveMember", workspace="acme", user="mina")
        old = file.rename(tmp_path / "old.db")
        shutil.copy(applied, file)
        with pytest.raises(RolegateError, match="replaced or removed"):
            engine_on(file)
        with fails("UNAVAILABLE", "replaced or removed"):
            verdict(engine, "olga")
    assert [elsewhere(each, COUNT_MINA) for each in (old, file)] == ["[(0,)]", "[(1,)]"]


def test_a_change_is_not_reported_as_saved_if_its_file_went_meanwhile(file):
    with Database(url(file)) as database, pytest.raises(Outage), database.writing() as connection:
        connection.exec_driver_sql(REMOVE_MINA)
        file.unlink()


@pytest.mark.parametrize("large", [False, True])
def test_a_copy_over_the_database_is_noticed_and_a_checkpoint_is_not_taken_for_one(
    file, tmp_path, large
):
    if large:
        elsewhere(file, "CREATE TABLE padding AS SELECT zeroblob(5000000)")
    elsewhere(other := shutil.copy(file, tmp_path), REMOVE_MINA)
    with engine_on(file) as engine:
        for mode in ("PASSIVE", "RESTART", "TRUNCATE"):
            call(engine, "SetMember", workspace="acme", user=mode, roles=["Viewer"])
            elsewhere(file, f"PRAGMA wal_checkpoint({mode})")
            assert verdict(engine, "mina") == "allowed"
            os.utime(file, (0, 0))
            assert verdict(engine, "mina") == "allowed"
        shutil.copy2(other, file)
        with fails("UNAVAILABLE", "overwritten"):
            verdict(engine, "mina")


def test_new_files_are_private_whatever_the_umask(tmp_path):
    file = tmp_path / "rules.db"
    with umask(0), Engine(SHIPPED, database=url(file), decision_log=tmp_path / "log") as engine:
        new_key(engine)
        assert (len(list(tmp_path.iterdir())), modes(file)) == (4, {0o600})


@pytest.mark.parametrize(
    ("before", "another_group", "after"),
    [
        (0o644, False, 0o600),
        (0o644, True, 0o640),
        (0o664, False, 0o660),
        (0o666, False, 0o660),
        (0o640, False, 0o640),
    ],
)
def test_an_older_database_is_closed_to_others_but_not_to_a_chosen_group(
    file, monkeypatch, before, another_group, after
):
    monkeypatch.setattr(sqlite_files, "_own_group", lambda _: file.stat().st_gid + another_group)
    file.chmod(before)
    with engine_on(file):
        assert (len(list(file.parent.iterdir())), modes(file)) == (3, {after})
