"""How the migration turns the history's lines of text into events."""

import json
import tracemalloc
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from rolegate.model import events
from rolegate.model.errors import Outage
from rolegate.store import migrations
from rolegate.store.sql import event_json, history
from rolegate.store.sql.database import Database
from rolegate.store.sql.revisions import gaps_after, require_triggers
from tests.support.services import sql

UNLIMITED = "all that the role allows"
ALLOWLIST = "addresses [*@b.example a@a.example]"
# For each workspace and user, the lines of one entry, each with the type that it becomes.
ENTRIES = {
    ("acme", ""): {
        "g, josé, role:Owner, acme": "rule",
        "g2, tia, group:ops, acme, 2999-01-02T09:00:00Z": "rule",
        "p, mina, acme, *@acme.example, write": "rule",
        "p, group:ops, acme, file, /a b/**, read": "rule",
        "g, in\u200bvisible, role:Owner, acme": "text",
        "an invalid row: g, eve, Owner, acme": "invalid_row",
        "and 1,500 more": "omitted",
    },
    ("", "eve"): {"g, eve, role:Owner, acme, extra": "invalid_row", "None": "invalid_row"},
    ("acme", "mina"): {
        f'key key_1 "": {UNLIMITED}': "key",
        f'key key_2 "a \\"b\\": c": scopes [a%20b c], {ALLOWLIST}': "key",
        f'key key_3 "{"x" * 80}…": until 2999-01-02T09:00:00.123456+00:00': "key",
        f'key key_4 "{"x" * 79}\\xa0": scopes []': "text",
        'key key_5 "k": scopes [100%]': "text",
        'key key_6 "k": until 2999-01-02T10:00:00+01:00': "text",
        'key key_7 "k": until 99': "text",
        f'held key key_8 "k": {ALLOWLIST}': "key",
        "a new secret for key_1": "key_rotated",
        f"app https://app.example/c.json: scopes [a], {ALLOWLIST}": "app",
        f"held app helper: {UNLIMITED}": "app",
        f'app odd: scopes [a"b], {ALLOWLIST}': "text",
        f"a token for app helper: {ALLOWLIST}": "tokens_issued",
        f"OAuth tokens for app helper: {UNLIMITED}": "tokens_issued",
        "a token for app helper: the app gave it up": "tokens_revoked",
        "OAuth tokens for app helper: a refresh token was used twice": "tokens_revoked",
        "the default workspace of app helper": "text",
    },
    ("*", ""): {
        "a new catalog.toml": "new_catalog",
        "a workspace is called a team": "workspace_noun",
        "groups are on": "groups_enabled",
        "permission emails:read (read only): Read: all": "permission",
        "renamed permission mail, now emails:read": "renamed_permission",
        "kind file has the type path": "object_kind",
        "the owner's role is Owner": "owner_role",
        "admin task view requires emails:read": "admin_task",
        "prompt hello is public": "catalog_entry",
        "tool send requires a and b; from is an address to write; to[] is a file to read (tree); "
        "url is a site to read; the person confirms each call": "catalog_entry",
        "tool send is disabled: it requires a fix; see INC-1": "disabled",
        "something else": "text",
    },
}
INSERT = sa.text("""
    INSERT INTO rolegate_history
        (time, revision, caller, actor, action, workspace, user_id, added, removed)
    VALUES ('2020-01-01 00:00:00.000000', '1', '', '', '', :workspace, :user, :added, :removed)""")


def store_as_text(url, rows):
    """Makes a database with the last schema that held text, and no gap but the first."""
    with Database(url) as database, database.engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(config, "0010")
        if database.is_sqlite:  # or each row would be a transaction of its own
            connection.exec_driver_sql("BEGIN")
        connection.execute(INSERT, rows)
        layout = "SELECT schema_version FROM pragma_schema_version"
        layout = layout if database.is_sqlite else "SELECT layout FROM rolegate_state()"
        connection.exec_driver_sql(f"UPDATE rolegate_history_mark SET layout = ({layout})")


def row(added, removed=(), workspace="acme", user="mina"):
    lines = {"added": json.dumps(list(added)), "removed": json.dumps(list(removed))}
    return {"workspace": workspace, "user": user, **lines}


def migrated(url):
    """Returns the entries, oldest first, and the causes of the gaps."""
    with Database(url) as database:
        database.migrate()
        with database.reading() as connection:
            require_triggers(connection)
            causes = {cause for _, cause in gaps_after(connection, None)}
            return list(history.newest_first(connection))[::-1], causes


def test_each_line_becomes_an_event_that_is_shown_in_the_same_words(database):
    store_as_text(database, [row(lines, lines, *whose) for whose, lines in ENTRIES.items()])
    entries, causes = migrated(database)
    assert causes == {"before_history"}
    for entry, lines in zip(entries, ENTRIES.values(), strict=True):
        assert entry.added == entry.removed
        assert [(events.words(e), events.type_name(e)) for e in entry.added] == [*lines.items()]
        for event, line in zip(entry.added, lines, strict=True):
            hidden = line.replace(ALLOWLIST, "only some addresses")
            assert events.words(event, redacted=True) == (line if line[:4] == "key " else hidden)
            stored = json.loads(json.dumps(event_json.encode(event)))
            assert event_json.decode(stored, entry.workspace, entry.user) == event
    converted = {name for name, kind in events.TYPES.items() if kind.__module__ == events.__name__}
    newer = {"max_key_age", "protected_pattern", "limit", "approval_needed"}
    assert converted - newer < {name for lines in ENTRIES.values() for name in lines.values()}


def test_what_the_first_release_left_out_of_a_key_is_taken_from_its_removal(database):
    made = 'key key_1 "k": scopes [a b c], until 2999-01-02T09:00:00+00:00'
    revoked = 'key key_1 "k": scopes [a%20b c], until 2999-01-02T09:00:00.500000+00:00'
    store_as_text(database, [row([made]), row([], [revoked])])
    (first, second), _ = migrated(database)
    assert events.words(first.added[0]) == made
    assert first.added[0].credential == second.removed[0]


def test_a_column_that_was_edited_into_another_shape_is_kept_as_text(database):
    store_as_text(database, [row([]) | {"added": '{"note": 1}', "removed": "[1]"}])
    (entry,), _ = migrated(database)
    assert [*map(events.words, entry.added + entry.removed)] == ['{"note": 1}', "[1]"]


def test_tables_that_were_altered_before_the_migration_still_leave_a_gap(database):
    store_as_text(database, [row([])])
    sql(database, "UPDATE rolegate_history_mark SET layout = 'another'")
    assert migrated(database)[1] == {"before_history", "tables_altered"}


def test_text_cannot_be_written_afterwards_and_edits_are_noticed_again(database):
    store_as_text(database, [row([])])
    migrated(database)
    with Database(database) as opened, pytest.raises(Outage), opened.writing() as connection:
        connection.execute(INSERT, row(["a new secret for key_1"]))
    sql(database, "UPDATE rolegate_history SET actor = 'eve'")
    assert migrated(database)[1] == {"before_history", "pruned"}


def test_a_long_history_is_converted_without_holding_it_in_memory(tmp_path):
    url, line = f"sqlite:///{tmp_path}/rules.db", f"g, mina, role:{'r' * 4400}, acme"
    store_as_text(url, [row([line])] * 3000)  # 13 MB
    tracemalloc.start()
    try:
        with Database(url) as database:
            database.migrate()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 9_000_000
    converted = "SELECT count(*) FROM rolegate_history WHERE added_events LIKE '%\"cells\"%'"
    assert sql(url, converted) == [(3000,)]


def test_an_event_of_a_newer_release_is_listed_but_its_fields_are_not_shown_to_a_workspace():
    event = event_json.decode({"type": "ban", "reason": "fraud"}, "acme", "mina")
    assert "fraud" in events.words(event)
    assert events.words(event, redacted=True) == "ban"
